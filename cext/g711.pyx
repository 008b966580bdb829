# cython: language_level=3, boundscheck=False, wraparound=False, initializedcheck=False, cdivision=True
"""G.711 µ-law and A-law (ITU-T G.711, tables 1 and 2), encoded and decoded by table lookup."""

from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize

import numpy as np

cdef enum:
    FULL_SCALE = 8192  # Both laws quantise at most 14 bits.

cdef float ULAW_VALUES[256]
cdef float ALAW_VALUES[256]
cdef unsigned char ULAW_CODES[2 * FULL_SCALE]
cdef unsigned char ALAW_CODES[2 * FULL_SCALE]


cdef void _fill_tables():
    cdef int code, bits, value, magnitude, segment
    for code in range(256):
        bits = code ^ 0xFF
        magnitude = ((2 * (bits & 15) + 33) << (bits >> 4 & 7)) - 33
        ULAW_VALUES[code] = (-magnitude if bits & 0x80 else magnitude) / 8192.0
        bits = code ^ 0x55
        segment = bits >> 4 & 7
        magnitude = (2 * (bits & 15) + 33) << (segment - 1) if segment else 2 * (bits & 15) + 1
        ALAW_VALUES[code] = (magnitude if bits & 0x80 else -magnitude) / 4096.0
    for value in range(-FULL_SCALE, FULL_SCALE):
        magnitude = min(abs(value) + 33, FULL_SCALE - 1)
        segment = _find_segment(magnitude, 64)
        bits = segment << 4 | magnitude >> (segment + 1) & 15
        ULAW_CODES[value + FULL_SCALE] = bits ^ (0x7F if value < 0 else 0xFF)
        magnitude = (~value if value < 0 else value) >> 1
        segment = _find_segment(magnitude, 32)
        bits = segment << 4 | magnitude >> max(segment, 1) & 15
        ALAW_CODES[value + FULL_SCALE] = bits ^ (0x55 if value < 0 else 0xD5)


cdef int _find_segment(int magnitude, int first_segment_end):
    cdef int segment = 0
    while magnitude >= first_segment_end << segment:
        segment += 1
    return segment


_fill_tables()


cdef object _decode(const unsigned char[::1] codes, const float *values):
    samples = np.empty(codes.shape[0], np.float32)
    cdef float[::1] out = samples
    cdef Py_ssize_t i
    for i in range(codes.shape[0]):
        out[i] = values[codes[i]]
    return samples


cdef bytes _encode(const float[:] samples, const unsigned char *codes, double rounding):
    cdef bytes encoded = PyBytes_FromStringAndSize(NULL, samples.shape[0])
    cdef char *out = PyBytes_AS_STRING(encoded)
    cdef Py_ssize_t i
    cdef double index
    with nogil:
        for i in range(samples.shape[0]):
            index = (samples[i] + 1.0) * FULL_SCALE + rounding
            if index != index:  # NaN
                index = FULL_SCALE
            out[i] = codes[<int>min(max(index, 0), 2 * FULL_SCALE - 1)]
    return encoded


def decode_ulaw(codes):
    return _decode(codes, ULAW_VALUES)


def decode_alaw(codes):
    return _decode(codes, ALAW_VALUES)


def encode_ulaw(samples):
    return _encode(samples, ULAW_CODES, 0.5)


def encode_alaw(samples):
    # The smallest A-law step is two table entries, so rounding to the nearest step adds one entry.
    return _encode(samples, ALAW_CODES, 1.0)
