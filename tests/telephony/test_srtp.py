"""SRTP: the cipher suites, the SSRC limit, and rekeying after a sequence number rollover."""

import hmac
import struct
from dataclasses import replace

import numpy as np
import pytest
from cryptography.hazmat.primitives import ciphers

from ivrasv.telephony.clip import ENCODERS, Codec
from ivrasv.telephony.rtp.sender import RtpSender
from ivrasv.telephony.rtp.srtp import MAX_SSRC_COUNT, CryptoAttribute, SrtpContext
from ivrasv.telephony.server import TelephonyServer
from tests.support.legs import CallCollector, make_telephony_settings, make_tone, measure_tone_seconds
from tests.support.rtp_streams import (
    ENCODED_NOISE,
    MEDIA,
    NOISE,
    make_rtp_packet,
    make_rtp_stream,
    receive_packets,
)
from tests.support.sip_harness import UdpSipPeer
from tests.support.waiting import async_wait_until

ROLLOVER = 1 << 16
SSRC = 0x01020304


def protect_packet(crypto, index, payload=b"audio", ssrc=SSRC):
    """Apply AES_CM_128_HMAC_SHA1_80 at any packet index, following RFC 3711 §4 without libsrtp."""

    def encrypt_aes_ctr(key, salt, iv_input, data):
        iv = ((int.from_bytes(salt) ^ iv_input) << 16).to_bytes(16)
        return ciphers.Cipher(ciphers.algorithms.AES(key), ciphers.modes.CTR(iv)).encryptor().update(data)

    encryption_key, authentication_key, salt = (
        encrypt_aes_ctr(crypto.key[:16], crypto.key[16:], label << 48, bytes(size))
        for label, size in enumerate((16, 20, 14))
    )
    packet = struct.pack("!BBHII", 0x80, 0, index % ROLLOVER, 160 * index, ssrc)
    packet += encrypt_aes_ctr(encryption_key, salt, ssrc << 48 | index, payload)
    return packet + hmac.digest(authentication_key, packet + (index // ROLLOVER).to_bytes(4), "sha1")[:10]


def is_packet_accepted(context, crypto, index, ssrc=SSRC):
    return context.unprotect(protect_packet(crypto, index, ssrc=ssrc))[12:] == b"audio"


def create_context_at_index(last_index):
    crypto = CryptoAttribute.generate()
    context = SrtpContext(crypto, sending=False)
    for index in range(last_index % 9000, last_index + 1, 9000):
        assert is_packet_accepted(context, crypto, index)
    return context


def rekey_context(previous_context):
    crypto = CryptoAttribute.generate()
    return SrtpContext(crypto, sending=False, previous=previous_context), crypto


@pytest.mark.parametrize(
    "suite", ["AES_CM_128_HMAC_SHA1_80", "AES_CM_128_HMAC_SHA1_32", "AEAD_AES_128_GCM", "AEAD_AES_256_GCM"]
)
def test_srtp_round_trip_excludes_plaintext_packets(suite):
    crypto = CryptoAttribute.generate(suite=suite)
    sender = RtpSender(replace(MEDIA, local_crypto=crypto))
    encrypted_arrivals = [(time, sender.build_packet(packet[12:])) for time, packet in make_rtp_stream()]
    media = replace(MEDIA, remote_crypto=CryptoAttribute.parse(str(crypto)))

    audio, _ = receive_packets(encrypted_arrivals + make_rtp_stream(bytes(9600)), media)

    assert ENCODED_NOISE[:160] not in encrypted_arrivals[0][1]
    assert np.array_equal(audio[:9600], NOISE)


def test_ssrc_limit_counts_only_authentic_packets():
    crypto = CryptoAttribute.generate()
    receiver = SrtpContext(crypto, sending=False)
    sender = SrtpContext(crypto, sending=True)
    forger = SrtpContext(CryptoAttribute.generate(), sending=True)

    def is_accepted(context, ssrc, sequence=1):
        return bool(receiver.unprotect(context.protect(make_rtp_packet(sequence, 0, bytes(160), ssrc=ssrc))))

    assert not any(is_accepted(forger, 1000 + ssrc) for ssrc in range(MAX_SSRC_COUNT))
    assert all(is_accepted(sender, ssrc) for ssrc in range(MAX_SSRC_COUNT))
    assert not is_accepted(sender, MAX_SSRC_COUNT)
    assert is_accepted(sender, 0, sequence=2)


@pytest.mark.parametrize("keeps_counter", [True, False])
@pytest.mark.parametrize(
    "last_index", [0, 40_000, ROLLOVER - 1, ROLLOVER, ROLLOVER + 40_000, 6 * ROLLOVER + 7]
)
def test_rekeyed_source_may_keep_or_reset_rollover_counter(last_index, keeps_counter):
    context = create_context_at_index(last_index)
    index = last_index
    for _ in range(2):
        context, crypto = rekey_context(context)
        first_index = index + 1 if keeps_counter else (index + 1) % ROLLOVER
        assert not is_packet_accepted(context, CryptoAttribute.generate(), first_index), "forgery accepted"
        for index in (first_index, first_index + 1, first_index + 20_000):
            assert is_packet_accepted(context, crypto, index)
            assert not is_packet_accepted(context, crypto, index), "replay accepted"


@pytest.mark.parametrize("indices", [(ROLLOVER + 11, 12), (11, ROLLOVER + 12)])
def test_first_packet_after_rekeying_fixes_rollover_counter(indices):
    context, crypto = rekey_context(create_context_at_index(ROLLOVER + 10))

    assert [is_packet_accepted(context, crypto, index) for index in indices] == [True, False]


def test_rollover_counter_survives_unused_key_with_second_ssrc():
    unused_context, _ = rekey_context(create_context_at_index(ROLLOVER + 10))
    context, crypto = rekey_context(unused_context)

    assert is_packet_accepted(context, crypto, 5, ssrc=9)
    assert is_packet_accepted(context, crypto, ROLLOVER + 11)


def test_rollover_counter_beyond_max_call_length_is_not_carried():
    context, crypto = rekey_context(create_context_at_index(8 * ROLLOVER))

    assert not is_packet_accepted(context, crypto, 8 * ROLLOVER + 1)
    assert is_packet_accepted(context, crypto, 1)


@pytest.mark.parametrize("keeps_counter", [True, False])
async def test_call_rekeyed_after_rollover_keeps_receiving_audio(keeps_counter):
    async def negotiate_key():
        crypto = CryptoAttribute.generate()
        await peer.complete_invite(f"RTP/SAVP 0\r\na=crypto:{crypto}")
        return crypto

    async def assert_tone_received(crypto, frequency_hz, first_index):
        audio = ENCODERS[Codec.PCMU](make_tone(frequency_hz, 0.4))
        for frame_index in range(20):
            frame = audio[160 * frame_index : 160 * (frame_index + 1)]
            peer.send_rtp(protect_packet(crypto, first_index + frame_index, frame))
        await async_wait_until(lambda: measure_tone_seconds(frequency_hz, callee.audio) > 0.3, 60)

    callees = CallCollector()
    async with TelephonyServer(make_telephony_settings(), callees) as server:
        with UdpSipPeer(server.sip_address) as peer:
            first_crypto = await negotiate_key()
            callee = await callees.wait_for_call()
            await assert_tone_received(first_crypto, 500, ROLLOVER - 10)

            await assert_tone_received(await negotiate_key(), 1000, ROLLOVER + 10 if keeps_counter else 10)
