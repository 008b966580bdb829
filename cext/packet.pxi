# Parses and serialises RTP packets (RFC 3550 §5.1).

cdef enum:
    HEADER_BYTES = 12
    VERSION_MASK = 0xC0
    VERSION_2 = 0x80
    PADDING_BIT = 0x20
    EXTENSION_BIT = 0x10
    CSRC_COUNT_MASK = 0x0F
    MARKER_BIT = 0x80


@cython.freelist(16)
cdef class RtpPacket:
    cdef readonly bint marker
    cdef readonly int payload_type
    cdef readonly uint16_t sequence
    cdef readonly uint32_t timestamp, ssrc
    cdef readonly bytes payload
    cdef double arrival_time


cpdef RtpPacket parse_packet(bytes data):
    """Return the RTP packet in `data`, or None if it is malformed or is RTCP."""
    cdef long start = HEADER_BYTES, end = len(data)
    cdef const unsigned char *buffer = data
    # RTCP packet types appear as 64 to 95 in RTP's payload type field (RFC 5761 §4).
    if end < HEADER_BYTES or buffer[0] & VERSION_MASK != VERSION_2 or 64 <= buffer[1] & ~MARKER_BIT < 96:
        return None
    start += 4 * (buffer[0] & CSRC_COUNT_MASK)
    if buffer[0] & EXTENSION_BIT:
        start += 4 + (4 * read_big_endian(buffer + start + 2, 2) if start + 4 <= end else 0)
    if buffer[0] & PADDING_BIT:
        end -= buffer[end - 1] or end  # The padding count includes its own byte, so 0 is invalid.
    if start > end:
        return None
    cdef RtpPacket packet = RtpPacket.__new__(RtpPacket)
    packet.marker = buffer[1] & MARKER_BIT != 0
    packet.payload_type = buffer[1] & ~MARKER_BIT
    packet.sequence = read_big_endian(buffer + 2, 2)
    packet.timestamp = read_big_endian(buffer + 4, 4)
    packet.ssrc = read_big_endian(buffer + 8, 4)
    packet.payload = buffer[start:end]
    return packet


cdef bytes serialise_packet(int marker_and_type, uint16_t sequence, uint32_t timestamp, uint32_t ssrc, bytes payload):
    cdef bytes packet = PyBytes_FromStringAndSize(NULL, HEADER_BYTES + len(payload))
    cdef unsigned char *buffer = packet
    buffer[0] = VERSION_2
    buffer[1] = marker_and_type
    write_big_endian(buffer + 2, 2, sequence)
    write_big_endian(buffer + 4, 4, timestamp)
    write_big_endian(buffer + 8, 4, ssrc)
    memcpy(buffer + HEADER_BYTES, <const char *>payload, len(payload))
    return packet


cdef inline uint32_t read_big_endian(const unsigned char *buffer, int byte_count) noexcept:
    cdef uint32_t value = 0
    cdef int i
    for i in range(byte_count):
        value = value << 8 | buffer[i]
    return value


cdef inline void write_big_endian(unsigned char *buffer, int byte_count, uint32_t value) noexcept:
    cdef int i
    for i in range(byte_count):
        buffer[i] = value >> 8 * (byte_count - 1 - i)
