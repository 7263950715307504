/* Paged attention for a CPU: flash attention's online softmax, reading the KV cache where it lies.
 *
 * A "query row" is one token's query for one head. The rows that share a KV head are numbered
 * token * group + (head within the group), and a tile is a run of them from one sequence.
 * In a wide tile each row has a lane of a vector. So a key or a value is read one unit at a time, and broadcast:
 * the cache needs no packing, the softmax no sum across lanes, and head_dim may be anything.
 * A narrow tile, as in decode, would leave most lanes empty. Its products run along head_dim, and each key has a lane.
 */

#include "vectors.h"

#define TILE_VECTORS 3
#define KEY_BLOCK 32 /* keys between two updates of the softmax */
#define MAX_UNROLL 8
#define NARROW_VECTORS 4            /* of a value, at a time */
#define NARROW_ROWS (MAX_SUMS / 6)  /* likewise */
#define LINE_UNITS 16               /* in a line of the processor's cache */

const int tile_rows = TILE_VECTORS * LANES;

/* `Arguments` in attention.py has the same fields in the same order. */
typedef struct {
    const element *query, *key, *value; /* [tokens, heads or KV heads, head_dim], with the strides below */
    element *output;                    /* as `query`, and contiguous */
    element *cache;                     /* [KV heads, slots, planes, head_dim]: a key and a value, or one as both */
    const int32_t *table;               /* [sequences, table_width] of slots */
    const int64_t *rows, *positions, *new_slots; /* for each token */
    const int64_t *tiles;               /* [num_tiles, 2]: the first query row, and how many */
    const float *slopes, *sinks;        /* for each head, or NULL */
    int64_t query_stride, key_stride, value_stride; /* from token to token */
    int64_t num_tokens, num_tiles, heads, kv_heads, head_dim, planes, num_slots, table_width;
    int64_t window;                     /* 0 for none */
    int64_t chunked;                    /* the window starts again at each multiple of its size */
    float scale, softcap;               /* a cap of 0 is none */
    int threads;
} Arguments;

typedef struct {
    int64_t token, head;
} Row;

/* The keys that a tile goes through. */
typedef struct {
    const element *cache; /* of its KV head */
    const int32_t *slots;
    int64_t slot_size, first, last;
} Keys;

/* The state of one vector of a wide tile's rows. */
typedef struct {
    ints positions, first_keys;
    floats slopes;
    floats max, sum; /* of the scores so far, and of exp(score - max) */
} Softmax;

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

INLINE Row row_of(const Arguments *args, int64_t kv_head, int64_t row) {
    int64_t group = args->heads / args->kv_heads;
    return (Row){row / group, kv_head * group + row % group};
}

INLINE const element *query_of(const Arguments *args, Row row) {
    return args->query + row.token * args->query_stride + row.head * args->head_dim;
}

INLINE element *output_of(const Arguments *args, Row row) {
    return args->output + (row.token * args->heads + row.head) * args->head_dim;
}

INLINE Keys keys_of(const Arguments *args, int64_t kv_head, Row first, Row last) {
    int64_t slot_size = args->planes * args->head_dim;
    return (Keys){
        .cache = args->cache + kv_head * args->num_slots * slot_size,
        .slots = args->table + args->rows[first.token] * args->table_width,
        .slot_size = slot_size,
        .first = first_key_of(args, args->positions[first.token]),
        .last = args->positions[last.token],
    };
}

/* Find this block's keys and the next one's, padded with the last key. Returns how many this one really has. */
INLINE int find_block(const Keys *all, int64_t first, const element *keys[2 * KEY_BLOCK]) {
    for (int k = 0; k < 2 * KEY_BLOCK; k++) keys[k] = all->cache + all->slots[MIN(first + k, all->last)] * all->slot_size;
    return MIN(all->last - first + 1, KEY_BLOCK);
}

/* Start to fetch one line of this key's value, and of the key that comes a block later. */
INLINE void prefetch(const element **key, int64_t head_dim, int64_t first_unit) {
    __builtin_prefetch(key[0] + head_dim + first_unit * PER_UNIT);
    __builtin_prefetch(key[KEY_BLOCK] + first_unit * PER_UNIT);
}

