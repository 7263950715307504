/* What surrounds a layer's matrix products, in one pass each: RMSNorm, RoPE and the gated activation.
 *
 * An input may be a slice of a merged projection's output, so long as its last dimension is contiguous.
 */

#include "vectors.h"

#define MIN_SHARED 16384 /* elements; fewer are done before another thread has woken */

INLINE floats sigmoid(floats x) {
    ints is_negative = x < 0.0f;
    floats e = exp_negative(where(is_negative, x, -x));
    return where(is_negative, e, splat(1)) / (1.0f + e);
}

/* The inputs are [outer, inner, width]. `gate` is like the output, or NULL. */
void rms_norm(const element *inputs, const element *gate, const element *weight, element *output, int64_t outer,
              int64_t inner, int64_t width, int64_t outer_stride, int64_t inner_stride, int64_t threads, double eps,
              double weight_offset) {
#pragma omp parallel for num_threads(threads) if (outer * inner * width >= MIN_SHARED)
    for (int64_t row = 0; row < outer * inner; row++) {
        const element *x = inputs + row / inner * outer_stride + row % inner * inner_stride;
        floats squares = splat(0);
        for (int64_t d = 0; d < width; d += LANES) squares += load_some(x + d, width - d) * load_some(x + d, width - d);
        float inverse_rms = 1 / sqrtf(sum_lanes(squares) / width + (float)eps);
        for (int64_t d = 0; d < width; d += LANES) {
            floats scale = load_some(weight + d, width - d) + (float)weight_offset;
            floats normalized = load_some(x + d, width - d) * inverse_rms * scale;
            if (gate) {
                floats gates = load_some(gate + row * width + d, width - d);
                normalized *= gates * sigmoid(gates);
            }
            store_some(output + row * width + d, normalized, width - d);
        }
    }
}

/* Rotate each dimension of a head's first half with its partner in the second. Those beyond `rotary_dim` are copied.
 * The output is [tokens, the query's heads and then the key's, head_dim], and `cos` and `sin` are [tokens, angles]. */
void rope(const element *query, const element *key, const element *cos, const element *sin, element *output,
          int64_t num_tokens, int64_t heads, int64_t kv_heads, int64_t head_dim, int64_t rotary_dim, int64_t angles,
          int64_t query_token_stride, int64_t query_head_stride, int64_t key_token_stride, int64_t key_head_stride,
          int64_t threads) {
    const int64_t all_heads = heads + kv_heads, half = rotary_dim / 2;
#pragma omp parallel for num_threads(threads) if (num_tokens * all_heads * head_dim >= MIN_SHARED)
    for (int64_t token = 0; token < num_tokens; token++)
        for (int64_t head = 0; head < all_heads; head++) {
            const element *x = head < heads ? query + token * query_token_stride + head * query_head_stride
                                            : key + token * key_token_stride + (head - heads) * key_head_stride;
            element *rotated = output + (token * all_heads + head) * head_dim;
            for (int64_t d = 0; d < half; d += LANES) {
                int64_t count = half - d, early = token * angles + d, late = early + angles - half;
                floats first = load_some(x + d, count), second = load_some(x + half + d, count);
                floats new_first = first * load_some(cos + early, count) - second * load_some(sin + early, count);
                floats new_second = second * load_some(cos + late, count) + first * load_some(sin + late, count);
                store_some(rotated + d, new_first, count);
                store_some(rotated + half + d, new_second, count);
            }
            if (rotary_dim < head_dim) memcpy(rotated + rotary_dim, x + rotary_dim, (head_dim - rotary_dim) * sizeof *x);
        }
}

/* activation(gate) * up, with SiLU or else GELU's tanh form. */
void gated_activation(const element *gate, const element *up, element *output, int64_t rows, int64_t width,
                      int64_t gate_stride, int64_t up_stride, int64_t is_gelu, int64_t threads) {
#pragma omp parallel for num_threads(threads) if (rows * width >= MIN_SHARED)
    for (int64_t row = 0; row < rows; row++)
        for (int64_t d = 0; d < width; d += LANES) {
            floats x = load_some(gate + row * gate_stride + d, width - d);
            /* (1 + tanh(y)) / 2 is sigmoid(2y), and this factor is 2 * sqrt(2 / pi). */
            floats exponent = x;
            if (is_gelu) exponent = 1.5957691216f * (x + 0.044715f * x * x * x);
            floats product = x * sigmoid(exponent) * load_some(up + row * up_stride + d, width - d);
            store_some(output + row * width + d, product, width - d);
        }
}
