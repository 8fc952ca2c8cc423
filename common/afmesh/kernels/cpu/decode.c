/* Attention of one token for each sequence, in float32, straight from the pages of the KV cache. */
#include <math.h>
#include <stdint.h>

#include "crew.h"
#include "vectors.h"

enum { QUERIES = 8 }; /* heads that go through a page in turn, while it is in the L1 cache */

typedef struct {
    const float *q, *keys; /* [tokens, heads, width], and [kv_heads, slots, width] */
    float *out;            /* as q, and zero. Only the first `value_width` columns are written */
    const int32_t *starts, *lengths, *page_starts, *pages;
    const float *sinks; /* [heads], or none */
    int64_t sequences, heads, kv_heads, width, value_width, slots, page, window;
    int64_t values_at; /* counted from `keys` */
    double scale;
} Decodes;

/* Multiplies `out` by `decay`, and adds `count` rows, each times its odds. */
static void add_rows(float *out, float decay, const float *rows, const float *odds, int64_t count, const Decodes *own) {
    int64_t i = 0;
    for (; i + LANES <= own->value_width; i += LANES) {
        Floats sum = *(Floats *)(out + i) * decay;
        for (int64_t row = 0; row < count; row++) sum += *(const Floats *)(rows + row * own->width + i) * odds[row];
        *(Floats *)(out + i) = sum;
    }
    for (; i < own->value_width; i++) {
        out[i] *= decay;
        for (int64_t row = 0; row < count; row++) out[i] += rows[row * own->width + i] * odds[row];
    }
}

static int64_t blocks_a_kv_head(const Decodes *own) { return (own->heads / own->kv_heads + QUERIES - 1) / QUERIES; }

/* A unit is up to QUERIES of one sequence's heads, which share a KV head. */
static void attend_block(const void *job, int64_t unit, int64_t next) {
    const Decodes own = *(const Decodes *)job;
    const int64_t group = own.heads / own.kv_heads, blocks = blocks_a_kv_head(&own), width = own.width;
    const int64_t first = unit % blocks * QUERIES, queries = MIN(QUERIES, group - first);
    const int64_t kv_head = unit / blocks % own.kv_heads, sequence = unit / blocks / own.kv_heads;
    const int64_t length = own.lengths[sequence];
    const int64_t place = (own.starts[sequence] * own.heads + kv_head * group + first) * width;
    float peak[QUERIES], total[QUERIES], odds[own.page];
    for (int64_t query = 0; query < queries; query++) {
        peak[query] = own.sinks ? own.sinks[kv_head * group + first + query] : -INFINITY;
        total[query] = own.sinks != NULL;
    }
    for (int64_t done = own.window ? MAX(length - own.window, 0) : 0, count; done < length; done += count) {
        const int64_t page = own.pages[own.page_starts[sequence] + done / own.page];
        const int64_t at = (kv_head * own.slots + page * own.page + done % own.page) * width;
        count = MIN(own.page - done % own.page, length - done);
        for (int64_t query = 0; query < queries; query++) {
            const float before = peak[query];
            for (int64_t row = 0; row < count; row++) {
                odds[row] = dot(own.q + place + query * width, own.keys + at + row * width, width) * (float)own.scale;
                if (odds[row] > peak[query]) peak[query] = odds[row];
            }
            const float decay = expf(before - peak[query]);
            total[query] *= decay;
            for (int64_t row = 0; row < count; row++) total[query] += odds[row] = expf(odds[row] - peak[query]);
            add_rows(own.out + place + query * width, decay, own.keys + own.values_at + at, odds, count, &own);
        }
    }
    for (int64_t query = 0; query < queries && length; query++)
        for (int64_t i = 0; i < own.value_width; i++) own.out[place + query * width + i] /= total[query];
}

/* A sequence of no length is padding. */
void attend(int64_t threads, const Decodes *decodes) {
    share_out(threads, attend_block, decodes, decodes->sequences * decodes->kv_heads * blocks_a_kv_head(decodes), 0);
}
