"""DTMF as RFC 4733 events, INFO bodies and in-band tones."""

import struct
from dataclasses import dataclass, replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ivrasv.datasets.recordings import read_recordings
from ivrasv.speech.audio import RATE
from ivrasv.telephony.clip import ENCODERS, FRAME_SAMPLES, FRAME_SECONDS, Codec
from ivrasv.telephony.dtmf import SignalledDigit
from ivrasv.telephony.dtmf_events import DTMF_DIGITS
from ivrasv.telephony.dtmf_inband import KEYPAD_LAYOUT, InbandDtmfDetector
from ivrasv.telephony.rtp.receiver import RtpReceiver
from ivrasv.telephony.sip.dtmf_info import parse_info_digit
from ivrasv.telephony.sip.headers import SipParseError
from tests.support.rtp_streams import (
    EVENT_PAYLOAD_TYPE,
    MEDIA,
    PACKETS_PER_DIGIT,
    PEER_ADDRESS,
    make_dtmf_events,
    make_dtmf_tones,
    make_rtp_packet,
    make_rtp_stream,
    receive_packets,
)


def make_event_packet(sequence, timestamp, code, duration, *, ended=False):
    payload = struct.pack("!BBH", code, 0x80 if ended else 0, duration)
    return make_rtp_packet(sequence, timestamp, payload, EVENT_PAYLOAD_TYPE)


def receive_digits(arrivals):
    _, receiver = receive_packets(arrivals)
    return receiver.dtmf.pop_digits()


@given(st.lists(st.sets(st.integers(0, 5), min_size=1), min_size=4, max_size=4), st.randoms())
def test_event_with_any_subset_of_packets_is_one_digit(delivered_indices, random):
    arrivals = []
    for index, (time, packet) in enumerate(make_dtmf_events("11#1")):
        digit_index, packet_index = divmod(index, PACKETS_PER_DIGIT)
        if packet_index in delivered_indices[digit_index]:
            packet_without_marker = packet[:1] + bytes([EVENT_PAYLOAD_TYPE]) + packet[2:]
            arrivals.append((time + random.uniform(0, 0.06), packet_without_marker))

    assert receive_digits(arrivals) == "11#1"


# Few distinct digits make repeats, which are the hard case, frequent.
DIGIT_STRINGS = st.text("01#", min_size=1, max_size=6)
SILENT_FRAME = b"\xff" * FRAME_SAMPLES


@dataclass
class Gateway:
    """A model of a peer, which sends one RTP packet per frame and records it with each INFO digit."""

    timestamps: str = "standard"
    end_timestamp_step: int = 0
    marker: str = "first"
    end_count: int = 3
    repeats_end_sequence: bool = False
    payload_type: int = EVENT_PAYLOAD_TYPE
    sequence: int = 2**16 - 9
    frame_index: int = 0

    def __post_init__(self):
        self.arrivals = []

    def send_packet(self, payload, payload_type=0, timestamp=None, marker=False):
        self.sequence += 1
        timestamp = self.frame_index * FRAME_SAMPLES if timestamp is None else timestamp
        packet = make_rtp_packet(self.sequence, timestamp - 999, payload, payload_type | marker << 7)
        self.arrivals.append((self.frame_index * FRAME_SECONDS, packet))
        self.frame_index += 1

    def send_silence(self, frame_count):
        for _ in range(frame_count):
            self.send_packet(SILENT_FRAME)

    def send_event(self, digit, frame_count):
        start_timestamp = 0 if self.timestamps == "reused" else self.frame_index * FRAME_SAMPLES
        for index in range(frame_count + self.end_count):
            ended = index >= frame_count
            retransmission_index = max(index - frame_count, 0)
            duration = (min(index, frame_count) + 1) * FRAME_SAMPLES
            timestamp = start_timestamp + retransmission_index * self.end_timestamp_step
            self.sequence -= self.repeats_end_sequence and retransmission_index > 0
            self.send_packet(
                struct.pack("!BBH", DTMF_DIGITS.index(digit), ended << 7 | 10, duration),
                self.payload_type,
                None if self.timestamps == "advancing" else timestamp,
                {"first": index == 0, "none": False, "updates": not ended}[self.marker],
            )

    def send_tone(self, digit, frame_count):
        audio = ENCODERS[Codec.PCMU](make_dtmf_tones(digit, frame_count * FRAME_SECONDS)[37:])
        for index in range(frame_count):
            self.send_packet(audio[index * FRAME_SAMPLES :][:FRAME_SAMPLES])

    def send_info(self, digit, delay_seconds=0.0):
        self.arrivals.append((self.frame_index * FRAME_SECONDS + delay_seconds, SignalledDigit(digit)))


