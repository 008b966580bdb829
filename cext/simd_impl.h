/* The kernels of simd.h for one vector width. The including file defines LANES, NAME and TARGET. */

#define floats NAME(floats)
#define ints NAME(ints)
typedef float floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int ints __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
#define VECTOR_AT(pointer) (*(floats *)(pointer))
#define BROADCAST(value) ((floats){0} + (value))

TARGET static inline floats NAME(max)(floats a, floats b) {
    ints mask = a > b;
    return (floats)((mask & (ints)a) | (~mask & (ints)b));
}

/* For positive normal x = 2^e m, with m near 1: log x = e log 2 + 2 atanh((m - 1) / (m + 1)). */
TARGET static inline floats NAME(log)(floats x) {
    ints e = ((ints)x - 0x3f3504f3) >> 23;
    floats m = (floats)((ints)x - e * (1 << 23));
    floats z = (m - 1.0f) / (m + 1.0f), zz = z * z;
    floats series = 2.0f + zz * (2.0f / 3 + zz * (2.0f / 5 + zz * (2.0f / 7)));
    return __builtin_convertvector(e, floats) * 0.69314718f + z * series;
}

/* For x <= 0, with x = n log 2 + r: exp x = 2^n exp r, by a Taylor series. */
TARGET static inline floats NAME(exp)(floats x) {
    x = NAME(max)(x, BROADCAST(-80.0f));
    ints n = __builtin_convertvector(x * 1.44269504f - 0.5f, ints);
    floats r = x - __builtin_convertvector(n, floats) * 0.69314718f;
    floats series = 1.0f / 6 + r * (1.0f / 24 + r * (1.0f / 120 + r * (1.0f / 720)));
    return (1.0f + r * (1.0f + r * (0.5f + r * series))) * (floats)((n + 127) << 23);
}

/* out = x W + bias, four rows at a time. Rows of x are `stride` apart and may overlap. */
TARGET static void NAME(apply_affine)(const float *x, long row_count, long stride, int input_count,
                                      const float *panels, const float *bias, int output_count, float *out) {
    for (int column = 0; column < output_count; column += 2 * LANES) {
        const float *panel = panels + (long)(column / PANEL_WIDTH) * input_count * PANEL_WIDTH + column % PANEL_WIDTH;
        for (long first = 0; first < row_count; first += 4) {
            const float *row[4];
            floats left[4], right[4];
            for (int r = 0; r < 4; r++) {
                row[r] = x + (first + r < row_count ? first + r : first) * stride;
                left[r] = VECTOR_AT(bias + column);
                right[r] = VECTOR_AT(bias + column + LANES);
            }
            for (int k = 0; k < input_count; k++) {
                floats a = VECTOR_AT(panel + k * PANEL_WIDTH), b = VECTOR_AT(panel + k * PANEL_WIDTH + LANES);
                for (int r = 0; r < 4; r++) {
                    left[r] += a * row[r][k];
                    right[r] += b * row[r][k];
                }
            }
            for (int r = 0; r < 4; r++)
                if (first + r < row_count) {
                    VECTOR_AT(out + (first + r) * output_count + column) = left[r];
                    VECTOR_AT(out + (first + r) * output_count + column + LANES) = right[r];
                }
        }
    }
}

/* Remove one frame's DC offset, then apply pre-emphasis and the window. */
TARGET static inline void NAME(window_frame)(const StftPlan *plan, const float *x, float *out) {
    float sums[4] = {0}, emphasis = plan->pre_emphasis;
    for (int i = 0; i < plan->window_length; i += 4)
        for (int j = 0; j < 4; j++) sums[j] += x[i + j];
    float offset = (sums[0] + sums[1] + sums[2] + sums[3]) / plan->window_length * (1 - emphasis);
    out[0] = (x[0] - emphasis * x[0] - offset) * plan->window[0];
    for (int i = 1; i < plan->window_length; i++)
        out[i] = (x[i] - emphasis * x[i - 1] - offset) * plan->window[i];
}

