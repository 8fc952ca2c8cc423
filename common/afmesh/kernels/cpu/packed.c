/* Multiplies 4-bit values as bytes, of which one instruction takes four times as many as of floats.
 *
 * A panel holds its codes [k / 8, WIDTH] as words, then its scales [groups, WIDTH], any zeros [groups, WIDTH] and any
 * factors [WIDTH]. Each span of inputs becomes integers of 23 bits, about float32's precision at the span's largest,
 * and each of those three signed bytes. Within a span all sums are exact.
 * A model in 16 bits gets 15 bits and two bytes.
 */
#include "packed.h"

#if defined(__SSSE3__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

enum { STEP = 8, SPAN = 32, LIMBS = 3 };
enum { MIDDLE = 8, FP4_MIDDLE = 12 };           /* the unsigned bytes that stand for zero */
enum { EXPONENTS, BFLOAT16, FLOAT16, FLOAT32 }; /* of scales, as in panels.py */

typedef uint8_t Bytes __attribute__((vector_size(4 * LANES), aligned(1), may_alias));
typedef uint16_t Halves __attribute__((vector_size(4 * LANES)));
typedef int16_t Shorts __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));

/* A row's inputs in one span. A short one lacks the second half of `limbs`. */
typedef struct __attribute__((may_alias)) {
    float unit, sum;
    uint32_t starts[LIMBS];           /* a word of Sums, which takes the codes' middle off */
    uint32_t limbs[SPAN / 4][LIMBS];  /* inputs 0, 2, 4 and 6, then 1, 3, 5 and 7, and so on */
} Span;

#if defined(__AVX512BW__)
#define X86(name, a, b) _mm512_##name((__m512i)(a), (__m512i)(b))
#elif defined(__AVX2__) && !defined(__AVX512F__)
#define X86(name, a, b) _mm256_##name((__m256i)(a), (__m256i)(b))
#elif defined(__SSSE3__) && !defined(__AVX2__)
#define X86(name, a, b) _mm_##name((__m128i)(a), (__m128i)(b))
#endif

/* Twice an FP4 value, plus FP4_MIDDLE. */
INLINE Bytes look_up(Bytes codes) {
#define FP4 12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0
    static const uint8_t table[64] = {FP4, FP4, FP4, FP4};
#if defined(X86)
    return (Bytes)X86(shuffle_epi8, *(const Bytes *)table, codes);
#elif defined(__aarch64__)
    return (Bytes)vqtbl1q_u8(vld1q_u8(table), (uint8x16_t)codes);
#else
    for (int i = 0; i < 4 * LANES; i++) codes[i] = table[codes[i]];
    return codes;
#endif
}

/* A column's products add up in its word: as one sum with VNNI, and otherwise as two of 16 bits. Those may wrap on the
 * way, as what they end at fits.
 */
#if defined(__AVX512VNNI__)
typedef Words Sums;

INLINE uint32_t start_at(int16_t first, int16_t second) { return first + second; }

/* Multiplies each word's bytes by the four signed ones. */
INLINE Sums add_products(Sums sums, Bytes values, uint32_t four) {
    return (Sums)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)values, _mm512_set1_epi32(four));
}

INLINE Words worth(Sums sums, int limb) { return sums << 8 * limb; }
#else
typedef Halves Sums;

INLINE uint32_t start_at(int16_t first, int16_t second) { return (uint16_t)first | (uint32_t)second << 16; }

INLINE Sums add_products(Sums sums, Bytes values, uint32_t four) {
    const Words inputs = (Words){0} + four;
#if defined(X86)
    return sums + (Halves)X86(maddubs_epi16, values, inputs);
#else
    const Shorts even = (Shorts)((Halves)inputs << 8) >> 8, odd = (Shorts)inputs >> 8;
    return sums + ((Halves)values & 255) * (Halves)even + ((Halves)values >> 8) * (Halves)odd;
#endif
}

INLINE Words add_halves(Halves sums, int16_t times) {
#if defined(X86)
    return (Words)X86(madd_epi16, sums, (Shorts){0} + times);
#else
    return (Words)((((Ints)((Words)sums << 16) >> 16) + ((Ints)sums >> 16)) * times);
#endif
}

INLINE Words worth(Sums sums, int limb) {
    return limb == 2 ? add_halves(sums, 1) << 16 : add_halves(sums, 1 << 8 * limb);
}
#endif

