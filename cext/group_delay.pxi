# Finds the references that a token may be a replay of, and estimates the playback speed and the delay.
#
# The feature is the group delay: the phase difference between two bins that are a fixed spacing apart. It
# gives the time at which that frequency occurred, and a delay adds the same phase to all differences of one
# spacing. On a logarithmic frequency axis a change of speed is a shift, and a reference's phase difference
# is a multiple of 90 degrees. One difference's correlation at every speed is therefore one row of a table.

cdef enum:
    SPACING_COUNT = 4
    FIRST_DELAY_BIN = 30  # relative to FIRST_BIN
    DELAY_COUNT = 285  # per spacing, at every second bin
    LOG_GRID_SIZE = 640  # speed steps on the logarithmic axis
    PLANE_SIZE = 2 * LOG_GRID_SIZE  # the grid points, followed by the midpoints between them
    PHASE_COUNT = 1700  # the oversampled bins that the grid covers
    MAX_SHIFT = 160  # in baseband samples: a token may begin 80 ms before or after a reference

# The speeds span 13% in each direction. Beyond that, a recording is rarely accepted as its speaker.
cdef double LOG_SPEED_STEP = 0.004

cdef int[SPACING_COUNT] spacings = [3, 6, 10, 16]  # in bins
cdef float cosines[BASEBAND_SIZE]
cdef int table_bins[SPACING_COUNT][PLANE_SIZE]
cdef int row_offsets[SPACING_COUNT][DELAY_COUNT]
cdef unsigned char unpacked_quadrants[256][4]


