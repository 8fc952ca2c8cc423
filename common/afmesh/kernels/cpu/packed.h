/* Products with panels of 4-bit values. */
#pragma once
#include "panels.h"

/* Of a panel with k inputs. */
int64_t packed_bytes(const Matrix *matrix, int64_t k);

/* Writes one of a block's rows as multiply_packed reads it. The block takes room_for(k) floats for each. */
void split_inputs(const Matrix *matrix, int64_t rows, int64_t row, int64_t k, const float *x, void *block);

/* A block's rows through one panel. Meanwhile the panel `ahead` is fetched. */
void multiply_packed(const Matrix *matrix, int64_t rows, const void *x, const char *panel, int64_t k, const char *ahead,
                     float (*out)[WIDTH]);
