# cython: language_level=3, boundscheck=False, wraparound=False, initializedcheck=False, cdivision=True
"""In-band DTMF detection by a DFT at the four low and four high frequencies."""

from libc.string cimport memcpy, memset

import numpy as np

include "samples.pxi"

cpdef enum:
    BLOCK_SAMPLES = 104  # A tone of the minimum duration, 40 ms, always covers two whole blocks.
cdef enum:
    MIN_BLOCKS_BETWEEN_DIGITS = 3
    NO_PAIR = -1
cdef float MIN_BLOCK_ENERGY = BLOCK_SAMPLES * 10.0 ** (-42 / 10.0)  # -42 dBFS
# ITU-T Q.24 allows 8 dB. The limit is 12 dB because, in a short block, the stronger tone leaks into the weaker.
cdef float MAX_TWIST = 10.0 ** (12 / 10.0)
cdef float MIN_TONE_ENERGY_FRACTION = 0.6


cdef class DtmfFilterBank:
    """Reports `digits[pair]` when a tone pair lasts two blocks and `confirm_pair(samples, pair)` is true.

    `basis` has shape (BLOCK_SAMPLES, 16): the cosines of the eight tones, then their sines. The index of a
    pair is 4 * low tone + high tone.
    """

    cdef const float[:, ::1] basis
    cdef str digits
    cdef object confirm_pair
    cdef float audio[2 * BLOCK_SAMPLES]  # the last complete block, then the current block
    cdef int buffered_count, previous_pair, active_pair, blocks_since_active

    def __init__(self, basis, str digits not None, confirm_pair):
        if np.shape(basis) != (BLOCK_SAMPLES, 16) or len(digits) != 16:
            raise ValueError(
                f"expected a basis of shape ({BLOCK_SAMPLES}, 16) and 16 digits, "
                f"got {np.shape(basis)} and {len(digits)}"
            )
        self.basis = basis
        self.digits = digits
        self.confirm_pair = confirm_pair
        self.previous_pair = self.active_pair = NO_PAIR

    @property
    def active_digit(self):
        """The reported digit whose tone is present in the last complete block, or None."""
        return self.digits[self.active_pair] if self.active_pair != NO_PAIR and not self.blocks_since_active else None

    def feed(self, samples):
        """Return the digits that begin in `samples`."""
        cdef const float *data
        cdef long remaining = get_sample_buffer(samples, &data)
        cdef long count
        cdef str detected = ""
        while remaining:
            count = min(remaining, BLOCK_SAMPLES - self.buffered_count)
            memcpy(self.audio + BLOCK_SAMPLES + self.buffered_count, data, count * sizeof(float))
            data += count
            remaining -= count
            self.buffered_count = (self.buffered_count + count) % BLOCK_SAMPLES
            if not self.buffered_count:
                if self.detect_onset(self.find_strongest_pair(self.audio + BLOCK_SAMPLES)):
                    detected += self.digits[self.active_pair]
                memcpy(self.audio, self.audio + BLOCK_SAMPLES, BLOCK_SAMPLES * sizeof(float))
        return detected

    cdef bint detect_onset(self, int pair):
        """Update the debouncing state with one block's `pair`. Return whether a new digit begins."""
        cdef bint is_stable = pair != NO_PAIR and pair == self.previous_pair
        self.previous_pair = pair
        self.blocks_since_active = 0 if pair == self.active_pair else self.blocks_since_active + 1
        if self.blocks_since_active >= MIN_BLOCKS_BETWEEN_DIGITS:
            self.active_pair = NO_PAIR
        if not is_stable or pair == self.active_pair or not self.confirm_pair(np.array(self.audio, np.float32), pair):
            return False
        self.active_pair = pair
        self.blocks_since_active = 0
        return True

    cdef int find_strongest_pair(self, const float *block) noexcept:
        cdef float energy = compute_energy(block, BLOCK_SAMPLES)
        if energy <= MIN_BLOCK_ENERGY:
            return NO_PAIR
        cdef const float *basis = &self.basis[0, 0]
        cdef float sums[16]
        cdef float power[8]
        cdef int t, i, low = 0, high = 4
        memset(sums, 0, sizeof(sums))
        for t in range(BLOCK_SAMPLES):
            for i in range(16):
                sums[i] += block[t] * basis[16 * t + i]
        for i in range(8):
            power[i] = sums[i] * sums[i] + sums[8 + i] * sums[8 + i]
        for i in range(1, 4):
            low = i if power[i] > power[low] else low
            high = 4 + i if power[4 + i] > power[high] else high
        cdef bint is_twist_valid = power[low] < MAX_TWIST * power[high] and power[high] < MAX_TWIST * power[low]
        if is_twist_valid and power[low] + power[high] > MIN_TONE_ENERGY_FRACTION * energy:
            return 4 * low + high - 4
        return NO_PAIR
