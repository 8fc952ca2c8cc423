/* float32 products of a few rows with large matrices, at the speed of memory.
 *
 * A matrix [n, k] is kept as panels [ceil(n / WIDTH), k, WIDTH], and a thread fetches one while it works on another.
 * A matrix is "narrow" if every value is a bfloat16, as in most checkpoints. It then takes half the bytes.
 * Each result is summed in the order of k, so it does not depend on the other rows or on the number of threads.
 * Panels of 4-bit values are packed.c's.
 */
#include "panels.h"

#include <string.h>

#include "packed.h"

enum { STREAMS = 8 };               /* places that are fetched in turn: a core reads a third faster than from one */
enum { CHUNK = 128 / ROWS * ROWS }; /* rows that go through a panel in turn, and stay in the L2 cache meanwhile */
enum { RUN = 128 << 10 };           /* weights that a thread takes at a time */
enum { FEW = 2 << 10 };             /* inputs that one thread arranges sooner than several */

typedef struct { Matrix matrix; int64_t first, rows; } Chunk;

#define EACH_ROW _Pragma("GCC unroll 12") for (int row = 0; row < rows; row++)

int64_t panel_width(void) { return WIDTH; }

typedef struct { const void *matrix; int64_t bits, n, k, narrow; uint32_t *panels; _Atomic uint32_t *lost; } Packing;

/* A narrow word has column j in its low half, and column j + LANES in its high. */
static void pack_panel(const void *job, int64_t panel, int64_t next) {
    const Packing own = *(const Packing *)job;
    const int64_t first = panel * WIDTH, k = own.k;
    uint32_t *out = own.panels + first * k / (own.narrow ? 2 : 1), values[LINE][WIDTH] = {0}, lost = *own.lost;
    for (int64_t begin = 0; begin < k && !lost; begin += LINE) {
        int64_t depth = MIN(LINE, k - begin);
        for (int64_t j = 0, at = first * k + begin; j < MIN(WIDTH, own.n - first); j++, at += k)
            for (int64_t i = 0; i < depth; i++)
                values[i][j] = own.bits == 16 ? (uint32_t)((const uint16_t *)own.matrix)[at + i] << 16
                                              : ((const uint32_t *)own.matrix)[at + i];
        for (int64_t i = 0; i < depth && own.narrow; i++)
            for (int j = 0; j < LANES; j++) {
                *out++ = values[i][j] >> 16 | values[i][j + LANES];
                lost |= (values[i][j] | values[i][j + LANES]) & 0xffff;
            }
        if (!own.narrow) memcpy(out + begin * WIDTH, values, depth * sizeof *values);
    }
    if (lost) *own.lost = lost;
}

/* From bfloat16 or float32, as `bits` says. Returns whether nothing was lost. */
int64_t pack(int64_t threads, const void *matrix, int64_t bits, int64_t n, int64_t k, int64_t narrow, void *panels) {
    _Atomic uint32_t lost = 0;
    share_out(threads, pack_panel, &(Packing){matrix, bits, n, k, narrow, panels, &lost}, (n + WIDTH - 1) / WIDTH, 0);
    return !lost;
}

/* Up to ROWS rows, given as [k, rows], through one panel. Meanwhile `ahead` is fetched, `pace` bytes a step. */
INLINE void multiply_block(const int rows, const int narrow, const float *x, const char *panel, int64_t k,
                           const char *ahead, int64_t pace, float (*out)[WIDTH]) {
    Floats low[ROWS], high[ROWS];
    EACH_ROW low[row] = high[row] = (Floats){0};
    const uint64_t apart = (k + STREAMS - 1) / STREAMS * pace;
    for (uint64_t i = 0; i < (uint64_t)k; i++, x += rows) {
        Floats a, b;
        const char *wanted = ahead + i % STREAMS * apart + i / STREAMS * pace;
        fetch(wanted);
        if (narrow) {
            Words both = ((const Words *)panel)[i];
            a = (Floats)(both << 16), b = (Floats)(both & 0xffff0000);
        } else {
            if (sizeof(Floats) >= LINE) fetch(wanted + LINE);
            a = ((const Floats *)panel)[2 * i], b = ((const Floats *)panel)[2 * i + 1];
        }
        EACH_ROW low[row] += a * x[row], high[row] += b * x[row];
    }
    EACH_ROW *(Floats *)out[row] = low[row], *(Floats *)(out[row] + LANES) = high[row];
}

/* Makes the two counts constants, so that the sums stay in registers. */
static void multiply_any_block(int rows, int narrow, const float *x, const char *panel, int64_t k, const char *ahead,
                               int64_t pace, float (*out)[WIDTH]) {
#define CASE(count)                                                                 \
    if (count <= ROWS && rows == count)                                             \
        narrow ? multiply_block(MIN(count, ROWS), 1, x, panel, k, ahead, pace, out) \
               : multiply_block(MIN(count, ROWS), 0, x, panel, k, ahead, pace, out);
    CASE(1) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6) CASE(7) CASE(8) CASE(9) CASE(10) CASE(11) CASE(12)
}