/* LANES bytes or halves, each in a word. GCC makes one instruction only of the intrinsics. */
INLINE Words spread(const char *from, const int bytes) {
#if defined(__AVX512F__)
    return (Words)(bytes == 1 ? _mm512_cvtepu8_epi32(_mm_loadu_si128((const void *)from))
                              : _mm512_cvtepu16_epi32(_mm256_loadu_si256((const void *)from)));
#elif defined(__AVX2__)
    return (Words)(bytes == 1 ? _mm256_cvtepu8_epi32(_mm_loadl_epi64((const void *)from))
                              : _mm256_cvtepu16_epi32(_mm_loadu_si128((const void *)from)));
#else
    Words words;
    for (int i = 0; i < LANES; i++) words[i] = bytes == 1 ? ((const uint8_t *)from)[i] : ((const uint16_t *)from)[i];
    return words;
#endif
}

static int64_t scale_bytes(const Matrix *matrix) {
    return matrix->scales == EXPONENTS ? 1 : matrix->scales == FLOAT32 ? 4 : 2;
}

INLINE Floats load_scales(const char *from, int64_t type) {
    if (type == EXPONENTS) return (Floats)(spread(from, 1) << 23);
    if (type == FLOAT32) return *(const Floats *)from;
    const Words halves = spread(from, 2);
    if (type == BFLOAT16) return (Floats)(halves << 16);
    return (Floats)((halves & 0x8000) << 16 | (halves & 0x7fff) << 13) * 0x1p112f;
}

static int64_t groups_of(const Matrix *matrix, int64_t k) { return (k + matrix->group - 1) / matrix->group; }

int64_t packed_bytes(const Matrix *matrix, int64_t k) {
    const int64_t each = k / 2 + groups_of(matrix, k) * (scale_bytes(matrix) + matrix->zeros) + 4 * matrix->factors;
    return (WIDTH * each + LINE - 1) / LINE * LINE;
}

#define EACH(name, count) _Pragma("GCC unroll 8") for (int name = 0; name < (count); name++)

static int is_short(const Matrix *matrix, int64_t k) { return matrix->group % SPAN || k % SPAN; }

INLINE int64_t span_bytes(int span) { return sizeof(Span) - (SPAN - span) * LIMBS; }

INLINE void split_span(const int span, int limbs, const float *x, int fp4, Span *into) {
    uint32_t bits[SPAN], largest = 27 << 23; /* as bits, so that a NaN is the largest. From 2^-100 */
    memcpy(bits, x, span * sizeof *x);
    for (int i = 0; i < span; i++) largest = MAX(largest, bits[i] & 0x7fffffff);
    float unit;
    memcpy(&unit, &largest, sizeof unit);
    unit /= 1 << (8 * limbs - 2);
    int32_t whole[SPAN], sum = 0;
    const float inverse = 1 / unit;
    for (int i = 0; i < span; i++) whole[i] = __builtin_rintf(x[i] * inverse), sum += whole[i];
    into->unit = fp4 ? unit / 2 : unit, into->sum = sum;
    for (int limb = 0; limb < limbs; limb++) {
        int8_t bytes[SPAN];
        int16_t sums[2] = {0};
        for (int i = 0; i < span; i++) bytes[i] = whole[i], whole[i] = (whole[i] + 128) >> 8;
        EACH(step, span / STEP) {
            uint64_t eight;
            memcpy(&eight, bytes + step * STEP, STEP);
            EACH(i, STEP) sums[i / 4] += bytes[step * STEP + i];
            EACH(odd, 2) {
                uint64_t four = eight >> 8 * odd & 0x00ff00ff00ff00ff;
                four = (four | four >> 8) & 0x0000ffff0000ffff;
                into->limbs[2 * step + odd][limb] = four | four >> 16;
            }
        }
        EACH(i, 2) sums[i] *= fp4 ? -FP4_MIDDLE : -MIDDLE;
        into->starts[limb] = start_at(sums[0], sums[1]);
    }
}

void split_inputs(const Matrix *matrix, int64_t rows, int64_t row, int64_t k, const float *x, void *block) {
    const int span = is_short(matrix, k) ? SPAN / 2 : SPAN;
    char *into = (char *)block + row * span_bytes(span);
    for (int64_t begin = 0; begin < k; begin += span, into += rows * span_bytes(span)) {
        float gathered[SPAN];
        for (int i = 0; matrix->order && i < span; i++) gathered[i] = x[matrix->order[begin + i]];
        const float *own = matrix->order ? gathered : x + begin;
        if (span == SPAN) split_span(SPAN, matrix->limbs, own, matrix->fp4, (Span *)into);
        else split_span(SPAN / 2, matrix->limbs, own, matrix->fp4, (Span *)into);
    }
}

