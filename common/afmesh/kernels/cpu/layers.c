/* Whole layers in one call: a projection, and a batch's experts. Each returns whether it had the memory. */
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "crew.h"
#include "panels.h"
#include "vectors.h"

enum { HUGE_PAGE = 2 << 20 };
enum { FEW = 64 }; /* tokens that one thread copies sooner than several */

void sum_choices(int64_t tokens, int64_t choices, int64_t width, const float *parts, const int32_t *chosen,
                 int64_t pitch, float *out); /* rowwise.c's */

/* A prefill's buffers are new to the process each time, and huge pages spare most of their faults. */
static void *claim(size_t bytes) {
    void *memory;
    if (bytes < HUGE_PAGE) return malloc(bytes ?: 1);
    if (posix_memalign(&memory, HUGE_PAGE, bytes)) return NULL;
    madvise(memory, bytes, MADV_HUGEPAGE);
    return memory;
}

int64_t linear(int64_t threads, const Matrix *matrix, int64_t rows, int64_t n, int64_t k, const float *x, float *out) {
    float *scratch = claim(rows * room_for(k) * sizeof *scratch);
    if (!scratch) return 0;
    multiply(threads, matrix, &rows, 1, n, k, x, NULL, out, NULL, scratch, NULL, NULL);
    free(scratch);
    return 1;
}

typedef struct {
    float slope, cubic, limit, shift; /* as in spec/model.py */
    const float *both, *bias, *weights;
    const int32_t *chosen;
    const int64_t *pairs;
    int64_t width;
    float *out;
} Activation;

INLINE Floats at_most(Floats x, float limit) {
    const Words over = (Words)(x > limit);
    return (Floats)(((Words)x & ~over) | ((Words)((Floats){0} + limit) & over));
}

/* Joins a pair's row of gates and ups, and multiplies that by the pair's weight. */
static void activate(const void *job, int64_t row, int64_t next) {
    const Activation own = *(const Activation *)job;
    const float *gates = own.both + 2 * row * own.width, weight = own.weights[own.pairs[row]];
    const float *bias = own.bias ? own.bias + 2 * own.chosen[own.pairs[row]] * own.width : NULL;
    for (int64_t i = 0; i < own.width; i += LANES) {
        const int64_t lanes = MIN(LANES, own.width - i);
        Floats gate = load_lanes(gates + i, lanes), up = load_lanes(gates + own.width + i, lanes);
        if (bias) gate += load_lanes(bias + i, lanes), up += load_lanes(bias + own.width + i, lanes);
        if (own.limit) gate = at_most(gate, own.limit), up = -at_most(-at_most(up, own.limit), own.limit);
        gate /= 1 + exp_lanes(-gate * (own.slope + own.cubic * gate * gate));
        store_lanes(own.out + row * own.width + i, gate * (up + own.shift) * weight, lanes);
    }
}

/* `chosen` and `weights` have a value, and `out` a row, for each pair of a token and a choice. `load`: [2, groups]. */
int64_t experts(float slope, float cubic, float limit, float shift, int64_t threads, const Matrix *gate_up,
                const Matrix *down, const float *gate_up_bias, const float *down_bias, int64_t groups, int64_t hidden,
                int64_t width, int64_t tokens, int64_t top_k, const float *x, const int32_t *chosen,
                const float *weights, int64_t *load, float *out) {
    int64_t counts[groups], places[groups], rows = 0;
    memset(counts, 0, sizeof counts);
    for (int64_t pair = 0; pair < tokens * top_k; pair++)
        if ((uint32_t)chosen[pair] < groups) counts[chosen[pair]]++;
    for (int64_t group = 0; group < groups; rows += counts[group++])
        places[group] = rows, load[group] += counts[group], load[groups + group] += counts[group] > 0;

    int64_t *pairs = claim(rows * (2 * sizeof *pairs + (3 * width + room_for(MAX(hidden, width))) * sizeof(float)));
    if (!pairs) return 0;
    int64_t *sources = pairs + rows;
    float *both = (float *)(sources + rows), *inner = both + 2 * rows * width, *scratch = inner + rows * width;
    for (int64_t pair = 0; pair < tokens * top_k; pair++)
        if ((uint32_t)chosen[pair] < groups) {
            const int64_t row = places[chosen[pair]]++;
            pairs[row] = pair, sources[row] = pair / top_k;
        }
    multiply(threads, gate_up, counts, groups, 2 * width, hidden, x, sources, both, NULL, scratch, NULL, NULL);
    const Activation job = {slope, cubic, limit, shift, both, gate_up_bias, weights, chosen, pairs, width, inner};
    multiply(threads, down, counts, groups, hidden, width, inner, NULL, out, pairs, scratch, activate, &job);
    for (const int64_t *pair = pairs; down_bias && pair < pairs + rows; pair++)
        for (int64_t i = 0; i < hidden; i++)
            out[*pair * hidden + i] += down_bias[chosen[*pair] * hidden + i] * weights[*pair];
    free(pairs);
    return 1;
}

