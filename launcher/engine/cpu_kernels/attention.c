/* Paged attention for a CPU in float32: flash attention's online softmax, reading the KV cache where it lies.
 *
 * A "query row" is one token's query for one head. The rows that share a KV head are numbered
 * token * group + (head within the group), and a tile is a run of them from one sequence.
 * Each row of a tile has a lane of a vector. So a key or a value is read one number at a time, and broadcast:
 * the cache needs no packing, the softmax no sum across lanes, and head_dim may be anything.
 * A "narrow" tile, as in decode, would leave most lanes empty. Its two products run along head_dim instead.
 */

#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#if defined(__AVX512F__)
#define LANES 16
#define MAX_SUMS 24 /* vectors that can accumulate in registers */
#elif defined(__AVX__)
#define LANES 8
#define MAX_SUMS 12
#else
#define LANES 4
#define MAX_SUMS 12
#endif

#define TILE_VECTORS 3
#define KEY_BLOCK 32 /* keys between two updates of the softmax */
#define MAX_UNROLL 8
#define NARROW_UNROLL 4
#define CACHE_LINE 16 /* floats */

/* These are always inlined, so that `vectors`, `unroll` and `narrow` are constants. */
#define INLINE static inline __attribute__((always_inline))
#define EACH(index, count) _Pragma("GCC unroll 8") for (int index = 0; index < (count); index++)

typedef float floats __attribute__((vector_size(4 * LANES)));
typedef float quad __attribute__((vector_size(16)));
typedef float unaligned __attribute__((vector_size(4 * LANES), aligned(4)));
typedef int32_t ints __attribute__((vector_size(4 * LANES)));

const int tile_rows = TILE_VECTORS * LANES;

/* `Arguments` in attention.py has the same fields in the same order. */
typedef struct {
    const float *query, *key, *value; /* [tokens, heads or KV heads, head_dim] */
    float *output;                    /* as `query` */
    float *cache;                     /* [KV heads, slots, planes, head_dim]: a key and a value, or one as both */
    const int32_t *table;             /* [sequences, table_width] of slots */
    const int64_t *rows, *positions, *new_slots; /* for each token */
    const int64_t *tiles;             /* [num_tiles, 2]: the first query row, and how many */
    const float *slopes, *sinks;      /* for each head, or NULL */
    int64_t num_tokens, num_tiles, heads, kv_heads, head_dim, planes, num_slots, table_width;
    int64_t window;                   /* 0 for none */
    int64_t chunked;                  /* the window starts again at each multiple of its size */
    float scale, softcap;             /* a cap of 0 is none */
    int threads;
} Arguments;

/* The state of one vector of query rows. */
typedef struct {
    ints positions, first_keys;
    floats slopes;
    floats max, sum; /* of the scores so far, and of exp(score - max) */
} Softmax;

INLINE floats splat(float x) { return x - (floats){0}; }

INLINE floats where(ints mask, floats yes, floats no) { return (floats)((mask & (ints)yes) | (~mask & (ints)no)); }

