# cython: language_level=3, boundscheck=False, wraparound=False, initializedcheck=False, cdivision=True
"""A two-dimensional convolution over time and frequency, in channels-last layout."""

include "int16.pxi"

cdef enum:
    BATCH_ROWS = 48
    MIN_SIMD_CHANNELS = 8  # For fewer channels, the call of a SIMD function costs more than it saves.


cdef class Convolution(Int16Matrix):
    """Computes max(0, inputs * W + b + shortcut), with zero padding.

    `weights` has shape (time, frequency, input channels, output channels). `strides` is (time, frequency),
    and `dilation` applies to time.
    """

    cdef long height, width, channel_count, time_stride, band_stride, dilation

    def __init__(self, weights, bias, strides=(1, 1), long dilation=1):
        self.height, self.width, self.channel_count, output_count = weights.shape
        super().__init__(weights.reshape(self.height, -1, output_count), bias)
        if not self.height * self.width % 2:
            raise ValueError(f"the kernel's height and width must be odd, got {self.height} and {self.width}")
        if min(*strides, dilation) < 1:
            raise ValueError(f"strides and dilation must be positive, got {strides} and {dilation}")
        self.time_stride, self.band_stride = strides
        self.dilation = dilation

    def __call__(self, const float[:, :, ::1] inputs, const float[:, :, ::1] shortcut=None):
        """`inputs` has shape (frames, bands, channels). `shortcut` has the shape of the result."""
        cdef long frame_count = (inputs.shape[0] + self.time_stride - 1) // self.time_stride
        cdef long band_count = (inputs.shape[1] + self.band_stride - 1) // self.band_stride
        result = np.empty((frame_count, band_count, self.output_count), np.float32)
        if inputs.shape[2] != self.channel_count:
            raise ValueError(f"inputs must have {self.channel_count} channels, got {inputs.shape[2]}")
        if shortcut is not None and np.shape(shortcut) != result.shape:
            raise ValueError(f"shortcut must have shape {result.shape}, got {np.shape(shortcut)}")
        # Inputs are read in pairs, so a window of odd size reads one element past the end of a frame.
        cdef long frame_size = (inputs.shape[1] + self.width - 1) * self.channel_count + 1
        cdef long padded_frame_count = inputs.shape[0] + (self.height - 1) * self.dilation
        cdef short[:, ::1] padded = np.zeros((padded_frame_count, frame_size), np.int16)
        cdef float[:, :, ::1] out = result
        storage = allocate_aligned(BATCH_ROWS * self.matrix.output_count, np.float32)
        cdef float[:, ::1] sums = storage.reshape(BATCH_ROWS, -1)
        cdef const float *residual = NULL
        if shortcut is not None:
            residual = &shortcut[0, 0, 0]
        cdef const short *windows[BATCH_ROWS]
        cdef float scales[BATCH_ROWS]
        cdef long first = 0, batch_size, row, frame = 0, band = 0, offset
        with nogil:
            scales[0] = self.quantise_inputs(inputs, padded)
            while first < frame_count * band_count:
                batch_size = min(<long>BATCH_ROWS, frame_count * band_count - first)
                for row in range(batch_size):
                    windows[row] = &padded[frame * self.time_stride, band * self.band_stride * self.channel_count]
                    scales[row] = scales[0]
                    band += 1
                    if band == band_count:
                        frame += 1
                        band = 0
                simd.multiply_int16(&self.matrix, windows, scales, batch_size, self.dilation * frame_size, &sums[0, 0])
                for row in range(batch_size):
                    offset = (first + row) * self.output_count
                    simd.apply_relu(
                        &sums[row, 0], residual + offset if residual else NULL, self.output_count,
                        &out[0, 0, 0] + offset,
                    )
                first += batch_size
        return result

    cdef float quantise_inputs(self, const float[:, :, ::1] inputs, short[:, ::1] padded) noexcept nogil:
        """Write the quantised `inputs` inside the zero border of `padded`. Return the quantisation scale."""
        cdef long t, band, channel
        cdef long top = self.height // 2 * self.dilation
        cdef long left = self.width // 2 * self.channel_count
        cdef float max_energy = 1e-30
        cdef float energy
        for t in range(inputs.shape[0]):
            for band in range(inputs.shape[1]):
                if self.channel_count < MIN_SIMD_CHANNELS:
                    energy = 0
                    for channel in range(self.channel_count):
                        energy += inputs[t, band, channel] * inputs[t, band, channel]
                else:
                    energy = simd.sum_squares(&inputs[t, band, 0], self.channel_count)
                max_energy = max(max_energy, energy)
        cdef float scale = sqrtf(max_energy * max(self.height * self.width / 4.0, 1.0)) / QUANTISED_NORM
        cdef long frame_size = inputs.shape[1] * self.channel_count
        for t in range(inputs.shape[0]):
            simd.quantise_int16(&inputs[t, 0, 0], frame_size, 1 / scale, &padded[top + t, left])
        return scale