/* Keeps the additions in the order written. GCC would first make all products, which the registers cannot hold. */
#if defined(__AVX2__)
#define SETTLE(sum) __asm__ volatile("" : "+v"(sum))
#else
#define SETTLE(sum)
#endif

/* For both halves of a panel. */
INLINE void multiply_span(const int span, const int limbs, const Bytes (*values)[2], const Span *x, Floats *out) {
    Sums sums[LIMBS][2];
    EACH(limb, limbs) sums[limb][0] = sums[limb][1] = (Sums)((Words){0} + x->starts[limb]);
    EACH(i, span / 4) EACH(limb, limbs) EACH(half, 2) {
        sums[limb][half] = add_products(sums[limb][half], values[i][half], x->limbs[i][limb]);
        SETTLE(sums[limb][half]);
    }
    EACH(half, 2) {
        Words total = {0};
        EACH(limb, limbs) total += worth(sums[limb][half], limb);
        out[half] = __builtin_convertvector((Ints)total, Floats);
    }
}

INLINE void multiply_rows(const int span, const int limbs, const int fp4, int64_t rows, const Matrix *matrix,
                          const char *x, const char *panel, int64_t k, const char *ahead,
                          float (*restrict out)[WIDTH]) {
    const int64_t group = matrix->group, size = scale_bytes(matrix), type = matrix->scales, has_zeros = matrix->zeros;
    const char *scales = panel + k * WIDTH / 2, *zeros = scales + groups_of(matrix, k) * WIDTH * size;
    const int64_t spans = k / span, pace = packed_bytes(matrix, k) / spans + 1;
    const Words *codes = (const Words *)panel;
    memset(out, 0, rows * sizeof *out);
    for (int64_t at = 0, left = group; at < spans; at++, x += rows * span_bytes(span), codes += span / 4) {
        EACH(line, span * WIDTH / 2 / LINE + 1) fetch(ahead + at * pace + line * LINE);
        Bytes values[SPAN / 4][2];
        EACH(i, span / 4) EACH(half, 2) {
            const Bytes own = (Bytes)(codes[i / 2 * 2 + half] >> i % 2 * 4) & 15;
            values[i][half] = fp4 ? look_up(own) : own;
        }
        for (int64_t row = 0; row < rows; row++) {
            const Span *own = (const Span *)(x + row * span_bytes(span));
            Floats sums[2];
            multiply_span(span, limbs, values, own, sums);
            EACH(half, 2) {
                if (!fp4 && has_zeros) {
                    const Ints zero = (Ints)spread(zeros + half * LANES, 1);
                    sums[half] += __builtin_convertvector(MIDDLE - zero, Floats) * own->sum;
                }
                ((Floats *)out[row])[half] += sums[half] * own->unit * load_scales(scales + half * LANES * size, type);
            }
        }
        if (!(left -= span)) left = group, scales += WIDTH * size, zeros += WIDTH * has_zeros;
    }
    const Floats *factors = (const Floats *)(zeros + (k % group ? WIDTH * has_zeros : 0));
    for (int64_t row = 0; matrix->factors && row < rows; row++)
        EACH(half, 2) ((Floats *)out[row])[half] *= factors[half];
}

/* Makes the span, the limbs and the type constants, and likewise a single row. */
void multiply_packed(const Matrix *matrix, int64_t rows, const void *x, const char *panel, int64_t k, const char *ahead,
                     float (*out)[WIDTH]) {
#define CASE(span, count, type) \
    if (is_short(matrix, k) == (span < SPAN) && matrix->limbs == count && matrix->fp4 == type) \
        rows == 1 ? multiply_rows(span, count, type, 1, matrix, x, panel, k, ahead, out) \
                  : multiply_rows(span, count, type, rows, matrix, x, panel, k, ahead, out);
#define CASES(span) CASE(span, 2, 0) CASE(span, 2, 1) CASE(span, 3, 0) CASE(span, 3, 1)
    CASES(SPAN) CASES(SPAN / 2)
}