/* Turn products into scores. `distance` is from each key to its query, and `slopes` are ALiBi's. */
INLINE floats score_of(const Arguments *args, floats product, ints distance, floats slopes, ints is_in_window) {
    floats score = product * args->scale;
    if (args->softcap) score = soft_cap(score, args->softcap);
    if (args->slopes) score -= slopes * __builtin_convertvector(distance, floats);
    return where((distance >= 0) & is_in_window, score, splat(-INFINITY));
}

/* Multiply `unroll` keys by all of a wide tile's rows. */
INLINE void multiply_keys(int vectors, int unroll, int64_t head_dim, units queries[][vectors], const element **keys,
                          floats products[][vectors]) {
    const int64_t num_units = head_dim / PER_UNIT;
    floats sums[MAX_UNROLL][TILE_VECTORS];
    EACH(k, unroll) EACH(v, vectors) sums[k][v] = splat(0);
    for (int64_t line = 0; line < num_units; line += LINE_UNITS) {
        EACH(k, unroll) prefetch(keys + k, head_dim, line);
        for (int64_t u = line; u < MIN(line + LINE_UNITS, num_units); u++)
            EACH(k, unroll) EACH(v, vectors) {
                sums[k][v] = add_products(sums[k][v], queries[u][v], ((unit *)keys[k])[u] + (units){0});
            }
    }
    EACH(k, unroll) EACH(v, vectors) products[k][v] = sums[k][v];
}

