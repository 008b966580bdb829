# Packet loss concealment (PLC) by pitch repetition and comfort noise.
# Gaps are not zero-filled, because the acoustic model scores digital silence as less like background noise
# than any word.

cdef enum:  # in samples
    MIN_PITCH_PERIOD = RATE // 200
    MAX_PITCH_PERIOD = RATE // 66
    CORRELATION_LENGTH = 80
    MAX_INTERPOLATED_GAP = RATE * 60 // 1000
    HISTORY_LENGTH = MAX_PITCH_PERIOD + CORRELATION_LENGTH
cdef double MAX_NOISE_POWER = 1e-5  # -50 dBFS
cdef double MAX_NOISE_POWER_GROWTH = 1.02  # per decoded batch
# As in G.711 Appendix I, the gain is 1 for 10 ms and falls to 0 at 60 ms.
cdef object FADE_OUT = np.minimum(1, np.linspace(1.2, 0, RATE * 60 // 1000)).astype(np.float32)
cdef object WHITE_NOISE = np.random.default_rng(0).standard_normal(RATE, np.float32)


cdef class PacketLossConcealer:
    """Repeats the last pitch period, fading into noise at the level of the background noise."""

    cdef object history
    cdef double noise_power  # 0 while it is unknown
    cdef long synthesized_count

    def __init__(self):
        self.history = np.zeros(HISTORY_LENGTH, np.float32)

    cdef update_history(self, samples):
        """Record received samples, and estimate the noise power by minimum tracking."""
        cdef const float *data
        cdef long count = get_sample_buffer(samples, &data)
        cdef double max_power = MAX_NOISE_POWER_GROWTH * self.noise_power if self.noise_power else MAX_NOISE_POWER
        self.history = samples if count >= HISTORY_LENGTH else np.append(self.history[-HISTORY_LENGTH:], samples)
        self.synthesized_count = 0
        self.noise_power = min(compute_energy(data, count) / count, max_power, MAX_NOISE_POWER)

    cdef set_noise_level(self, int dbov):
        self.noise_power = min(10.0 ** (-dbov / 10.0), MAX_NOISE_POWER)

    cdef synthesize(self, long count):
        """Return the next `count` samples of the extrapolation of the received audio."""
        indices = np.arange(self.synthesized_count, self.synthesized_count + count)
        self.synthesized_count += count
        samples = WHITE_NOISE.take(indices % len(WHITE_NOISE)) * np.float32(self.noise_power**0.5)
        fade_indices = indices[indices < len(FADE_OUT)]
        if len(fade_indices):
            period = find_last_pitch_period(self.history, CORRELATION_LENGTH)
            samples[: len(fade_indices)] += period.take(fade_indices, mode="wrap") * FADE_OUT[fade_indices]
        return np.clip(samples, -1, 1, out=samples)

    cdef interpolate_gap(self, long count, next_samples):
        """Return `count` samples that cross-fade the pitch periods before and after a short gap."""
        indices = np.arange(count)
        weights = ((indices + 0.5) / count).astype(np.float32)
        forward = find_last_pitch_period(self.history, CORRELATION_LENGTH).take(indices, mode="wrap")
        reversed_period = find_last_pitch_period(next_samples[::-1], len(next_samples) - MAX_PITCH_PERIOD)
        backward = reversed_period.take(indices, mode="wrap")[::-1]
        return (1 - weights) * forward + weights * backward


cdef find_last_pitch_period(audio, long correlation_length):
    """Return the last pitch period of `audio`, estimated by normalised cross-correlation."""
    correlation_length = min(correlation_length, CORRELATION_LENGTH)
    search_region = audio[-MAX_PITCH_PERIOD - correlation_length : -MIN_PITCH_PERIOD]
    correlation = np.correlate(search_region, audio[-correlation_length:])
    energy = np.correlate(search_region * search_region, np.ones(correlation_length, np.float32))
    return audio[int(np.argmax(correlation / np.sqrt(energy + 1e-9))) - MAX_PITCH_PERIOD :]
