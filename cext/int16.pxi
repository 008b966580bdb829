# Quantises network weights to 16 bits, which nearly doubles the speed with a relative error below 0.001.
#
# Each weight column is scaled to the L2 norm QUANTISED_NORM, and each input row to at most twice that. By
# the Cauchy-Schwarz inequality, their dot product then can't overflow 32 bits.

from libc.math cimport sqrtf

include "simd.pxi"

cdef float QUANTISED_NORM = 32000


cdef class Int16Matrix:
    """Computes x W + b for `weights` of shape (taps, inputs, outputs).

    The inputs are padded to an even count, and the outputs to a multiple of MAX_LANES.
    """

    cdef PackedInt16Matrix matrix
    cdef object arrays  # owns the memory that `matrix` points to
    cdef int output_count

    def __init__(self, weights, bias):
        tap_count, input_count, self.output_count = weights.shape
        check_weights(weights, bias, self.output_count)
        padding = -self.output_count % <object>MAX_LANES
        padded = np.pad(np.asarray(weights, np.float32), ((0, 0), (0, input_count % 2), (0, padding)))
        scales = np.sqrt(np.einsum("tio,tio->o", padded, padded)) / np.float32(QUANTISED_NORM) + np.float32(1e-30)
        pairs = np.rint(padded / scales).reshape(-1, 2, padded.shape[2] // MAX_LANES, MAX_LANES).transpose(2, 0, 3, 1)
        panels = allocate_aligned(pairs.size, np.int16)
        panels.reshape(pairs.shape)[:] = pairs
        self.arrays = panels.view(np.int32), scales, np.pad(np.asarray(bias, np.float32), (0, padding))
        cdef const int[::1] panel_view = self.arrays[0]
        cdef const float[::1] scale_view = self.arrays[1]
        cdef const float[::1] bias_view = self.arrays[2]
        self.matrix = PackedInt16Matrix(
            &panel_view[0], &scale_view[0], &bias_view[0], tap_count, padded.shape[1] // 2, padded.shape[2]
        )