def deliver_arrivals(arrivals):
    """Return the digits of a receiver that is polled as a SIP leg is: every 60 ms, and before each INFO."""
    receiver = RtpReceiver(MEDIA, 0)
    poll_count = int(max(time for time, _ in arrivals) / 0.06) + 4
    polls = [(0.06 * index, None) for index in range(poll_count)]
    queued_packets = []
    for now, message in sorted(arrivals + polls, key=lambda arrival: arrival[0]):
        if isinstance(message, bytes):
            queued_packets.append(message)
            continue
        while queued_packets:
            receiver.receive(queued_packets.pop(0), PEER_ADDRESS, now)
        receiver.read_samples(now)
        if message:
            receiver.dtmf.handle_signal(message, now)
    return receiver.dtmf.pop_digits()


GATEWAY_OPTIONS = st.fixed_dictionaries(
    {
        "timestamps": st.sampled_from(["standard", "reused", "advancing"]),
        "end_timestamp_step": st.sampled_from([0, 160, 800, 960]),
        "marker": st.sampled_from(["first", "none", "updates"]),
        "end_count": st.sampled_from([0, 1, 3]),
        "repeats_end_sequence": st.booleans(),
        "payload_type": st.sampled_from([EVENT_PAYLOAD_TYPE, 101, 127]),
    }
)


@settings(max_examples=300)
@given(GATEWAY_OPTIONS, DIGIT_STRINGS, st.integers(2, 12), st.integers(2, 12))
def test_every_gateway_variant_gives_one_digit_per_press(options, digits, press_frames, pause_frames):
    gateway = Gateway(**options)
    for digit in digits:
        gateway.send_event(digit, press_frames)
        gateway.send_silence(pause_frames)

    assert deliver_arrivals(gateway.arrivals) == digits


@settings(max_examples=300)
@given(GATEWAY_OPTIONS, DIGIT_STRINGS, st.randoms())
def test_gateway_variant_with_loss_jitter_and_duplicates_gives_one_digit_per_press(options, digits, random):
    gateway = Gateway(**options)
    for digit in digits:
        first_index = len(gateway.arrivals)
        gateway.send_event(digit, 5)
        del gateway.arrivals[random.randrange(first_index, len(gateway.arrivals))]
        gateway.send_silence(5)
    arrivals = gateway.arrivals + random.choices(gateway.arrivals, k=5)

    assert deliver_arrivals([(time + random.uniform(0, 0.05), packet) for time, packet in arrivals]) == digits


@given(DIGIT_STRINGS, st.integers(0, 7), st.floats(0, 3))
def test_very_late_duplicate_is_not_a_digit(digits, packet_index, delay_seconds):
    gateway = Gateway()
    for digit in digits:
        gateway.send_event(digit, 5)
        gateway.send_silence(5)
    time, packet = gateway.arrivals[packet_index]

    assert deliver_arrivals([*gateway.arrivals, (time + delay_seconds, packet)]) == digits


@given(DIGIT_STRINGS)
def test_replayed_capture_of_each_digit_gives_one_digit_per_press(digits):
    """sipp replays one capture per digit, with the same sequence numbers and timestamp each time."""
    arrivals = []
    for index, digit in enumerate(digits):
        gateway = Gateway(sequence=30 * DTMF_DIGITS.index(digit), frame_index=DTMF_DIGITS.index(digit) * 50)
        gateway.send_event(digit, 5)
        start_time, _ = gateway.arrivals[0]
        arrivals += [(time - start_time + 0.3 * index, packet) for time, packet in gateway.arrivals]

    assert deliver_arrivals(arrivals) == digits


