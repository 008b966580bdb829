"""RTP parsing, jitter buffering, loss concealment and source filtering."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ivrasv.kernels.rtp import parse_packet
from ivrasv.telephony.clip import DECODERS, ENCODERS, Codec
from ivrasv.telephony.rtp.receiver import RtpReceiver
from tests.support.legs import make_tone
from tests.support.rtp_streams import (
    ENCODED_NOISE,
    MEDIA,
    NOISE,
    PEER_ADDRESS,
    make_rtp_packet,
    make_rtp_stream,
    receive_packets,
)


@given(
    payload_size=st.sampled_from([80, 160, 240, 480]),
    sequence=st.sampled_from([0, 2**16 - 5]),
    timestamp=st.sampled_from([0, 2**32 - 1000]),
    random=st.randoms(),
)
def test_audio_with_jitter_duplicates_and_wraparound_is_exact(payload_size, sequence, timestamp, random):
    first_arrival, *arrivals = make_rtp_stream(
        payload_size=payload_size, sequence=sequence, timestamp=timestamp
    )
    arrivals += random.choices(arrivals, k=9)
    jittered_arrivals = [(time + random.uniform(0, 0.06), packet) for time, packet in arrivals]

    audio, receiver = receive_packets([first_arrival, *jittered_arrivals])

    assert np.array_equal(audio[: len(NOISE)], NOISE)
    assert receiver.jitter_buffer.lost_count == 0


def test_late_packet_is_concealed_at_its_timestamp():
    voiced_audio = make_tone(125, 1.2) + make_tone(375, 1.2, 0.1)
    arrivals = make_rtp_stream(ENCODERS[Codec.PCMU](voiced_audio))
    time, packet = arrivals.pop(20)

    audio, receiver = receive_packets([*arrivals, (time + 0.5, packet)])

    assert np.abs(audio[: len(voiced_audio)] - voiced_audio).max() < 0.02
    assert receiver.jitter_buffer.lost_count == 1


@pytest.mark.parametrize(("comfort_noise", "expected_level_db"), [(False, -59), (True, -66)])
def test_suppressed_silence_is_filled_at_background_level(comfort_noise, expected_level_db):
    arrivals = make_rtp_stream(ENCODERS[Codec.PCMU](NOISE[:1600] * 0.004))
    if comfort_noise:
        arrivals.append((0.2, make_rtp_packet(10, 1600, bytes([66]), payload_type=13)))
    arrivals += make_rtp_stream(sequence=len(arrivals), timestamp=8000, start_time=1)

    audio, _ = receive_packets(arrivals)

    assert np.array_equal(audio[8000:17600], NOISE)
    assert 20 * np.log10(audio[3000:8000].std()) == pytest.approx(expected_level_db, abs=1.5)


def test_audio_without_packets_advances_in_real_time():
    audio, receiver = receive_packets([], seconds=3.01)

    assert len(audio) / 8000 == pytest.approx(3, abs=0.2)
    assert receiver.playout.get_position(3) == 24000


@pytest.mark.parametrize(
    "header_fields",
    [
        {"ssrc": 2, "sequence": 999, "timestamp": 2**31},
        {"sequence": 60, "timestamp": 10**9},
        {"sequence": 60, "timestamp": 0},
    ],
    ids=["new-ssrc", "timestamp-jump", "timestamp-reset"],
)
def test_restarted_stream_is_appended_without_gap(header_fields):
    arrivals = make_rtp_stream() + make_rtp_stream(start_time=1.2, **header_fields)

    audio, _ = receive_packets(arrivals, seconds=3)

    assert np.array_equal(audio[:19200], np.tile(NOISE, 2))


def test_sequence_number_jump_loses_one_packet():
    arrivals = make_rtp_stream() + make_rtp_stream(start_time=1.2, sequence=40000, timestamp=9600)

    audio, _ = receive_packets(arrivals, seconds=3)

    assert np.array_equal(audio[9760:19200], NOISE[160:])


def test_outlier_sequence_number_with_late_duplicate_does_not_rewind_stream():
    arrivals = make_rtp_stream(ENCODED_NOISE * 60, payload_size=80)
    outlier = (0.005, arrivals[4000][1])
    late_duplicate = (40.5, arrivals[4001][1])

    audio, receiver = receive_packets([*arrivals[:4100], outlier, late_duplicate], seconds=41.1)

    assert np.array_equal(audio[: 4100 * 80], np.tile(NOISE, 60)[: 4100 * 80])
    assert receiver.jitter_buffer.lost_count == 0


def test_burst_after_network_stall_loses_no_audio():
    arrivals = [(max(time, 0.9) if time > 0.39 else time, packet) for time, packet in make_rtp_stream()]

    audio, _ = receive_packets(arrivals)

    assert NOISE[3200:].tobytes() in audio.tobytes()


def test_codec_change_between_packets_is_decoded():
    alaw_audio = ENCODERS[Codec.PCMA](NOISE)

    audio, _ = receive_packets(make_rtp_stream()[:31] + make_rtp_stream(alaw_audio, payload_type=8)[31:])

    assert np.array_equal(audio[:9600], np.append(NOISE[:4960], DECODERS[Codec.PCMA](alaw_audio)[4960:]))


def test_audio_faster_than_real_time_is_rate_limited():
    arrivals = make_rtp_stream(ENCODED_NOISE * 100, payload_size=480)

    audio, _ = receive_packets([(time / 100, packet) for time, packet in arrivals], seconds=1.3)

    assert len(audio) / 8000 < 7


def test_keep_alive_packet_is_not_counted_as_loss():
    keep_alive = (0.19, make_rtp_packet(10, 1600, b"", payload_type=20))
    later_arrivals = make_rtp_stream(ENCODED_NOISE[1600:], sequence=11, timestamp=1600, start_time=0.2)

    audio, receiver = receive_packets([*make_rtp_stream()[:10], keep_alive, *later_arrivals])

    assert np.array_equal(audio[:9600], NOISE)
    assert receiver.jitter_buffer.lost_count == 0


def test_parser_strips_csrcs_extension_and_padding():
    data = bytes.fromhex("b1 88 0001 00000002 00000003  0000000a  bede0001 01020304  aabb  000003")

    packet = parse_packet(data)

    assert (packet.payload_type, packet.sequence, packet.timestamp, packet.ssrc) == (8, 1, 2, 3)
    assert packet.payload == b"\xaa\xbb"


@given(st.integers(0x80, 0xBF), st.binary(max_size=90))
def test_parsed_payload_is_within_datagram(first_byte, remaining_bytes):
    packet = parse_packet(bytes([first_byte]) + remaining_bytes)

    assert packet is None or packet.payload in remaining_bytes[11:]


@pytest.mark.parametrize(
    "hex_data",
    [
        "",
        "80c80006" + "00" * 24,
        "0001" + "00" * 18,
        "9000" + "00" * 10 + "bedeffff",
        "a000" + "00" * 10 + "ff",
        "a000" + "00" * 10 + "aa00",
    ],
    ids=["empty", "rtcp", "stun", "long-extension", "long-padding", "zero-padding"],
)
def test_parser_rejects_invalid_packet(hex_data):
    assert parse_packet(bytes.fromhex(hex_data)) is None


def send_from(source, arrivals):
    return [(time, packet, source) for time, packet in arrivals]


def test_audio_from_other_port_of_sdp_host_is_received_without_changing_destination():
    audio, receiver = receive_packets(send_from(("10.0.0.2", 4002), make_rtp_stream()))

    assert NOISE[2400:].tobytes() in audio.tobytes()
    assert (receiver.destination, receiver.dropped_count) == (PEER_ADDRESS, 0)


def test_sdp_address_displaces_other_port_that_sends_first():
    injected_arrivals = send_from(("10.0.0.2", 4002), make_rtp_stream(bytes(9600), ssrc=2))

    audio, receiver = receive_packets(injected_arrivals + make_rtp_stream(start_time=0.1))

    assert NOISE.tobytes() in audio.tobytes()
    assert receiver.packet_count == 60
    assert receiver.last_drop == (("10.0.0.2", 4002), "the call's audio comes from another port")


@pytest.mark.parametrize(("start_time", "expected_port"), [(0.5, 4002), (2.4, 4004)])
def test_asymmetric_source_is_replaced_only_after_silence(start_time, expected_port):
    first_arrivals = send_from(("10.0.0.2", 4002), make_rtp_stream())
    second_arrivals = send_from(("10.0.0.2", 4004), make_rtp_stream(start_time=start_time, ssrc=2))

    _, receiver = receive_packets(first_arrivals + second_arrivals, seconds=3)

    assert receiver.source == ("10.0.0.2", expected_port)


def test_other_port_that_fails_source_check_is_dropped():
    receiver = RtpReceiver(MEDIA, 0, check_source=lambda source: f"port {source.port} is untrusted")

    for time, packet in make_rtp_stream():
        receiver.receive(packet, ("10.0.0.2", 4002), time)

    assert (receiver.packet_count, receiver.dropped_count) == (0, 60)
    assert receiver.last_drop.reason == "port 4002 is untrusted"


def test_audio_in_codec_that_was_not_negotiated_is_counted_as_dropped():
    _, receiver = receive_packets(make_rtp_stream(payload_type=18))

    assert (receiver.packet_count, receiver.dropped_count) == (0, 60)
    assert receiver.last_drop.reason == "payload type 18 was not negotiated"


def test_other_host_is_ignored_even_if_first():
    source = ("10.6.6.6", 4000)
    audio, receiver = receive_packets([(time, packet, source) for time, packet in make_rtp_stream()])

    assert (audio.any(), receiver.destination, receiver.packet_count) == (False, PEER_ADDRESS, 0)
    assert receiver.dropped_count == 60


def test_receiver_behind_nat_latches_first_port_of_signalling_host():
    media = replace(MEDIA, remote_address=("192.168.1.5", 4000), nat_host="10.0.0.2")
    injected_stream = make_rtp_stream(bytes(9600), ssrc=2)
    from_other_host = [(time, packet, ("10.6.6.6", 1)) for time, packet in injected_stream]
    from_later_port = [(time + 0.1, packet, PEER_ADDRESS) for time, packet in injected_stream]
    from_first_port = [(time + 0.01, packet, ("10.0.0.2", 7)) for time, packet in make_rtp_stream()]

    audio, receiver = receive_packets(from_other_host + from_later_port + from_first_port, media)

    assert np.array_equal(audio[:9600], NOISE)
    assert receiver.destination == ("10.0.0.2", 7)
