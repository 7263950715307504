/* Vectors of the CPU's own width, and the elements of tensors: float32, or bfloat16 if BFLOAT16 is defined.
 *
 * A "unit" is 32 bits of a tensor: one float32, or two bfloat16. Arithmetic is always in float32.
 */

#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#if defined(__AVX512F__)
#include <immintrin.h>
#define LANES 16
#define MAX_SUMS 24 /* vectors that can accumulate in registers */
#elif defined(__AVX__)
#define LANES 8
#define MAX_SUMS 12
#else
#define LANES 4
#define MAX_SUMS 12
#endif

/* These are always inlined, so that the counts that they are given are constants. */
#define INLINE static inline __attribute__((always_inline))
#define EACH(index, count) _Pragma("GCC unroll 16") for (int index = 0; index < (count); index++)
#define MIN(a, b) ((a) < (b) ? (a) : (b))

typedef float floats __attribute__((vector_size(4 * LANES), may_alias));
typedef int32_t ints __attribute__((vector_size(4 * LANES), may_alias));
typedef uint32_t unit __attribute__((may_alias, aligned(2)));
typedef uint32_t units __attribute__((vector_size(4 * LANES), may_alias, aligned(2)));

INLINE floats splat(float x) { return x - (floats){0}; }

INLINE floats where(ints mask, floats yes, floats no) { return (floats)((mask & (ints)yes) | (~mask & (ints)no)); }

INLINE ints lane_numbers(void) {
    ints numbers;
    EACH(lane, LANES) numbers[lane] = lane;
    return numbers;
}

INLINE floats swapped(floats x, int distance) { return __builtin_shuffle(x, lane_numbers() ^ distance); }

INLINE float sum_lanes(floats x) {
    EACH(step, __builtin_ctz(LANES)) x += swapped(x, 1 << step);
    return x[0];
}

/* exp(x) for x <= 0, as 2^n * exp(r) with |r| <= ln(2) / 2. A NaN stays one, and a negligible result is 0. */
INLINE floats exp_negative(floats x) {
    const float rounder = 0x1.8p23f; /* adding it leaves the nearest integer in the low bits */
    floats shifted = x * (float)M_LOG2E + rounder;
    floats n = shifted - rounder;
    floats r = x - n * 0.693359375f + n * 2.12194440e-4f; /* ln(2) in two parts, of which the first is exact */
    floats series = splat(1.0f / 720);
    series = series * r + 1.0f / 120;
    series = series * r + 1.0f / 24;
    series = series * r + 1.0f / 6;
    series = series * r + 0.5f;
    series = series * r + 1.0f;
    series = series * r + 1.0f;
    floats power = (floats)((((ints)shifted + 127) & 0xff) << 23);
    return where(x < -60.0f, splat(0), series * power);
}

#ifdef BFLOAT16

typedef uint16_t element;
typedef uint16_t elements __attribute__((vector_size(2 * LANES), may_alias, aligned(2)));
#define PER_UNIT 2

/* The first or the second element of each unit. */
INLINE floats part_of(units x, int part) { return part ? (floats)(x & 0xffff0000) : (floats)(x << 16); }

INLINE floats load(const element *from) { return (floats)(__builtin_convertvector(*(elements *)from, units) << 16); }

/* Round to the nearest, and ties to even. */
INLINE void store(element *to, floats x) {
#ifdef __AVX512BF16__
    *(elements *)to = (elements)_mm512_cvtneps_pbh(x);
#else
    units bits = (units)x;
    bits = (units)where(x == x, (floats)(bits + 0x7fff + (bits >> 16 & 1)), splat(NAN));
    *(elements *)to = __builtin_convertvector(bits >> 16, elements);
#endif
}

#else

typedef float element;
#define PER_UNIT 1

INLINE floats part_of(units x, int part) { return (floats)x; }

INLINE floats load(const element *from) { return (floats) * (units *)from; }

INLINE void store(element *to, floats x) { *(units *)to = (units)x; }

#endif

/* In each lane, add the products of the two units' elements to the sum. */
INLINE floats add_products(floats sum, units left, units right) {
#if defined(BFLOAT16) && defined(__AVX512BF16__)
    return _mm512_dpbf16_ps(sum, (__m512bh)left, (__m512bh)right);
#else
    EACH(part, PER_UNIT) sum += part_of(left, part) * part_of(right, part);
    return sum;
#endif
}

/* `load` and `store` for up to LANES elements, where a row ends within a vector. */
INLINE floats load_some(const element *from, int64_t count) {
    if (count >= LANES) return load(from);
    element padded[LANES] = {0};
    memcpy(padded, from, count * sizeof(element));
    return load(padded);
}

INLINE void store_some(element *to, floats x, int64_t count) {
    if (count >= LANES) return store(to, x);
    element padded[LANES];
    store(padded, x);
    memcpy(to, padded, count * sizeof(element));
}

/* Take lanes from two vectors in turn: those of their first halves, or of their second. */
INLINE units interleaved(units first, units second, int half) {
    ints lanes = lane_numbers();
    return __builtin_shuffle(first, second, (lanes >> 1) + (lanes & 1) * LANES + half * (LANES / 2));
}

INLINE void transpose(units square[LANES]) {
    EACH(step, __builtin_ctz(LANES)) {
        units mixed[LANES];
        EACH(row, LANES) mixed[row] = interleaved(square[row / 2], square[row / 2 + LANES / 2], row % 2);
        EACH(row, LANES) square[row] = mixed[row];
    }
}

/* The sum of each vector's lanes, in a lane of its own. It is far cheaper than LANES times `sum_lanes`. */
INLINE floats sum_each(floats sums[LANES]) {
    EACH(step, __builtin_ctz(LANES)) EACH(k, LANES >> (step + 1)) {
        units first = (units)sums[k], second = (units)sums[k + (LANES >> (step + 1))];
        sums[k] = (floats)interleaved(first, second, 0) + (floats)interleaved(first, second, 1);
    }
    return sums[0];
}
