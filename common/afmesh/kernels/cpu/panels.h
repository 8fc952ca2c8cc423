/* Products with matrices that are kept as panels. */
#pragma once
#include <stdint.h>

#include "crew.h"
#include "vectors.h"

enum { WIDTH = 2 * LANES, LINE = 64 };

typedef struct {
    const char *panels;
    int64_t narrow;
    int64_t group; /* if set, its values have 4 bits, and the fields below count. kernels/packed.py explains them */
    int64_t fp4, scales, zeros, factors;
    int64_t limbs; /* the bytes into which each of its inputs is split */
    const int32_t *order;
} Matrix;

/* The floats of scratch for a row of k inputs. */
INLINE int64_t room_for(int64_t k) { return k + k / 8; }

/* Into the L2 cache, as a panel is larger than the L1. */
INLINE void fetch(const char *line) { __builtin_prefetch(line, 0, 2); }

/* Takes counts[0] rows through matrices[0], the next counts[1] through matrices[1], and so on.
 *
 * Row r is read from x[sources[r]] and written to out[targets[r]]; without such a list, its place is r.
 * `scratch` has room_for(k) for every row. If given, `make` is called to write each row of x, just before it is read.
 */
void multiply(int64_t threads, const Matrix *matrices, const int64_t *counts, int64_t groups, int64_t n, int64_t k,
              const float *x, const int64_t *sources, float *out, const int64_t *targets, float *scratch, Work *make,
              const void *job);