/* An in-place radix-2 FFT of BIN_COUNT complex points that are in bit-reversed order. */
TARGET static inline void NAME(apply_butterflies)(const StftPlan *plan, floats *re, floats *im) {
    for (int half = 1; half < BIN_COUNT; half *= 2)
        for (int k = 0; k < half; k++) {
            float c = plan->cosine[k * (BIN_COUNT / half)], s = plan->sine[k * (BIN_COUNT / half)];
            for (int a = k, b = k + half; a < BIN_COUNT; a += 2 * half, b += 2 * half) {
                floats x = c * re[b] + s * im[b], y = c * im[b] - s * re[b];
                re[b] = re[a] - x, im[b] = im[a] - y;
                re[a] += x, im[a] += y;
            }
        }
}

/* |DFT|^2 below the Nyquist bin, with one frame in each lane. The even and odd samples are the real
 * and imaginary parts of a complex FFT of half the size. */
TARGET static void NAME(compute_power_spectra)(const StftPlan *plan, const float *samples, long frame_count,
                                               float *out) {
    floats re[BIN_COUNT], im[BIN_COUNT];
    float windowed[FFT_SIZE] = {0};
    for (long first = 0; first < frame_count; first += LANES) {
        int active_lanes = frame_count - first < LANES ? frame_count - first : LANES;
        memset(re, 0, sizeof re), memset(im, 0, sizeof im);
        for (int lane = 0; lane < active_lanes; lane++) {
            NAME(window_frame)(plan, samples + (first + lane) * plan->hop, windowed);
            for (int i = 0; i < plan->window_length / 2; i++) {
                ((float *)&re[plan->bit_reversed[i]])[lane] = windowed[2 * i];
                ((float *)&im[plan->bit_reversed[i]])[lane] = windowed[2 * i + 1];
            }
        }
        NAME(apply_butterflies)(plan, re, im);
        for (int k = 0; k < BIN_COUNT; k++) {
            int mirror = (BIN_COUNT - k) % BIN_COUNT;
            float c = plan->cosine[k], s = plan->sine[k], power[LANES];
            floats odd_re = im[k] + im[mirror], odd_im = re[mirror] - re[k];
            floats x = re[k] + re[mirror] + c * odd_re + s * odd_im;
            floats y = im[k] - im[mirror] + c * odd_im - s * odd_re;
            VECTOR_AT(power) = 0.25f * (x * x + y * y);
            for (int lane = 0; lane < active_lanes; lane++) out[(first + lane) * BIN_COUNT + k] = power[lane];
        }
    }
}

/* x = log max(x, floor), where `count` is a multiple of MAX_LANES. */
TARGET static void NAME(apply_floored_log)(float *x, long count, float floor) {
    for (long i = 0; i < count; i += LANES)
        VECTOR_AT(x + i) = NAME(log)(NAME(max)(VECTOR_AT(x + i), BROADCAST(floor)));
}

/* out[s] = log sum_m exp terms[m][s], where `width` is a multiple of MAX_LANES. */
TARGET static void NAME(log_sum_exp)(const float *terms, int count, int width, float *out) {
    for (int s = 0; s < width; s += LANES) {
        floats maximum = VECTOR_AT(terms + s), sum = {0};
        for (int m = 1; m < count; m++)
            maximum = NAME(max)(maximum, VECTOR_AT(terms + m * width + s));
        for (int m = 0; m < count; m++) sum += NAME(exp)(VECTOR_AT(terms + m * width + s) - maximum);
        VECTOR_AT(out + s) = maximum + NAME(log)(sum);
    }
}

/* out = max(0, x + residual). `residual` may be NULL. */
TARGET static void NAME(apply_relu)(const float *restrict x, const float *restrict residual, long count,
                                    float *restrict out) {
    for (long i = 0; i < count; i++) {
        float sum = residual ? x[i] + residual[i] : x[i];
        out[i] = sum < 0 ? 0 : sum;
    }
}

#include "int16_gemm.h"

#undef floats
#undef ints
#undef VECTOR_AT
#undef BROADCAST
#undef LANES
#undef NAME
#undef TARGET