@given(DIGIT_STRINGS, st.sampled_from([1, 3]), st.booleans())
def test_peer_that_sends_only_end_packets_gives_one_digit_per_press(digits, end_count, sends_audio):
    gateway = Gateway(marker="none", end_count=end_count)
    for digit in digits:
        gateway.send_event(digit, 0)
        if sends_audio:
            gateway.send_silence(12)
        else:
            gateway.frame_index += 12

    assert deliver_arrivals(gateway.arrivals) == digits


@given(
    DIGIT_STRINGS,
    st.sampled_from(["send_event", "send_tone"]),
    st.sampled_from([4, 40, 150]),
    st.sampled_from(["start", "end"]),
    st.floats(0, 0.3),
)
def test_press_sent_in_rtp_and_info_is_one_digit(digits, rtp_method, press_frames, info_position, info_delay):
    gateway = Gateway()
    for digit in digits:
        if info_position == "start":
            gateway.send_info(digit, info_delay)
        getattr(gateway, rtp_method)(digit, press_frames)
        if info_position == "end":
            gateway.send_info(digit, info_delay)
        gateway.send_silence(5)

    assert deliver_arrivals(gateway.arrivals) == digits


@given(DIGIT_STRINGS, DIGIT_STRINGS, st.permutations(["send_event", "send_tone", "send_info"]))
def test_change_of_method_loses_and_repeats_no_digit(first_digits, second_digits, method_names):
    gateway = Gateway()
    # After only one press, a repeated digit by another method cannot be told from a delayed duplicate.
    for digits, method_name in zip(["5" + first_digits, second_digits], method_names, strict=False):
        for digit in digits:
            if method_name == "send_info":
                gateway.send_info(digit)
            else:
                getattr(gateway, method_name)(digit, 5)
            gateway.send_silence(10)

    assert deliver_arrivals(gateway.arrivals) == "5" + first_digits + second_digits


@given(st.lists(st.tuples(st.sampled_from("01"), st.booleans(), st.booleans()), min_size=1, max_size=6))
def test_tone_that_leaks_around_event_is_not_a_digit(presses):
    gateway = Gateway(end_count=1)
    for digit, leaks_start, leaks_end in presses:
        gateway.send_tone(digit, 2 * leaks_start)
        if leaks_end:
            gateway.send_silence(3)
        gateway.send_event(digit, 20)
        gateway.send_tone(digit, 2 * leaks_end)
        gateway.send_silence(8)

    assert deliver_arrivals(gateway.arrivals) == "".join(digit for digit, *_ in presses)


def test_payload_type_of_other_encoding_is_not_an_event():
    packet = make_rtp_packet(0, 0, b"\x01\x80\x03\x20", payload_type=121)

    _, receiver = receive_packets([(0, packet)], replace(MEDIA, unsupported_payload_types=frozenset([121])))

    assert receiver.dtmf.pop_digits() == ""


@given(
    st.sampled_from(DTMF_DIGITS),
    st.sampled_from(
        [
            "Signal={digit}\r\nDuration=160\r\n",
            "Signal= {code}\nDuration= 160",
            "Duration=1\r\nsignal : {digit}\r\n",
            "Signal={digit};Duration=160",
            "Signal={digit} Duration=160",
            "Signal={digit}\r\nd=1\r\n",
            "p=Digit-Collection\r\ny=Digits\r\ns=success\r\nd={digit}\r\n",
            "{digit}",
            " {code}\r\n\0",
        ]
    ),
)
def test_info_body_in_every_text_format_gives_its_digit(digit, template):
    body = template.format(digit=digit, code=DTMF_DIGITS.index(digit)).encode()

    assert parse_info_digit("application/dtmf-relay", body).digit == digit