cdef void fill_lookup_tables():
    cdef double lowest_bin = (FIRST_BIN + FIRST_DELAY_BIN) * exp(-LOG_SPEED_STEP * (SPEED_COUNT // 2))
    cdef double centre_bin
    cdef int s, i, half_steps
    for s in range(SPACING_COUNT):
        for i in range(PLANE_SIZE):
            centre_bin = lowest_bin * exp(LOG_SPEED_STEP * (i % LOG_GRID_SIZE + i // LOG_GRID_SIZE / 2.0))
            table_bins[s][i] = min(
                round(OVERSAMPLING * (centre_bin - spacings[s] / 2.0)), PHASE_COUNT - 1 - OVERSAMPLING * spacings[s]
            )
        for i in range(DELAY_COUNT):
            centre_bin = FIRST_BIN + FIRST_DELAY_BIN + 2 * i + s % 2 + spacings[s] / 2.0
            half_steps = round(2 * log(centre_bin / (FIRST_BIN + FIRST_DELAY_BIN)) / LOG_SPEED_STEP)
            row_offsets[s][i] = half_steps % 2 * LOG_GRID_SIZE + half_steps // 2
    for i in range(BASEBAND_SIZE):
        cosines[i] = cosf(2 * M_PI * i / BASEBAND_SIZE)
    for i in range(256):
        for s in range(4):
            # A bin's two bits are set if its real part and its imaginary part are positive.
            unpacked_quadrants[i][s] = (2, 1, 3, 0)[(i >> (6 - 2 * s)) & 3]


fill_lookup_tables()


cdef class GroupDelayMatcher:
    """Matches a token's oversampled spectrum against references at every speed.

    `quadrants` has shape (references, BIN_COUNT / 4), with four bins per byte. `match_scores` has shape
    (references, speeds).
    """

    cdef readonly object match_scores
    # Shape (references, spacings, real or imaginary, speeds). The phase of a sum is proportional to the
    # spacing and to the position of the token's centre in the reference.
    cdef float[:, :, :, ::1] sums

    def __init__(self, const float complex[::1] spectrum not None, const unsigned char[:, ::1] quadrants not None):
        check_length("spectrum", spectrum.shape[0], OVERSAMPLED_BIN_COUNT)
        check_length("each row of quadrants", quadrants.shape[1], BIN_COUNT // 4)
        self.match_scores = np.empty((quadrants.shape[0], SPEED_COUNT), np.float32)
        self.sums = np.empty((quadrants.shape[0], SPACING_COUNT, 2, SPEED_COUNT), np.float32)
        cdef float[:, ::1] match_scores = self.match_scores
        cdef signed char tables[SPACING_COUNT][5 * PLANE_SIZE]
        cdef long index
        with nogil:
            fill_delay_tables(&spectrum[0], tables)
            for index in range(quadrants.shape[0]):
                correlate_delays(tables, &quadrants[index, 0], &self.sums[index, 0, 0, 0])
                compute_match_scores(&self.sums[index, 0, 0, 0], &match_scores[index, 0])

    def estimate_alignment(self, long reference_index, const float[::1] speed_scores not None, long sample_count):
        """Return the best speed, and the baseband index in the reference of the token's centre.

        `speed_scores` has shape (speeds,), and `sample_count` is the token's length.
        """
        if not 0 <= reference_index < self.sums.shape[0]:
            raise ValueError(f"reference_index must be from 0 to {self.sums.shape[0] - 1}, got {reference_index}")
        check_length("speed_scores", speed_scores.shape[0], SPEED_COUNT)
        cdef int index, best = 1
        for index in range(2, SPEED_COUNT - 1):
            best = index if speed_scores[index] > speed_scores[best] else best
        cdef double speed = exp(LOG_SPEED_STEP * (best - SPEED_COUNT // 2 + interpolate_peak(&speed_scores[best - 1])))
        cdef long expected_centre = <long>(sample_count * speed / 2 / DECIMATION)
        return speed, find_centre(&self.sums[reference_index, 0, 0, best], expected_centre)


cdef inline float interpolate_peak(const float *values) noexcept nogil:
    """Return the offset, from -1 to 1, of the vertex of the parabola through three consecutive values."""
    cdef float slope = values[2] - values[0]
    cdef float curvature = 2 * (2 * values[1] - values[0] - values[2])
    return slope / max(curvature, fabsf(slope) + <float>1e-9)


cdef int find_centre(const float *sums, long expected_centre) noexcept nogil:
    """Return the baseband index that best explains the phases of the sums at one speed and its neighbours."""
    cdef float pooled[2 * SPACING_COUNT]
    cdef float score, best_score = -INFINITY
    cdef int s, shift, phase, centre, best_centre = 0
    for s in range(2 * SPACING_COUNT):
        pooled[s] = sums[s * SPEED_COUNT - 1] + sums[s * SPEED_COUNT] + sums[s * SPEED_COUNT + 1]
    for shift in range(-MAX_SHIFT, MAX_SHIFT + 1, 4):  # every 2 ms
        centre = wrap_index(expected_centre + shift)
        score = 0
        for s in range(SPACING_COUNT):
            phase = spacings[s] * centre
            score += (
                pooled[2 * s] * cosines[wrap_index(phase)]
                + pooled[2 * s + 1] * cosines[wrap_index(phase - BASEBAND_SIZE // 4)]
            )
        if score > best_score:
            best_score = score
            best_centre = centre
    return best_centre


cdef void fill_delay_tables(const float complex *spectrum, signed char[5 * PLANE_SIZE] *tables) noexcept nogil:
    """Tabulate the token's phase differences. Their mean is removed, as it gives only the word's position."""
    cdef float x[PHASE_COUNT]
    cdef float y[PHASE_COUNT]
    cdef float real[PHASE_COUNT]
    cdef float imag[PHASE_COUNT]
    cdef signed char quantised[2][PHASE_COUNT]
    cdef float gain, mean_real, mean_imag
    cdef int s, i, spacing, first = OVERSAMPLING * (FIRST_BIN + FIRST_DELAY_BIN)
    for i in range(PHASE_COUNT):
        gain = 1 / sqrtf(squared_magnitude(spectrum[i]) + <float>1e-20)
        x[i], y[i] = spectrum[i].real * gain, spectrum[i].imag * gain
    for s in range(SPACING_COUNT):
        spacing = OVERSAMPLING * spacings[s]
        mean_real = mean_imag = 0
        for i in range(PHASE_COUNT - spacing):
            real[i], imag[i] = (
                x[i + spacing] * x[i] + y[i + spacing] * y[i],
                y[i + spacing] * x[i] - x[i + spacing] * y[i],
            )
        for i in range(2 * DELAY_COUNT):
            mean_real += real[first + OVERSAMPLING * i]
            mean_imag += imag[first + OVERSAMPLING * i]
        mean_real, mean_imag = mean_real / (2 * DELAY_COUNT), mean_imag / (2 * DELAY_COUNT)
        for i in range(PHASE_COUNT - spacing):
            quantised[0][i], quantised[1][i] = quantise(real[i] - mean_real), quantise(imag[i] - mean_imag)
        for i in range(PLANE_SIZE):
            tables[s][i], tables[s][PLANE_SIZE + i] = quantised[0][table_bins[s][i]], quantised[1][table_bins[s][i]]
        for i in range(2 * PLANE_SIZE):
            tables[s][2 * PLANE_SIZE + i] = -tables[s][i]
        memcpy(tables[s] + 4 * PLANE_SIZE, tables[s], PLANE_SIZE)


cdef inline signed char quantise(float value) noexcept nogil:
    """Map a value from -2 to 2 to the nearest integer from -MAX_TABLE_VALUE to MAX_TABLE_VALUE."""
    return <int>(value * <float>(MAX_TABLE_VALUE / 2.0) + <float>(MAX_TABLE_VALUE + 0.5)) - MAX_TABLE_VALUE


cdef void correlate_delays(
    signed char[5 * PLANE_SIZE] *tables, const unsigned char *quadrants, float *sums
) noexcept nogil:
    """Correlate one reference's phase differences with the token's, for each spacing and speed."""
    cdef unsigned char phases[BIN_COUNT]
    cdef unsigned char differences[DELAY_COUNT]
    cdef const unsigned char *first
    cdef long s, i, spacing
    for i in range(BIN_COUNT // 4):
        memcpy(phases + 4 * i, unpacked_quadrants[quadrants[i]], 4)
    for s in range(SPACING_COUNT):
        first = phases + FIRST_DELAY_BIN + s % 2
        spacing = spacings[s]
        for i in range(DELAY_COUNT):
            differences[i] = (first[2 * i + spacing] - first[2 * i]) & 3
        kernels.add_rows(tables[s], PLANE_SIZE, row_offsets[s], differences, DELAY_COUNT, sums + 2 * SPEED_COUNT * s)


cdef void compute_match_scores(const float *sums, float *scores) noexcept nogil:
    """Compute the RMS over spacings and adjacent speeds, because speed fluctuation spreads the peak."""
    cdef float squares[SPEED_COUNT + 2]
    cdef float scale = 2.0 / MAX_TABLE_VALUE / DELAY_COUNT
    cdef int row, i
    for i in range(SPEED_COUNT + 2):
        squares[i] = 0
    for row in range(2 * SPACING_COUNT):
        for i in range(SPEED_COUNT):
            squares[i + 1] += sums[row * SPEED_COUNT + i] * sums[row * SPEED_COUNT + i]
    for i in range(SPEED_COUNT):
        scores[i] = scale * sqrtf((squares[i] + 2 * squares[i + 1] + squares[i + 2]) / (4 * SPACING_COUNT))
