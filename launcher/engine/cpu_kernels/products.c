/* Linear layers in bfloat16, for a CPU with AVX512-BF16.
 *
 * The weights are read where they lie, so replicas go on sharing their file's pages. It is the inputs that are packed:
 * each token gets a lane, and a pair of weights is broadcast to all of them. The products are then transposed back.
 * A few tokens would leave most lanes empty, so those that are left over are multiplied along their columns instead.
 */

#include "vectors.h"

#define PANEL_VECTORS 3 /* of tokens */
#define PANEL_TOKENS (PANEL_VECTORS * LANES)
#define SUM_ROWS 8                    /* of the weights, at a time */
#define MAX_LEFT_OVER 8
#define SIDE 4                        /* so many rows by so many left-over tokens fill a vector */
#define BLOCK_ROWS (PER_UNIT * LANES) /* whose outputs fill a vector */

typedef struct {
    const element *weights; /* [rows, columns] */
    const element *bias;    /* or NULL */
    int64_t rows;
} Matrix;

/* Pack LANES tokens' inputs into one of a panel's vectors. A panel is [units of a row, vectors]. */
static void pack(const element *inputs, int64_t num_tokens, int64_t num_units, units *panel, int vectors) {
    for (int64_t first = 0; first < num_units; first += LANES) {
        int count = MIN(num_units - first, LANES);
        units square[LANES];
        EACH(token, LANES) {
            __mmask16 mask = token < num_tokens ? (1 << count) - 1 : 0;
            square[token] = (units)_mm512_maskz_loadu_epi32(mask, (unit *)inputs + token * num_units + first);
        }
        transpose(square);
        for (int u = 0; u < count; u++) panel[(first + u) * vectors] = square[u];
    }
}

/* Multiply SUM_ROWS rows by a panel, and start to fetch as many bytes from `ahead`. */
INLINE void multiply_rows(int vectors, const unit *rows[SUM_ROWS], const units *panel, int64_t num_units,
                          const unit *ahead, floats products[][PANEL_VECTORS]) {
    floats sums[SUM_ROWS][PANEL_VECTORS];
    EACH(row, SUM_ROWS) EACH(v, vectors) sums[row][v] = splat(0);
    for (int64_t u = 0; u < num_units; u++) {
        __builtin_prefetch(ahead + u * SUM_ROWS, 0, 2);
        EACH(row, SUM_ROWS) EACH(v, vectors) {
            sums[row][v] = add_products(sums[row][v], panel[u * vectors + v], rows[row][u] + (units){0});
        }
    }
    EACH(row, SUM_ROWS) EACH(v, vectors) products[row][v] = sums[row][v];
}

/* Write a block's products for LANES tokens, of which `num_tokens` are real. */
INLINE void write_block(floats products[][PANEL_VECTORS], int v, int64_t num_tokens, int64_t num_rows, element *output,
                        int64_t stride) {
    units square[LANES];
    ints lanes = lane_numbers();
    __m512i paired = (__m512i)(lanes | (lanes + LANES) << 16);
    EACH(pair, LANES) {
        __m512bh halves = _mm512_cvtne2ps_pbh(products[2 * pair + 1][v], products[2 * pair][v]);
        square[pair] = (units)_mm512_permutexvar_epi16(paired, (__m512i)halves);
    }
    transpose(square);
    __mmask32 mask = (1ull << MIN(num_rows, BLOCK_ROWS)) - 1;
    EACH(token, LANES) if (token < num_tokens) _mm512_mask_storeu_epi16(output + token * stride, mask, (__m512i)square[token]);
}

/* BLOCK_ROWS of a matrix's outputs, for the tokens that are packed. */
static void multiply_panels(const Matrix *matrix, int64_t first_row, const units *panels, int64_t num_tokens,
                           int64_t num_units, element *output, int64_t stride) {
    const int64_t num_rows = matrix->rows - first_row;
    const unit *block = (unit *)matrix->weights + first_row * num_units;
    for (int64_t first = 0; first < num_tokens; first += PANEL_TOKENS) {
        const int vectors = MIN((num_tokens - first + LANES - 1) / LANES, PANEL_VECTORS);
        const units *panel = panels + first / LANES * num_units;
        floats products[BLOCK_ROWS][PANEL_VECTORS];
        for (int start = 0; start < BLOCK_ROWS; start += SUM_ROWS) {
            const unit *rows[SUM_ROWS], *ahead = block + (start + BLOCK_ROWS) * num_units;
            EACH(row, SUM_ROWS) rows[row] = block + MIN(start + row, num_rows - 1) * num_units;
            EACH(fewer, PANEL_VECTORS) if (vectors == PANEL_VECTORS - fewer) {
                multiply_rows(PANEL_VECTORS - fewer, rows, panel, num_units, ahead, products + start);
            }
        }
        for (int row = 0; matrix->bias && row < MIN(num_rows, BLOCK_ROWS); row++)
            for (int v = 0; v < vectors; v++) products[row][v] += load_some(matrix->bias + first_row + row, 1)[0];
        for (int v = 0; v < vectors; v++) {
            int64_t token = first + v * LANES;
            write_block(products, v, num_tokens - token, num_rows, output + token * stride + first_row, stride);
        }
    }
}

