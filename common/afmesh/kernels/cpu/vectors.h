/* The processor's widest vectors. */
#pragma once
#include <stdint.h>
#include <string.h>

/* ROWS pairs of sums must fit in the vector registers. */
#if defined(__AVX512F__)
enum { LANES = 16, ROWS = 12 };
#elif defined(__AVX2__)
enum { LANES = 8, ROWS = 6 };
#elif defined(__aarch64__)
enum { LANES = 4, ROWS = 12 };
#else
enum { LANES = 4, ROWS = 4 };
#endif

typedef float Floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint32_t Words __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

#define INLINE static inline __attribute__((always_inline))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

INLINE float sum_lanes(Floats all) {
    typedef float Four __attribute__((vector_size(16), aligned(4), may_alias));
    Four sum = {0};
    for (int part = 0; part < LANES / 4; part++) sum += ((const Four *)&all)[part];
    return (sum[0] + sum[2]) + (sum[1] + sum[3]);
}

INLINE float dot(const float *a, const float *b, int64_t width) {
    Floats sums = {0};
    float sum = 0;
    int64_t i = 0;
    for (; i + LANES <= width; i += LANES) sums += *(const Floats *)(a + i) * *(const Floats *)(b + i);
    for (; i < width; i++) sum += a[i] * b[i];
    return sum + sum_lanes(sums);
}

INLINE Floats load_lanes(const float *from, int64_t lanes) {
    if (lanes == LANES) return *(const Floats *)from;
    Floats some = {0};
    memcpy(&some, from, lanes * sizeof *from);
    return some;
}

INLINE void store_lanes(float *to, Floats values, int64_t lanes) {
    if (lanes == LANES) *(Floats *)to = values;
    else memcpy(to, &values, lanes * sizeof *to);
}

/* e^x as 2^n e^r, with |r| <= ln(2) / 2 and e^r by its series. Above 87 it is infinite, and below -87 zero. */
INLINE Floats exp_lanes(Floats x) {
    const Words high = (Words)(x > 87.f), far = high | (Words)(x < -87.f);
    const Floats rounded = x * 1.44269504f + 0x1.8p23f, n = rounded - 0x1.8p23f; /* its low bits are n */
    const Floats r = x - n * 0.693359375f + n * 2.12194440e-4f;                  /* ln(2) in two parts */
    Floats sum = (Floats){0} + 1;
    _Pragma("GCC unroll 7") for (int term = 7; term; term--) sum = 1 + sum * (r * (1.f / term));
    return (Floats)(((Words)(sum * (Floats)(((Words)rounded + 127) << 23)) & ~far) | (high & 0x7f800000));
}
