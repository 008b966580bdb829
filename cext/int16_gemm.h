/* 16-bit matrix multiplication for one vector width. simd_impl.h includes it, with MADD_PAIRS defined. */

#define TILE_ROWS (LANES == 16 ? 8 : 4) /* With two accumulators per row, a tile fits in the registers. */

TARGET static float NAME(sum_squares)(const float *x, long count) {
    floats sums = {0};
    float total = 0;
    long i = 0;
    for (; i + LANES <= count; i += LANES) sums += VECTOR_AT(x + i) * VECTOR_AT(x + i);
    for (; i < count; i++) total += x[i] * x[i];
    if (count >= LANES)
        for (int lane = 0; lane < LANES; lane++) total += sums[lane];
    return total;
}

/* Round x * gain to the nearest integer. The result must fit in 16 bits. */
TARGET static void NAME(quantise_int16)(const float *x, long count, float gain, short *out) {
    for (long i = 0; i < count; i++) out[i] = (int)(x[i] * gain + 32768.5f) - 32768;
}

TARGET static inline __attribute__((always_inline)) void NAME(multiply_tile)(
    const PackedInt16Matrix *matrix, const short *const *x, const float *scales, long valid_rows,
    long tap_stride, int column, float *out, const int row_count, const int vector_count) {
    long depth = (long)matrix->tap_count * matrix->pair_count;
    const short *row[TILE_ROWS];
    const int *panel[2];
    ints sums[TILE_ROWS][2];
    for (int v = 0; v < vector_count; v++) {
        int first = column + v * LANES;
        panel[v] = matrix->panels + first / MAX_LANES * depth * MAX_LANES + first % MAX_LANES;
    }
    for (int r = 0; r < row_count; r++) {
        row[r] = x[r < valid_rows ? r : 0];
        sums[r][0] = sums[r][1] = (ints){0};
    }
    for (long tap = 0, offset = 0; tap < matrix->tap_count; tap++)
        for (long k = tap * tap_stride, end = k + 2 * matrix->pair_count; k < end; k += 2, offset += MAX_LANES)
            _Pragma("GCC unroll 8") for (int r = 0; r < row_count; r++) {
                int pair;
                memcpy(&pair, row[r] + k, sizeof pair);
                for (int v = 0; v < vector_count; v++)
                    sums[r][v] = MADD_PAIRS(sums[r][v], (ints){0} + pair, *(const ints *)(panel[v] + offset));
            }
    _Pragma("GCC unroll 8") for (int r = 0; r < row_count; r++)
        for (int v = 0, offset = column; v < vector_count && r < valid_rows; v++, offset += LANES)
            VECTOR_AT(out + r * matrix->output_count + offset) =
                __builtin_convertvector(sums[r][v], floats) * (VECTOR_AT(matrix->scales + offset) * scales[r]) +
                VECTOR_AT(matrix->bias + offset);
}

/* out[r] = scales[r] x[r] W + bias, where x[r] points to a row's first tap. Taps are `tap_stride` apart. */
TARGET static void NAME(multiply_int16)(const PackedInt16Matrix *matrix, const short *const *x,
                                        const float *scales, long row_count, long tap_stride, float *out) {
    for (int column = 0; column < matrix->output_count; column += 2 * LANES)
        for (long r = 0; r < row_count; r += TILE_ROWS) {
            float *tile = out + r * matrix->output_count;
            if (column + LANES == matrix->output_count)
                NAME(multiply_tile)(matrix, x + r, scales + r, row_count - r, tap_stride, column, tile, TILE_ROWS, 1);
            else if (row_count - r > 4)
                NAME(multiply_tile)(matrix, x + r, scales + r, row_count - r, tap_stride, column, tile, TILE_ROWS, 2);
            else
                NAME(multiply_tile)(matrix, x + r, scales + r, row_count - r, tap_stride, column, tile, 4, 2);
        }
}

#undef TILE_ROWS
#undef MADD_PAIRS