INLINE float sum_lanes(floats x) {
    union {
        floats whole;
        quad parts[LANES / 4];
    } split = {x};
    quad sum = split.parts[0];
    EACH(part, LANES / 4 - 1) sum += split.parts[part + 1];
    return (sum[0] + sum[2]) + (sum[1] + sum[3]);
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

INLINE floats soft_cap(floats score, float cap) {
    ints is_negative = score < 0.0f;
    floats e = exp_negative(where(is_negative, score, -score) * (2 / cap));
    floats capped = cap * (1.0f - e) / (1.0f + e); /* cap * tanh(|score| / cap) */
    return where(is_negative, -capped, capped);
}

INLINE int64_t first_key_of(const Arguments *args, int64_t position) {
    if (args->chunked) return position - position % args->window;
    return args->window && position >= args->window ? position - args->window + 1 : 0;
}

/* Start to fetch one line of each of these keys' values, and of the keys that come a block later. */
INLINE void prefetch(int unroll, const float **keys, int64_t head_dim, int64_t line) {
    EACH(k, unroll) {
        __builtin_prefetch(keys[k] + head_dim + line);
        __builtin_prefetch(keys[k + KEY_BLOCK] + line);
    }
}

/* Score `unroll` keys against all of the tile's rows. */
INLINE void score_keys(int vectors, int unroll, int64_t head_dim, floats queries[][vectors], const float **keys,
                       floats scores[][vectors]) {
    floats sums[MAX_UNROLL][TILE_VECTORS];
    EACH(k, unroll) EACH(v, vectors) sums[k][v] = splat(0);
    for (int64_t line = 0; line < head_dim; line += CACHE_LINE) {
        prefetch(unroll, keys, head_dim, line);
        int64_t end = line + CACHE_LINE < head_dim ? line + CACHE_LINE : head_dim;
        for (int64_t d = line; d < end; d++)
            EACH(k, unroll) EACH(v, vectors) sums[k][v] += keys[k][d] * queries[d][v];
    }
    EACH(k, unroll) EACH(v, vectors) scores[k][v] = sums[k][v];
}

/* `score_keys` for a narrow tile, whose `queries` are [rows, head_dim]. */
INLINE void score_keys_narrow(int unroll, int num_rows, int64_t head_dim, const float *queries, const float **keys,
                              floats *scores) {
    for (int64_t line = 0; line < head_dim; line += CACHE_LINE) prefetch(unroll, keys, head_dim, line);
    EACH(k, unroll) scores[k] = splat(0);
    for (int row = 0; row < num_rows; row++) {
        floats sums[MAX_UNROLL];
        EACH(k, unroll) sums[k] = splat(0);
        for (int64_t d = 0; d < head_dim; d += LANES)
            EACH(k, unroll) sums[k] += *(unaligned *)(keys[k] + d) * *(floats *)(queries + row * head_dim + d);
        EACH(k, unroll) scores[k][row] = sum_lanes(sums[k]);
    }
}

/* Turn one vector's scores for a block of keys into weights. Returns the factor by which earlier weights shrink. */
INLINE floats weigh(const Arguments *args, int vectors, Softmax *softmax, int first_key, int num_keys,
                    floats scores[][vectors], int v) {
    floats max = softmax->max;
    for (int k = 0; k < num_keys; k++) {
        ints distance = softmax->positions - (first_key + k);
        floats score = scores[k][v];
        if (args->softcap) score = soft_cap(score, args->softcap);
        if (args->slopes) score -= softmax->slopes * __builtin_convertvector(distance, floats);
        score = where((distance >= 0) & (softmax->first_keys <= first_key + k), score, splat(-INFINITY));
        max = where(score > max, score, max);
        scores[k][v] = score;
    }
    floats shrink = exp_negative(softmax->max - max);
    floats sum = softmax->sum * shrink;
    for (int k = 0; k < num_keys; k++) {
        scores[k][v] = exp_negative(scores[k][v] - max);
        sum += scores[k][v];
    }
    softmax->max = max;
    softmax->sum = sum;
    return shrink;
}

/* Add a block's weighted values to `unroll` dimensions of the outputs. `offset` leads from a key to the first. */
INLINE void add_values(int vectors, int unroll, floats weights[][vectors], const float **keys, int num_keys,
                       int64_t offset, const floats *shrink, floats outputs[][vectors]) {
    floats sums[MAX_UNROLL][TILE_VECTORS];
    EACH(d, unroll) EACH(v, vectors) sums[d][v] = outputs[d][v] * shrink[v];
    for (int k = 0; k < num_keys; k++) {
        const float *value = keys[k] + offset;
        EACH(d, unroll) EACH(v, vectors) sums[d][v] += value[d] * weights[k][v];
    }
    EACH(d, unroll) EACH(v, vectors) outputs[d][v] = sums[d][v];
}

/* `add_values` for `unroll` vectors of one row's output, in a narrow tile. */
INLINE void add_values_narrow(int unroll, int row, const floats *weights, const float **keys, int num_keys,
                              int64_t offset, float shrink, floats *output) {
    floats sums[MAX_UNROLL];
    EACH(v, unroll) sums[v] = output[v] * shrink;
    for (int k = 0; k < num_keys; k++)
        EACH(v, unroll) sums[v] += weights[k][row] * ((unaligned *)(keys[k] + offset))[v];
    EACH(v, unroll) output[v] = sums[v];
}

INLINE void attend_tile(const Arguments *args, int vectors, bool narrow, int64_t kv_head, int64_t first_row,
                        int num_rows) {
    const int unroll = vectors * MAX_UNROLL <= MAX_SUMS ? MAX_UNROLL : MAX_UNROLL / 2;
    const int64_t head_dim = args->head_dim;
    const int64_t group = args->heads / args->kv_heads;
    floats queries[head_dim][vectors], outputs[head_dim][vectors];
    float *flat_queries = (float *)queries, *flat_outputs = (float *)outputs;
    const int64_t row_stride = narrow ? head_dim : 1, dim_stride = narrow ? 1 : vectors * LANES; /* of those two */
    Softmax softmax[vectors];
    int64_t offsets[num_rows]; /* of each row in `query` and `output` */

    /* A lane with no row has a query of zeros at position 0. Its output is never read. */
    memset(queries, 0, sizeof queries);
    memset(outputs, 0, sizeof outputs);
    EACH(v, vectors) softmax[v] = (Softmax){.max = splat(-1e30f)}; /* finite, as a block may be wholly masked */
    for (int row = 0; row < num_rows; row++) {
        int64_t token = (first_row + row) / group;
        int64_t head = kv_head * group + (first_row + row) % group;
        int v = row / LANES, lane = row % LANES;
        offsets[row] = (token * args->heads + head) * head_dim;
        for (int64_t d = 0; d < head_dim; d++)
            flat_queries[row * row_stride + d * dim_stride] = args->query[offsets[row] + d] * args->scale;
        softmax[v].positions[lane] = args->positions[token];
        softmax[v].first_keys[lane] = first_key_of(args, args->positions[token]);
        if (args->slopes) softmax[v].slopes[lane] = args->slopes[head];
        if (args->sinks) {
            softmax[v].max[lane] = args->sinks[head];
            softmax[v].sum[lane] = 1;
        }
    }

    const int32_t *slots = args->table + args->rows[first_row / group] * args->table_width;
    const int64_t slot_size = args->planes * head_dim, to_value = slot_size - head_dim;
    const float *head_keys = args->cache + kv_head * args->num_slots * slot_size;
    const int64_t last_key = args->positions[(first_row + num_rows - 1) / group];
    int64_t first_key = first_key_of(args, args->positions[first_row / group]);
    for (; first_key <= last_key; first_key += KEY_BLOCK) {
        int num_keys = last_key - first_key < KEY_BLOCK ? last_key - first_key + 1 : KEY_BLOCK;
        const float *keys[2 * KEY_BLOCK]; /* this block's and the next one's, padded with the last key */
        for (int k = 0; k < 2 * KEY_BLOCK; k++)
            keys[k] = head_keys + slots[first_key + k < last_key ? first_key + k : last_key] * slot_size;

        floats scores[KEY_BLOCK][vectors], shrink[vectors];
        if (narrow) {
            for (int k = 0; k < num_keys; k += NARROW_UNROLL)
                score_keys_narrow(NARROW_UNROLL, num_rows, head_dim, flat_queries, keys + k, scores[k]);
            shrink[0] = weigh(args, 1, softmax, first_key, num_keys, scores, 0);
            for (int row = 0; row < num_rows; row++)
                for (int64_t d = 0; d < head_dim; d += NARROW_UNROLL * LANES)
                    add_values_narrow(NARROW_UNROLL, row, scores[0], keys, num_keys, to_value + d, shrink[0][row],
                                      (floats *)(flat_outputs + row * head_dim + d));
            continue;
        }
        for (int k = 0; k < num_keys; k += unroll) score_keys(vectors, unroll, head_dim, queries, keys + k, scores + k);
        for (int v = 0; v < vectors; v++) shrink[v] = weigh(args, vectors, &softmax[v], first_key, num_keys, scores, v);
        int64_t d = 0;
        for (; d + unroll <= head_dim; d += unroll)
            add_values(vectors, unroll, scores, keys, num_keys, to_value + d, shrink, outputs + d);
        for (; d < head_dim; d++) add_values(vectors, 1, scores, keys, num_keys, to_value + d, shrink, outputs + d);
    }

    for (int row = 0; row < num_rows; row++) {
        float share = 1 / softmax[row / LANES].sum[row % LANES];
        for (int64_t d = 0; d < head_dim; d++)
            args->output[offsets[row] + d] = flat_outputs[row * row_stride + d * dim_stride] * share;
    }
}

static void store(const Arguments *args, int64_t token, int64_t kv_head) {
    int64_t head_dim = args->head_dim;
    int64_t source = (token * args->kv_heads + kv_head) * head_dim;
    float *key = args->cache + (kv_head * args->num_slots + args->new_slots[token]) * args->planes * head_dim;
    memcpy(key, args->key + source, head_dim * sizeof(float));
    if (args->planes == 2) memcpy(key + head_dim, args->value + source, head_dim * sizeof(float));
}

/* Write the step's keys and values to the cache. When all are written, attend. */
void attend(const Arguments *args) {
#pragma omp parallel num_threads(args->threads)
    {
#pragma omp for
        for (int64_t token = 0; token < args->num_tokens; token++)
            for (int64_t kv_head = 0; kv_head < args->kv_heads; kv_head++) store(args, token, kv_head);

        /* One head at a time, so that a shared prefix stays in the core's cache from one tile to the next. */
#pragma omp for collapse(2) schedule(dynamic)
        for (int64_t kv_head = 0; kv_head < args->kv_heads; kv_head++)
            for (int64_t tile = 0; tile < args->num_tiles; tile++) {
                int64_t first_row = args->tiles[2 * tile], num_rows = args->tiles[2 * tile + 1];
                if (num_rows <= LANES / 2 && args->head_dim % (NARROW_UNROLL * LANES) == 0)
                    attend_tile(args, 1, true, kv_head, first_row, num_rows);
                else if (num_rows <= LANES)
                    attend_tile(args, 1, false, kv_head, first_row, num_rows);
                else if (num_rows <= 2 * LANES)
                    attend_tile(args, 2, false, kv_head, first_row, num_rows);
                else
                    attend_tile(args, TILE_VECTORS, false, kv_head, first_row, num_rows);
            }
    }
}
