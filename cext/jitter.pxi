# Reorders RTP packets by sequence number. Only a packet that follows a gap is delayed.

# How long to wait for a missing packet after a later packet has arrived.
cdef double REORDER_TIMEOUT_SECONDS = 0.1
cdef enum:
    # RFC 3550 §A.1: a sequence number further than these from the expected one indicates a restart.
    MAX_MISORDER = 100
    MAX_DROPOUT = 3000
    MAX_BUFFERED_PACKETS = 50
    UNSET = -1


cdef class JitterBuffer:
    cdef readonly long lost_count
    cdef int64_t ssrc, previous_ssrc
    cdef double previous_ssrc_expiry  # Until this time, late packets of the previous SSRC are dropped.
    cdef uint16_t expected_sequence
    cdef int restart_sequence  # the sequence number that would confirm a restart
    cdef dict buffered
    cdef list ready

    def __init__(self):
        self.ssrc = self.previous_ssrc = self.restart_sequence = UNSET
        self.buffered = {}
        self.ready = []

    cdef add(self, RtpPacket packet):
        if packet.ssrc != self.ssrc:
            if packet.ssrc == self.previous_ssrc and packet.arrival_time < self.previous_ssrc_expiry:
                return
            self.previous_ssrc = self.ssrc
            self.previous_ssrc_expiry = packet.arrival_time + 2 * REORDER_TIMEOUT_SECONDS
            self.ssrc = packet.ssrc
            self.reset_sequence(packet.sequence)
        if packet.sequence == self.expected_sequence:
            self.ready.append(packet)
            self.expected_sequence += 1
            self.release_consecutive()
        else:
            self.add_out_of_order(packet)

    cdef list pop_ready(self, double now):
        """Return the packets that are in order, after skipping the gaps that have timed out."""
        while self.buffered and now - self.get_oldest_arrival_time() >= REORDER_TIMEOUT_SECONDS:
            self.skip_gap()
        ready = self.ready
        self.ready = []
        return ready

    cdef double get_oldest_arrival_time(self):
        return min([(<RtpPacket>packet).arrival_time for packet in self.buffered.values()])

    cdef add_out_of_order(self, RtpPacket packet):
        cdef uint16_t distance = packet.sequence - self.expected_sequence
        if distance < MAX_DROPOUT:
            self.buffered.setdefault(packet.sequence, packet)
            if len(self.buffered) > MAX_BUFFERED_PACKETS:
                self.skip_gap()
        elif distance < 0x10000 - MAX_MISORDER:
            if packet.sequence == self.restart_sequence:
                self.reset_sequence(packet.sequence)
                self.add(packet)
            else:
                self.restart_sequence = <uint16_t>(packet.sequence + 1)

    cdef release_consecutive(self):
        while self.buffered and self.expected_sequence in self.buffered:
            self.ready.append(self.buffered.pop(self.expected_sequence))
            self.expected_sequence += 1

    cdef skip_gap(self):
        cdef uint16_t gap = min(
            [<uint16_t>(<uint16_t>sequence - self.expected_sequence) for sequence in self.buffered]
        )
        self.lost_count += gap
        self.expected_sequence += gap
        self.release_consecutive()

    cdef reset_sequence(self, uint16_t sequence):
        while self.buffered:
            self.skip_gap()
        self.expected_sequence = sequence
        self.restart_sequence = UNSET
