# Declares simd.h, and the matrix layout that `apply_affine` reads.

import numpy as np

cdef extern from "simd.h" nogil:
    enum:
        PANEL_WIDTH, MAX_LANES, FFT_SIZE, BIN_COUNT

    ctypedef struct StftPlan:
        int window_length, hop
        float pre_emphasis
        float window[FFT_SIZE]
        float cosine[BIN_COUNT]
        float sine[BIN_COUNT]
        int bit_reversed[BIN_COUNT]

    ctypedef struct PackedInt16Matrix:
        const int *panels
        const float *scales
        const float *bias
        int tap_count, pair_count, output_count

    ctypedef struct SimdKernels:
        const char *name
        void apply_affine(const float *, long, long, int, const float *, const float *, int, float *) noexcept nogil
        void compute_power_spectra(const StftPlan *, const float *, long, float *) noexcept nogil
        void apply_floored_log(float *, long, float) noexcept nogil
        void log_sum_exp(const float *, int, int, float *) noexcept nogil
        void apply_relu(const float *, const float *, long, float *) noexcept nogil
        float sum_squares(const float *, long) noexcept nogil
        void quantise_int16(const float *, long, float, short *) noexcept nogil
        void multiply_int16(
            const PackedInt16Matrix *, const short *const *, const float *, long, long, float *
        ) noexcept nogil

    SimdKernels select_simd_kernels()

cdef SimdKernels simd = select_simd_kernels()
INSTRUCTION_SET = simd.name.decode()

cdef enum:
    CACHE_LINE_BYTES = 64


cdef object allocate_aligned(long count, dtype):
    """Return an uninitialised array that starts on a cache line. A load that spans two lines costs double."""
    storage = np.empty(count + CACHE_LINE_BYTES, dtype)
    cdef const unsigned char[::1] raw = storage.view(np.uint8)
    cdef size_t offset_bytes = -<size_t>&raw[0] % CACHE_LINE_BYTES
    return storage[offset_bytes // storage.itemsize :][:count]


cdef check_weights(weights, bias, int output_count):
    if not weights.size or np.shape(bias) != (output_count,):
        raise ValueError(
            f"expected non-empty weights and one bias per output, got shapes {weights.shape} and {np.shape(bias)}"
        )


cdef inline check_column_count(str name, long column_count, long expected_count):
    if column_count != expected_count:
        raise ValueError(f"{name} must have {expected_count} columns, got {column_count}")


cdef class FloatMatrix:
    """Computes x W + b for `weights` of shape (inputs, outputs). The outputs are padded to whole panels."""

    cdef const float[::1] panels, bias
    cdef int input_count, output_count, padded_count

    def __init__(self, weights, bias):
        self.input_count, self.output_count = weights.shape
        check_weights(weights, bias, self.output_count)
        self.padded_count = (self.output_count + PANEL_WIDTH - 1) // PANEL_WIDTH * PANEL_WIDTH
        padded_weights = np.zeros((self.input_count, self.padded_count), np.float32)
        padded_weights[:, : self.output_count] = weights
        padded_bias = np.zeros(self.padded_count, np.float32)
        padded_bias[: self.output_count] = bias
        panels = allocate_aligned(padded_weights.size, np.float32)
        panels.reshape(-1, self.input_count, PANEL_WIDTH)[:] = (
            padded_weights.reshape(self.input_count, -1, PANEL_WIDTH).swapaxes(0, 1)
        )
        self.panels = panels
        self.bias = padded_bias

    cdef void apply(self, const float *x, long row_count, long stride, float *out) noexcept nogil:
        simd.apply_affine(
            x, row_count, stride, self.input_count, &self.panels[0], &self.bias[0], self.padded_count, out
        )