/* The products of some tokens with SIDE rows, token by token. It starts to fetch as many bytes from `ahead`. */
INLINE floats multiply_square(int num_tokens, const unit *rows[SIDE], const unit *inputs, int64_t num_units, const unit *ahead) {
    floats sums[LANES];
    EACH(sum, LANES) sums[sum] = splat(0);
    for (int64_t u = 0; u < num_units; u += LANES) {
        __mmask16 mask = (1 << MIN(num_units - u, LANES)) - 1;
        units weights[SIDE];
        EACH(row, SIDE) {
            __builtin_prefetch(ahead + u * SIDE + row * LANES, 0, 2);
            weights[row] = (units)_mm512_maskz_loadu_epi32(mask, rows[row] + u);
        }
        EACH(token, num_tokens) {
            units x = (units)_mm512_maskz_loadu_epi32(mask, inputs + token * num_units + u);
            EACH(row, SIDE) sums[token * SIDE + row] = add_products(sums[token * SIDE + row], weights[row], x);
        }
    }
    return sum_each(sums);
}

/* `multiply_panels` for the tokens that are left over, where they lie. */
static void multiply_left_over(const Matrix *matrix, int64_t first_row, const unit *inputs, int num_tokens, int64_t num_units, element *output, int64_t stride) {
    const int64_t num_rows = MIN(matrix->rows - first_row, BLOCK_ROWS);
    const unit *block = (unit *)matrix->weights + first_row * num_units;
    float products[MAX_LEFT_OVER][BLOCK_ROWS] __attribute__((aligned(4 * LANES)));
    for (int start = 0; start < BLOCK_ROWS; start += SIDE) {
        const unit *rows[SIDE], *ahead = block + (start + BLOCK_ROWS) * num_units;
        EACH(row, SIDE) rows[row] = block + MIN(start + row, num_rows - 1) * num_units;
        for (int first = 0; first < num_tokens; first += SIDE)
            EACH(fewer, SIDE) if (MIN(num_tokens - first, SIDE) == SIDE - fewer) {
                floats square = multiply_square(SIDE - fewer, rows, inputs + first * num_units, num_units, ahead);
                EACH(token, SIDE) memcpy(products[first + token] + start, (float *)&square + token * SIDE, 4 * SIDE);
            }
    }
    for (int token = 0; token < num_tokens; token++)
        for (int64_t row = 0; row < num_rows; row += LANES) {
            floats sums = *(floats *)(products[token] + row);
            if (matrix->bias) sums += load_some(matrix->bias + first_row + row, num_rows - row);
            store_some(output + token * stride + first_row + row, sums, num_rows - row);
        }
}

/* Multiply inputs of [tokens, columns] by several matrices, and write their outputs side by side.
 * `columns` is even. `panels` has room for the inputs, with the tokens padded to a multiple of LANES. */
void multiply(const element *inputs, int64_t num_tokens, int64_t columns, const Matrix *matrices, int64_t num_matrices,
              element *output, int64_t stride, units *panels, int64_t threads) {
    const int64_t left_over = num_tokens % LANES <= MAX_LEFT_OVER ? num_tokens % LANES : 0;
    const int64_t num_packed = num_tokens - left_over;
    const int64_t num_units = columns / PER_UNIT, num_vectors = (num_packed + LANES - 1) / LANES;
#pragma omp parallel num_threads(threads) firstprivate(output)
    {
#pragma omp for
        for (int64_t v = 0; v < num_vectors; v++) {
            int64_t first = v - v % PANEL_VECTORS;
            pack(inputs + v * LANES * columns, num_tokens - v * LANES, num_units, panels + first * num_units + v - first,
                 MIN(num_vectors - first, PANEL_VECTORS));
        }
        for (const Matrix *matrix = matrices; matrix < matrices + num_matrices; output += matrix++->rows) {
#pragma omp for schedule(guided) nowait
            for (int64_t first_row = 0; first_row < matrix->rows; first_row += BLOCK_ROWS) {
                multiply_panels(matrix, first_row, panels, num_packed, num_units, output, stride);
                if (left_over)
                    multiply_left_over(matrix, first_row, (unit *)inputs + num_packed * num_units, left_over, num_units,
                                       output + num_packed * stride, stride);
            }
        }
    }
}
