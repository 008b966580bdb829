/* SIMD kernels, compiled once for each vector width and selected at run time.
 *
 * A frame is processed by the same instructions at every position in a batch, so the results are
 * bit-identical however the audio is split into chunks.
 */
#include <stdlib.h>
#include <string.h>
#ifdef __x86_64__
#include <immintrin.h>
#else
#include <arm_neon.h>
#endif

enum {
    PANEL_WIDTH = 32, /* A float matrix is stored in panels of this many columns. */
    MAX_LANES = 16,   /* floats in the widest vector */
    FFT_SIZE = 256,
    BIN_COUNT = FFT_SIZE / 2
};

typedef struct {
    int window_length, hop;
    float pre_emphasis;
    float window[FFT_SIZE], cosine[BIN_COUNT], sine[BIN_COUNT];
    int bit_reversed[BIN_COUNT];
} StftPlan;

/* 16-bit weights in panels of MAX_LANES columns. Each int holds one column's weights for a pair of inputs. */
typedef struct {
    const int *panels;
    const float *scales, *bias;
    int tap_count, pair_count, output_count;
} PackedInt16Matrix;

typedef struct {
    const char *name;
    void (*apply_affine)(const float *, long, long, int, const float *, const float *, int, float *);
    void (*compute_power_spectra)(const StftPlan *, const float *, long, float *);
    void (*apply_floored_log)(float *, long, float);
    void (*log_sum_exp)(const float *, int, int, float *);
    void (*apply_relu)(const float *, const float *, long, float *);
    float (*sum_squares)(const float *, long);
    void (*quantise_int16)(const float *, long, float, short *);
    void (*multiply_int16)(const PackedInt16Matrix *, const short *const *, const float *, long, long, float *);
} SimdKernels;

/* MADD_PAIRS(sums, a, b) adds to each lane of sums the dot product of that lane's int16 pairs in a and b. */

#define LANES 4 /* SSE2 or NEON */
#define NAME(name) name##_portable
#define TARGET
#ifdef __x86_64__
#define MADD_PAIRS(sums, a, b) (sums + (ints)_mm_madd_epi16((__m128i)(a), (__m128i)(b)))
#else
#define MADD_PAIRS(sums, a, b)                                                                      \
    (sums + (ints)vpaddq_s32(vmull_s16(vget_low_s16((int16x8_t)(a)), vget_low_s16((int16x8_t)(b))), \
                             vmull_high_s16((int16x8_t)(a), (int16x8_t)(b))))
#endif
#include "simd_impl.h"

#ifdef __x86_64__
#define LANES 8
#define NAME(name) name##_avx2
#define TARGET __attribute__((target("avx2,fma")))
#define MADD_PAIRS(sums, a, b) (sums + (ints)_mm256_madd_epi16((__m256i)(a), (__m256i)(b)))
#include "simd_impl.h"

#define LANES 16
#define NAME(name) name##_avx512
#define TARGET __attribute__((target("avx512f,avx512dq,avx512bw,avx512vnni,fma")))
#define MADD_PAIRS(sums, a, b) (ints)_mm512_dpwssd_epi32((__m512i)sums, (__m512i)(a), (__m512i)(b))
#include "simd_impl.h"
#endif

#define SIMD_KERNELS(isa)                                                                         \
    (SimdKernels){#isa, apply_affine_##isa, compute_power_spectra_##isa, apply_floored_log_##isa, \
                  log_sum_exp_##isa, apply_relu_##isa, sum_squares_##isa, quantise_int16_##isa,   \
                  multiply_int16_##isa}

/* Return the kernels for the widest vectors that the CPU supports. Tests limit the width with KERNEL_LANES. */
static SimdKernels select_simd_kernels(void) {
#ifdef __x86_64__
    const char *limit = getenv("KERNEL_LANES");
    int lanes = limit ? atoi(limit) : MAX_LANES;
    if (lanes >= 16 && __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512vnni"))
        return SIMD_KERNELS(avx512);
    if (lanes >= 8 && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
        return SIMD_KERNELS(avx2);
#endif
    return SIMD_KERNELS(portable);
}
