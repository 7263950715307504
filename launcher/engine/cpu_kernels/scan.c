/* The scan of a recurrent layer for a CPU in float32, token by token. `Scan` in recurrent_ops.py has the formula.
 *
 * A head's state is [key_dim, value_dim], and its columns are independent. So one piece of work is a block of columns
 * for one head of one sequence: that block stays in the first-level cache for all of the sequence's tokens.
 */

#include <stdint.h>
#include <string.h>

#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif

#define VECTORS 4 /* across a block, so that as many sums are in flight */
#define BLOCK (VECTORS * LANES)
#define EACH(index) _Pragma("GCC unroll 4") for (int index = 0; index < VECTORS; index++)

typedef float floats __attribute__((vector_size(4 * LANES)));

/* `Arguments` in scan.py has the same fields in the same order. */
typedef struct {
    const float *query, *key; /* [tokens, key_heads, key_dim] */
    const float *value;       /* [tokens, heads, value_dim] */
    const float *decay;       /* [tokens, heads, decay_dim], where that is 1 or key_dim */
    const float *beta;        /* [tokens, heads], or NULL */
    float *output;            /* as `value` */
    float *states;            /* [rows, heads, key_dim, value_dim] */
    const int64_t *segments;  /* [num_segments, 4]: first token, number of tokens, source row, target row */
    int64_t num_segments, heads, key_heads, key_dim, value_dim, decay_dim;
    int threads;
} Arguments;

/* A whole block's size is a constant, so that its copy is a few instructions. */
static inline void copy(void *target, const void *source, int64_t width) {
    if (width == BLOCK)
        memcpy(target, source, BLOCK * sizeof(float));
    else
        memcpy(target, source, width * sizeof(float));
}

static inline void advance(const Arguments *args, floats state[][VECTORS], int64_t token, int64_t head, int64_t column,
                           int64_t width) {
    const int64_t key_dim = args->key_dim;
    const int64_t key_head = token * args->key_heads + head / (args->heads / args->key_heads);
    const int64_t own_head = token * args->heads + head;
    const float *query = args->query + key_head * key_dim, *key = args->key + key_head * key_dim;
    const float *decay = args->decay + own_head * args->decay_dim;
    const int64_t decay_stride = args->decay_dim > 1;

    floats value[VECTORS] = {0};
    copy(value, args->value + own_head * args->value_dim + column, width);
    if (args->beta) {
        floats recalled[VECTORS] = {0};
        for (int64_t k = 0; k < key_dim; k++) EACH(v) recalled[v] += key[k] * decay[k * decay_stride] * state[k][v];
        EACH(v) value[v] = args->beta[own_head] * (value[v] - recalled[v]);
    }
    floats output[VECTORS] = {0};
    for (int64_t k = 0; k < key_dim; k++) EACH(v) {
            state[k][v] = decay[k * decay_stride] * state[k][v] + key[k] * value[v];
            output[v] += query[k] * state[k][v];
        }
    copy(args->output + own_head * args->value_dim + column, output, width);
}

static void scan_block(const Arguments *args, const int64_t *segment, int64_t head, int64_t column) {
    const int64_t key_dim = args->key_dim, value_dim = args->value_dim;
    const int64_t width = value_dim - column < BLOCK ? value_dim - column : BLOCK;
    const float *source = args->states + (segment[2] * args->heads + head) * key_dim * value_dim + column;
    float *target = args->states + (segment[3] * args->heads + head) * key_dim * value_dim + column;

    floats state[key_dim][VECTORS];
    if (width < BLOCK) memset(state, 0, sizeof state);
    for (int64_t k = 0; k < key_dim; k++) copy(state[k], source + k * value_dim, width);
    for (int64_t token = segment[0]; token < segment[0] + segment[1]; token++)
        advance(args, state, token, head, column, width);
    for (int64_t k = 0; k < key_dim; k++) copy(target + k * value_dim, state[k], width);
}

void scan(const Arguments *args) {
#pragma omp parallel for collapse(2) schedule(dynamic) num_threads(args->threads)
    for (int64_t segment = 0; segment < args->num_segments; segment++)
        for (int64_t head = 0; head < args->heads; head++)
            for (int64_t column = 0; column < args->value_dim; column += BLOCK)
                scan_block(args, args->segments + 4 * segment, head, column);
}