static int64_t blocks_of(const Chunk *chunk) { return (chunk->rows + ROWS - 1) / ROWS; }

/* A chunk's blocks are of nearly equal size. */
static int64_t block_start(const Chunk *chunk, int64_t block) {
    return chunk->first + chunk->rows * block / blocks_of(chunk);
}

static int64_t step_bytes(const Chunk *chunk) { return WIDTH * (chunk->matrix.narrow ? 2 : 4); }

static int64_t panel_bytes(const Chunk *chunk, int64_t k) {
    return chunk->matrix.group ? packed_bytes(&chunk->matrix, k) : k * step_bytes(chunk);
}

/* A unit of work is one of a chunk's `runs`, which have `run` panels each. */
typedef struct {
    const Chunk *chunks;
    int64_t count, runs, run, n, k;
    const float *x;
    const int64_t *sources, *targets;
    float *out, *scratch;
    Work *make;
    const void *job;
} Product;

/* Lays each of a chunk's blocks out as [k, rows]. */
static void arrange(const void *job, int64_t index, int64_t next) {
    const Product own = *(const Product *)job;
    const Chunk *chunk = own.chunks + index;
    for (int64_t block = 0; block < blocks_of(chunk); block++) {
        int64_t first = block_start(chunk, block), rows = block_start(chunk, block + 1) - first;
        float *x = own.scratch + first * room_for(own.k);
        for (int64_t row = 0; row < rows; row++) {
            if (own.make) own.make(own.job, first + row, 0);
            const float *source = own.x + (own.sources ? own.sources[first + row] : first + row) * own.k;
            if (chunk->matrix.group) split_inputs(&chunk->matrix, rows, row, own.k, source, x);
            else for (int64_t i = 0; i < own.k; i++) x[i * rows + row] = source[i];
        }
    }
}

static const char *weights_of(const Product *own, int64_t unit) {
    const Chunk *chunk = own->chunks + unit / own->runs;
    return chunk->matrix.panels + unit % own->runs * own->run * panel_bytes(chunk, own->k);
}

static void multiply_run(const void *job, int64_t unit, int64_t next) {
    const Product own = *(const Product *)job;
    const Chunk *chunk = own.chunks + unit / own.runs;
    const int64_t k = own.k, n = own.n, blocks = blocks_of(chunk), pace = step_bytes(chunk) / blocks;
    const int64_t begin = unit % own.runs * own.run * WIDTH, end = MIN(begin + own.run * WIDTH, n);
    const int64_t bytes = panel_bytes(chunk, k);
    const char *panel = weights_of(&own, unit);
    for (int64_t column = begin; column < end; column += WIDTH, panel += bytes) {
        const char *ahead = panel + bytes;
        if (column + WIDTH >= end) ahead = next < own.count * own.runs ? weights_of(&own, next) : panel;
        for (int64_t block = 0; block < blocks; block++) {
            int64_t first = block_start(chunk, block), rows = block_start(chunk, block + 1) - first;
            float sums[ROWS][WIDTH];
            const float *x = own.scratch + first * room_for(k);
            if (chunk->matrix.group) multiply_packed(&chunk->matrix, rows, x, panel, k, ahead, sums);
            else multiply_any_block(rows, chunk->matrix.narrow, x, panel, k, ahead + block * k * pace, pace, sums);
            for (int64_t row = 0; row < rows; row++) {
                float *target = own.out + (own.targets ? own.targets[first + row] : first + row) * n + column;
                memcpy(target, sums[row], MIN(WIDTH, n - column) * sizeof(float));
            }
        }
    }
}

void multiply(int64_t threads, const Matrix *matrices, const int64_t *counts, int64_t groups, int64_t n, int64_t k,
              const float *x, const int64_t *sources, float *out, const int64_t *targets, float *scratch, Work *make,
              const void *job) {
    int64_t total = 0, count = 0;
    for (int64_t group = 0; group < groups; group++) total += counts[group];
    Chunk chunks[groups + total / CHUNK + 1];
    for (int64_t group = 0, first = 0; group < groups; first += counts[group++])
        for (int64_t done = 0; done < counts[group]; done += CHUNK)
            chunks[count++] = (Chunk){matrices[group], first + done, MIN(CHUNK, counts[group] - done)};
    /* Shorter runs where there would be too few for every thread to have several. */
    const int64_t panels = (n + WIDTH - 1) / WIDTH, run = MIN(RUN / (WIDTH * k), count * panels / (16 * threads)) ?: 1;
    const int64_t runs = (panels + run - 1) / run;
    const Product product = {chunks, count, runs, run, n, k, x, sources, targets, out, scratch, make, job};
    share_out(total * k > FEW ? threads : 1, arrange, &product, count, 0);
    share_out(threads, multiply_run, &product, count * runs, 1);
}