/* Turn one vector's products for a block of keys into weights. Returns the factor by which earlier weights shrink. */
INLINE floats weigh(const Arguments *args, int vectors, Softmax *softmax, int first_key, int num_keys,
                    floats scores[][vectors], int v) {
    floats max = softmax->max;
    for (int k = 0; k < num_keys; k++) {
        ints distance = softmax->positions - (first_key + k);
        scores[k][v] = score_of(args, scores[k][v], distance, softmax->slopes, softmax->first_keys <= first_key + k);
        max = where(scores[k][v] > max, scores[k][v], max);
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

/* Add a block's weighted values to `unroll` dimensions of a wide tile's outputs, from `first` on. */
INLINE void add_values(int vectors, int unroll, floats weights[][vectors], const float **values, int num_keys,
                       int64_t first, const floats *shrink, floats outputs[][vectors]) {
    floats sums[MAX_UNROLL][TILE_VECTORS];
    EACH(d, unroll) EACH(v, vectors) sums[d][v] = outputs[first + d][v] * shrink[v];
    for (int k = 0; k < num_keys; k++)
        EACH(d, unroll) EACH(v, vectors) sums[d][v] += values[k][first + d] * weights[k][v];
    EACH(d, unroll) EACH(v, vectors) outputs[first + d][v] = sums[d][v];
}

/* A value as floats: where it lies, or widened into `room`. */
INLINE const float *as_floats(const element *value, int64_t head_dim, floats *room) {
    if (PER_UNIT == 1) return (const float *)value;
    for (int64_t d = 0; d < head_dim; d += LANES) room[d / LANES] = load_some(value + d, head_dim - d);
    return (const float *)room;
}

INLINE void attend_wide(const Arguments *args, int vectors, int64_t kv_head, int64_t first_row, int num_rows) {
    const int unroll = vectors * MAX_UNROLL <= MAX_SUMS ? MAX_UNROLL : MAX_UNROLL / 2;
    const int64_t head_dim = args->head_dim, head_vectors = (head_dim + LANES - 1) / LANES;
    units queries[head_dim / PER_UNIT][vectors] __attribute__((aligned(4 * LANES)));
    floats outputs[head_vectors * LANES][vectors], widened[KEY_BLOCK][head_vectors];
    Softmax softmax[vectors];
    Row rows[num_rows];

    /* A lane with no row has a query of zeros at position 0. Its output is never read. */
    memset(queries, 0, sizeof queries);
    memset(outputs, 0, sizeof outputs);
    EACH(v, vectors) softmax[v] = (Softmax){.max = splat(-1e30f)}; /* finite, as a block may be wholly masked */
    for (int index = 0; index < num_rows; index++) {
        Row row = rows[index] = row_of(args, kv_head, first_row + index);
        int v = index / LANES, lane = index % LANES;
        const unit *query = (unit *)query_of(args, row);
        for (int64_t u = 0; u < head_dim / PER_UNIT; u++) ((unit *)queries[u])[index] = query[u];
        softmax[v].positions[lane] = args->positions[row.token];
        softmax[v].first_keys[lane] = first_key_of(args, args->positions[row.token]);
        if (args->slopes) softmax[v].slopes[lane] = args->slopes[row.head];
        if (args->sinks) {
            softmax[v].max[lane] = args->sinks[row.head];
            softmax[v].sum[lane] = 1;
        }
    }

    const Keys all = keys_of(args, kv_head, rows[0], rows[num_rows - 1]);
    for (int64_t first_key = all.first; first_key <= all.last; first_key += KEY_BLOCK) {
        const element *keys[2 * KEY_BLOCK];
        const float *values[KEY_BLOCK];
        floats scores[KEY_BLOCK][vectors], shrink[vectors];
        int num_keys = find_block(&all, first_key, keys);
        for (int k = 0; k < num_keys; k += unroll) multiply_keys(vectors, unroll, head_dim, queries, keys + k, scores + k);
        for (int v = 0; v < vectors; v++) shrink[v] = weigh(args, vectors, &softmax[v], first_key, num_keys, scores, v);
        for (int k = 0; k < num_keys; k++) values[k] = as_floats(keys[k] + all.slot_size - head_dim, head_dim, widened[k]);
        int64_t d = 0;
        for (; d + unroll <= head_dim; d += unroll) add_values(vectors, unroll, scores, values, num_keys, d, shrink, outputs);
        for (; d < head_dim; d++) add_values(vectors, 1, scores, values, num_keys, d, shrink, outputs);
    }

    for (int v = 0; v < vectors; v++)
        for (int64_t d = 0; d < head_dim; d += LANES) {
            units square[LANES];
            floats share = 1 / softmax[v].sum;
            EACH(offset, LANES) square[offset] = (units)(outputs[d + offset][v] * share);
            transpose(square);
            for (int lane = 0; lane < MIN(LANES, num_rows - v * LANES); lane++)
                store_some(output_of(args, rows[v * LANES + lane]) + d, (floats)square[lane], head_dim - d);
        }
}

/* One query's products with LANES keys. */
INLINE floats multiply_narrow(const element *query, const element **keys, int64_t head_dim) {
    floats sums[LANES];
    EACH(k, LANES) sums[k] = splat(0);
    for (int64_t v = 0; v < head_dim / PER_UNIT / LANES; v++)
        EACH(k, LANES) sums[k] = add_products(sums[k], ((units *)query)[v], ((units *)keys[k])[v]);
    return sum_each(sums);
}

/* Add a block's weighted values to NARROW_VECTORS of some rows' outputs. Each unit's parts go to vectors of their own. */
INLINE void add_values_narrow(int num_rows, float weights[][KEY_BLOCK], const float *shrink, const element **keys,
                              int num_keys, int64_t offset, floats *outputs, int64_t row_vectors) {
    floats sums[NARROW_ROWS][NARROW_VECTORS];
    EACH(row, num_rows) EACH(v, NARROW_VECTORS) sums[row][v] = outputs[row * row_vectors + v] * shrink[row];
    for (int k = 0; k < num_keys; k++)
        EACH(v, NARROW_VECTORS) {
            if (v * LANES % (LINE_UNITS * PER_UNIT) == 0) __builtin_prefetch(keys[KEY_BLOCK + k] + offset + v * LANES, 0, 2);
            floats value = part_of(((units *)(keys[k] + offset))[v / PER_UNIT], v % PER_UNIT);
            EACH(row, num_rows) sums[row][v] += weights[row][k] * value;
        }
    EACH(row, num_rows) EACH(v, NARROW_VECTORS) outputs[row * row_vectors + v] = sums[row][v];
}

static void attend_narrow(const Arguments *args, int64_t kv_head, int64_t first_row, int num_rows) {
    const int64_t head_dim = args->head_dim, row_vectors = head_dim / LANES;
    floats outputs[num_rows][row_vectors], sums[num_rows]; /* a row's sum is spread over the lanes */
    float maxima[num_rows], shrink[num_rows];
    float weights[num_rows][KEY_BLOCK] __attribute__((aligned(4 * LANES)));
    Row rows[num_rows];
    memset(outputs, 0, sizeof outputs);
    for (int index = 0; index < num_rows; index++) {
        rows[index] = row_of(args, kv_head, first_row + index);
        maxima[index] = args->sinks ? args->sinks[rows[index].head] : -1e30f;
        sums[index] = splat(args->sinks ? 1.0f / LANES : 0);
    }

    const Keys all = keys_of(args, kv_head, rows[0], rows[num_rows - 1]);
    for (int64_t first_key = all.first; first_key <= all.last; first_key += KEY_BLOCK) {
        const element *keys[2 * KEY_BLOCK];
        int num_keys = find_block(&all, first_key, keys);
        for (int index = 0; index < num_rows; index++) {
            Row row = rows[index];
            int position = args->positions[row.token], first_seen = first_key_of(args, position);
            floats *scores = (floats *)weights[index], max = splat(maxima[index]);
            floats slopes = splat(args->slopes ? args->slopes[row.head] : 0);
            for (int v = 0; v * LANES < num_keys; v++) {
                ints places = (int)first_key + v * LANES + lane_numbers();
                for (int k = v * LANES + index; k < (v + 1) * LANES; k += num_rows) /* a share of the next block's keys */
                    for (int64_t d = 0; d < head_dim; d += LINE_UNITS * PER_UNIT) __builtin_prefetch(keys[KEY_BLOCK + k] + d, 0, 2);
                floats product = multiply_narrow(query_of(args, row), keys + v * LANES, head_dim);
                scores[v] = score_of(args, product, position - places, slopes, places >= first_seen);
                max = where(scores[v] > max, scores[v], max);
            }
            EACH(step, __builtin_ctz(LANES)) max = where(swapped(max, 1 << step) > max, swapped(max, 1 << step), max);
            shrink[index] = exp_negative(maxima[index] - max)[0];
            maxima[index] = max[0];
            sums[index] *= shrink[index];
            for (int v = 0; v * LANES < num_keys; v++) sums[index] += scores[v] = exp_negative(scores[v] - max);
        }
        for (int index = 0; index < num_rows; index += NARROW_ROWS)
            for (int64_t v = 0; v < row_vectors; v += NARROW_VECTORS)
                EACH(fewer, NARROW_ROWS) if (MIN(num_rows - index, NARROW_ROWS) == NARROW_ROWS - fewer) {
                    add_values_narrow(NARROW_ROWS - fewer, weights + index, shrink + index, keys, num_keys,
                                      all.slot_size - head_dim + v * LANES, outputs[index] + v, row_vectors);
                }
    }

    for (int index = 0; index < num_rows; index++) {
        float share = 1 / sum_lanes(sums[index]);
        for (int64_t v = 0; v < row_vectors; v++) {
            units *parts = (units *)outputs[index] + v - v % PER_UNIT;
            floats in_order = (floats)(PER_UNIT == 1 ? parts[0] : interleaved(parts[0], parts[1], v % 2));
            store(output_of(args, rows[index]) + v * LANES, in_order * share);
        }
    }
}

static void write_cache(const Arguments *args, int64_t token, int64_t kv_head) {
    int64_t head_dim = args->head_dim, size = head_dim * sizeof(element);
    element *slot = args->cache + (kv_head * args->num_slots + args->new_slots[token]) * args->planes * head_dim;
    memcpy(slot, args->key + token * args->key_stride + kv_head * head_dim, size);
    if (args->planes == 2) memcpy(slot + head_dim, args->value + token * args->value_stride + kv_head * head_dim, size);
}

/* Write the step's keys and values to the cache. When all are written, attend. */
void attend(const Arguments *args) {
#pragma omp parallel num_threads(args->threads)
    {
#pragma omp for
        for (int64_t token = 0; token < args->num_tokens; token++)
            for (int64_t kv_head = 0; kv_head < args->kv_heads; kv_head++) write_cache(args, token, kv_head);

        /* One head at a time, so that a shared prefix stays in the core's cache from one tile to the next. */
#pragma omp for collapse(2) schedule(dynamic)
        for (int64_t kv_head = 0; kv_head < args->kv_heads; kv_head++)
            for (int64_t tile = 0; tile < args->num_tiles; tile++) {
                int64_t first_row = args->tiles[2 * tile], num_rows = args->tiles[2 * tile + 1];
                if (num_rows <= LANES / 2 && args->head_dim % (NARROW_VECTORS * LANES) == 0)
                    attend_narrow(args, kv_head, first_row, num_rows);
                else if (num_rows <= LANES)
                    attend_wide(args, 1, kv_head, first_row, num_rows);
                else if (num_rows <= 2 * LANES)
                    attend_wide(args, 2, kv_head, first_row, num_rows);
                else
                    attend_wide(args, TILE_VECTORS, kv_head, first_row, num_rows);
            }
    }
}