/* A stack of experts, and where its batches lie. Python fills it once, since its own calls start from cold caches. */
typedef struct {
    float slope, cubic, limit, shift;
    const Matrix *gate_up, *down;
    const float *gate_up_bias, *down_bias;
    int64_t *load;
    int64_t groups, hidden, width, top_k, narrow; /* narrow: rows are in bfloat16, both ways */
    const char *x, *chosen, *weights;
    char *out;
    int64_t x_pitch, chosen_pitch, weights_pitch; /* in bytes */
} Bound;

typedef uint32_t Bits __attribute__((may_alias));
typedef struct { const Bound *bound; float *x, *weights, *parts; int32_t *chosen; } Mixture;

static void take_token(const void *job, int64_t token, int64_t next) {
    const Mixture *own = job;
    const Bound at = *own->bound;
    const char *row = at.x + token * at.x_pitch;
    float *x = own->x + token * at.hidden;
    if (!at.narrow) memcpy(x, row, at.hidden * sizeof *x);
    for (int64_t i = 0; at.narrow && i < at.hidden; i++) ((Bits *)x)[i] = (uint32_t)((const uint16_t *)row)[i] << 16;
    memcpy(own->chosen + token * at.top_k, at.chosen + token * at.chosen_pitch, at.top_k * sizeof *own->chosen);
    memcpy(own->weights + token * at.top_k, at.weights + token * at.weights_pitch, at.top_k * sizeof *own->weights);
}

/* Adds its choices up where its input was, and rounds that to the nearest even. */
static void give_token(const void *job, int64_t token, int64_t next) {
    const Mixture *own = job;
    const Bound at = *own->bound;
    float *sum = own->x + token * at.hidden;
    const int64_t first = token * at.top_k;
    sum_choices(1, at.top_k, at.hidden, own->parts + first * at.hidden, own->chosen + first, 0, sum);
    if (!at.narrow) memcpy(at.out + token * at.hidden * sizeof *sum, sum, at.hidden * sizeof *sum);
    for (int64_t i = 0; at.narrow && i < at.hidden; i++) {
        const uint32_t bits = ((Bits *)sum)[i], rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
        ((uint16_t *)at.out)[token * at.hidden + i] = sum[i] == sum[i] ? rounded : 0x7fc0;
    }
}

/* `experts`, and the sum of each token's. */
int64_t mix_experts(const Bound *at, int64_t threads, int64_t tokens) {
    const int64_t pairs = tokens * at->top_k, sharing = tokens > FEW ? threads : 1;
    float *x = claim(((tokens + pairs) * at->hidden + 2 * pairs) * sizeof *x);
    if (!x) return 0;
    float *parts = x + tokens * at->hidden, *weights = parts + pairs * at->hidden;
    const Mixture job = {at, x, weights, parts, (int32_t *)(weights + pairs)};
    share_out(sharing, take_token, &job, tokens, 0);
    const int64_t done = experts(at->slope, at->cubic, at->limit, at->shift, threads, at->gate_up, at->down,
                                 at->gate_up_bias, at->down_bias, at->groups, at->hidden, at->width, tokens, at->top_k,
                                 x, job.chosen, weights, at->load, parts);
    if (done) share_out(sharing, give_token, &job, tokens, 0);
    free(x);
    return done;
}
