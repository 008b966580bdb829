# cython: language_level=3, boundscheck=False, wraparound=False, initializedcheck=False, cdivision=True
"""The streaming front end: log filter-bank energies, linear projections, mean normalisation and deltas."""

from libc.math cimport M_PI, cos, exp, sin
from libc.string cimport memcpy

include "simd.pxi"

cdef enum:
    BATCH_FRAMES = 16  # The spectra of one batch fit in the L1 cache.


cdef class FilterBank:
    """Computes log max(1, |DFT(window * pre-emphasised frame)|^2 filters). It is stateless.

    `filters` has shape (BIN_COUNT, bands).
    """

    cdef StftPlan plan
    cdef FloatMatrix filters

    def __init__(self, const float[::1] window, int hop, float pre_emphasis, filters):
        cdef int i
        if not 0 < hop <= window.shape[0] <= FFT_SIZE or window.shape[0] % 4:
            raise ValueError(
                f"the window length must be a multiple of 4 from hop ({hop}) to {FFT_SIZE}, got {window.shape[0]}"
            )
        if len(filters) != BIN_COUNT:
            raise ValueError(f"filters must have {BIN_COUNT} rows, got {len(filters)}")
        self.filters = FloatMatrix(filters, np.zeros(filters.shape[1]))
        self.plan.window_length = window.shape[0]
        self.plan.hop = hop
        self.plan.pre_emphasis = pre_emphasis
        memcpy(self.plan.window, &window[0], window.shape[0] * sizeof(float))
        for i in range(BIN_COUNT):
            self.plan.cosine[i] = cos(M_PI * i / BIN_COUNT)
            self.plan.sine[i] = sin(M_PI * i / BIN_COUNT)
            self.plan.bit_reversed[i] = int(f"{i:07b}"[::-1], 2)

    def __call__(self, const float[::1] samples):
        """Return the log energies of the complete frames, with shape (frames, bands)."""
        cdef long last_start = samples.shape[0] - self.plan.window_length
        cdef long frame_count = last_start // self.plan.hop + 1 if last_start >= 0 else 0
        cdef long first = 0, batch_size
        cdef float spectra[BATCH_FRAMES * BIN_COUNT]
        energies = np.empty((frame_count, self.filters.padded_count), np.float32)
        cdef float[:, ::1] out = energies
        with nogil:
            while first < frame_count:
                batch_size = min(<long>BATCH_FRAMES, frame_count - first)
                simd.compute_power_spectra(&self.plan, &samples[first * self.plan.hop], batch_size, spectra)
                self.filters.apply(spectra, batch_size, BIN_COUNT, &out[first, 0])
                simd.apply_floored_log(&out[first, 0], batch_size * self.filters.padded_count, 1)
                first += batch_size
        return np.ascontiguousarray(energies[:, : self.filters.output_count])


cdef class FilterStream:
    """Applies a filter bank to chunks of audio, buffering the samples of the incomplete frame."""

    cdef FilterBank bank
    cdef object pending

    def __init__(self, FilterBank bank not None):
        self.bank = bank
        self.pending = np.empty(0, np.float32)

    def feed(self, samples):
        samples = np.concatenate((self.pending, samples), dtype=np.float32)
        energies = self.bank(samples)
        self.pending = samples[len(energies) * self.bank.plan.hop :].copy()
        return energies


cdef class Projection(FloatMatrix):
    """Computes x W + b for each row. Unlike with BLAS, the result is bit-identical for every batch size."""

    def __call__(self, const float[:, ::1] rows):
        return np.ascontiguousarray(self.project_padded(rows)[:, : self.output_count])

    cdef project_padded(self, const float[:, ::1] rows):
        check_column_count("rows", rows.shape[1], self.input_count)
        result = np.empty((rows.shape[0], self.padded_count), np.float32)
        cdef float[:, ::1] out = result
        with nogil:
            self.apply(&rows[0, 0], rows.shape[0], self.input_count, &out[0, 0])
        return result