@pytest.mark.parametrize("body", [b"Signal=16", b"Signal= \r\nDuration=300", b"\r\n"])
def test_info_body_with_flash_or_duration_update_has_no_digit(body):
    assert parse_info_digit("application/dtmf-relay", body) is None


@pytest.mark.parametrize("body", [b"Signal=17", b"Duration=160", b"1001", b"\xff"])
def test_info_body_with_unknown_digit_is_invalid(body):
    with pytest.raises(SipParseError, match="no DTMF digit"):
        parse_info_digit("application/dtmf-relay", body)


def test_event_updates_in_info_bodies_are_one_digit():
    bodies = [
        struct.pack("!BBH", 5, flags, duration) for flags, duration in [(0, 160), (0, 400), (0x80, 800)]
    ]
    signals = [parse_info_digit("audio/telephone-event", body) for body in bodies * 2]

    assert signals[-1] == ("5", 800 / RATE, True)
    assert deliver_arrivals([(0.05 * index, signal) for index, signal in enumerate(signals)]) == "55"


def test_event_with_duration_overflow_is_one_digit():
    packets = [make_event_packet(1, 0, 5, 0xFFFF), make_event_packet(2, 0xFFFF, 5, 256, ended=True)]

    assert receive_digits([(0, packet) for packet in packets]) == "5"


def test_event_with_advancing_timestamp_is_one_digit():
    packets = [
        make_event_packet(index, 160 * index, 5, 160 * min(index, 4), ended=index > 3) for index in range(7)
    ]

    assert receive_digits([(0, packet) for packet in packets]) == "5"


def test_back_to_back_events_are_two_digits():
    packets = [
        make_event_packet(0, 0, 1, 160),
        make_event_packet(1, 0, 1, 800, ended=True),
        make_event_packet(2, 800, 1, 160),
        make_event_packet(3, 800, 1, 800, ended=True),
    ]

    assert receive_digits([(0, packet) for packet in packets]) == "11"


def test_digit_sent_as_both_tone_and_event_is_counted_once():
    tone_arrivals = make_rtp_stream(ENCODERS[Codec.PCMU](make_dtmf_tones("7", 0.1)))
    event_arrival = (0.15, make_event_packet(99, 0, 7, 800, ended=True))

    assert receive_digits(tone_arrivals) == "7"
    assert receive_digits([*tone_arrivals, event_arrival]) == "7"


@pytest.mark.parametrize("chunk_size", [1, 160, 480, 10**6])
@pytest.mark.parametrize(
    "tone_options",
    [
        {},
        {"seconds": 0.3},
        {"frequency_error": 0.015},
        {"frequency_error": -0.015},
        {"twist_db": -8},
        {"twist_db": 4},
        {"level": 0.015},
    ],
    ids=str,
)
def test_tones_within_q24_limits_are_detected(tone_options, chunk_size):
    digits = "55" if chunk_size == 1 else KEYPAD_LAYOUT + "DD"
    audio = make_dtmf_tones(digits, **tone_options)
    detector = InbandDtmfDetector()

    chunks = (audio[offset : offset + chunk_size] for offset in range(0, len(audio), chunk_size))

    assert "".join(map(detector.feed, chunks)) == digits


@pytest.mark.parametrize(
    "tone_options", [{"seconds": 0.02}, {"frequency_error": 0.035}, {"twist_db": -20}], ids=str
)
def test_tones_outside_q24_limits_are_ignored(tone_options):
    assert InbandDtmfDetector().feed(make_dtmf_tones(KEYPAD_LAYOUT, **tone_options)) == ""


@pytest.mark.corpora
@pytest.mark.parametrize("corpus", ["digits-dev", "fsdd"])
def test_speech_causes_no_talk_off(corpora, corpus):
    recordings = read_recordings(corpora / corpus / "recordings.csv")

    talk_off_locations = [
        recording.location for recording in recordings if InbandDtmfDetector().feed(recording.read())
    ]

    assert recordings
    assert talk_off_locations == []
