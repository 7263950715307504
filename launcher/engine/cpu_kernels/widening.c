/* Widen a matrix of packed integers in one pass. packed/matrix.py has the layout. */

#include "vectors.h"

#define RUN_WORDS 16

typedef uint16_t words __attribute__((vector_size(2 * LANES), may_alias, aligned(2)));

/* `scales` and `zeros` are [rows, groups], and `zeros` may be NULL. No group ends within 16 columns but the last. */
void widen(const uint16_t *codes, const float *scales, const uint8_t *zeros, element *output, int64_t rows,
           int64_t columns, int64_t row_words, int64_t bits, int64_t group_size, int64_t threads) {
    const int64_t groups = (columns + group_size - 1) / group_size;
#pragma omp parallel for num_threads(threads)
    for (int64_t row = 0; row < rows; row++) {
        const uint16_t *run = codes + row * row_words;
        int shift = 0;
        for (int64_t group = 0; group < groups; group++) {
            const float scale = scales[row * groups + group];
            const int zero = zeros ? zeros[row * groups + group] : 1 << (bits - 1);
            for (int64_t first = group * group_size; first < MIN((group + 1) * group_size, columns); first += RUN_WORDS) {
                for (int word = 0; word < MIN(RUN_WORDS, columns - first); word += LANES) {
                    ints code = __builtin_convertvector(*(words *)(run + word), ints) >> shift & ((1 << bits) - 1);
                    floats weights = __builtin_convertvector(code - zero, floats) * scale;
                    store_some(output + row * columns + first + word, weights, columns - first - word);
                }
                shift = (shift + bits) % 16;
                if (shift == 0) run += RUN_WORDS;
            }
        }
    }
}