cdef class MaxNormalisedProjection(Projection):
    """Computes x W + b for each row, subtracts the row's maximum, and clips each column at its floor."""

    cdef const float[::1] floors

    def __init__(self, weights, bias, floors):
        super().__init__(weights, bias)
        self.floors = np.broadcast_to(floors, self.output_count).astype(np.float32)

    def __call__(self, const float[:, ::1] rows):
        cdef float[:, ::1] logits = self.project_padded(rows)
        result = np.empty((rows.shape[0], self.output_count), np.float32)
        cdef float[:, ::1] out = result
        cdef float maximum
        cdef long t, i
        for t in range(rows.shape[0]):
            maximum = logits[t, 0]
            for i in range(1, self.output_count):
                maximum = max(maximum, logits[t, i])
            for i in range(self.output_count):
                out[t, i] = max(logits[t, i] - maximum, self.floors[i])
        return result


cdef class OnlineMeanNormaliser:
    """Removes the channel's gain and frequency response from log energies: a causal form of CMN.

    `level` tracks the peak of the frames' mean log energy, and falls by `level_decay` per frame. The
    frequency response is the amplitude-weighted mean difference between a frame's spectral shape and
    `mean_spectrum`. It is shrunk towards zero by a prior of `prior_weight` frames at the peak level.
    """

    cdef const float[::1] mean_spectrum
    cdef double[::1] response_sums
    cdef double total_weight, prior_weight, level_decay
    cdef public double level

    def __init__(self, const float[::1] mean_spectrum, double level, double level_decay, double prior_weight):
        self.mean_spectrum = mean_spectrum
        self.level = level
        self.level_decay = level_decay
        self.prior_weight = prior_weight
        self.response_sums = np.zeros(mean_spectrum.shape[0])

    def feed(self, const float[:, ::1] energies):
        """Return the normalised `energies`, with shape (frames, bands)."""
        cdef long band_count = self.mean_spectrum.shape[0], t, i
        check_column_count("energies", energies.shape[1], band_count)
        result = np.empty((energies.shape[0], band_count), np.float32)
        cdef float[:, ::1] out = result
        cdef double frame_level, amplitude, scale
        with nogil:
            for t in range(energies.shape[0]):
                frame_level = 0
                for i in range(band_count):
                    frame_level += energies[t, i]
                frame_level /= band_count
                self.level = max(frame_level, self.level - self.level_decay)
                amplitude = exp(frame_level / 2)
                self.total_weight += amplitude
                scale = 1 / (self.total_weight + self.prior_weight * exp(self.level / 2))
                for i in range(band_count):
                    self.response_sums[i] += amplitude * (energies[t, i] - frame_level - self.mean_spectrum[i])
                    out[t, i] = energies[t, i] - self.level - self.mean_spectrum[i] - scale * self.response_sums[i]
        return result


def append_deltas(const float[:, ::1] static):
    """Return the static features, their deltas and their delta-deltas, with shape (frames, 3 * dimensions).

    d[t] = (c[t + 1] - c[t - 1] + 2 (c[t + 2] - c[t - 2])) / 10, with the first and last frames repeated.
    """
    cdef long frame_count = static.shape[0], size = static.shape[1], last = frame_count - 1, t, i
    features = np.empty((frame_count, 3 * size), np.float32)
    features[:, :size] = static
    cdef float[:, ::1] out = features
    cdef long order, previous1, previous2, next1, next2
    with nogil:
        for order in range(2):
            for t in range(frame_count):
                previous1, previous2 = max(t - 1, 0), max(t - 2, 0)
                next1, next2 = min(t + 1, last), min(t + 2, last)
                for i in range(order * size, (order + 1) * size):
                    out[t, i + size] = (
                        out[next1, i] - out[previous1, i] + 2 * (out[next2, i] - out[previous2, i])
                    ) / 10
    return features
