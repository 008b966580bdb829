"""Measures the CPU cost of calls with no dialog on each route, against bare RTP on uvloop. Linux only.

    python -m benchmarks.transport [--calls 30 300] [--seconds 10]

The server is a process pinned to its own core, and the result is its CPU time. Both ends send noise at
speech level, so that in-band DTMF detection runs on every frame.
"""

import argparse
import asyncio
import multiprocessing
import struct
import tempfile
import uuid
from collections.abc import Callable
from contextlib import AsyncExitStack, closing
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np
import uvloop

from benchmarks.processes import read_cpu_seconds
from ivrasv.common.net import HostPort
from ivrasv.loadtest.runner import pin_to_core
from ivrasv.speech.audio import RATE
from ivrasv.telephony.asterisk.audiosocket import TYPE_AUDIO, TYPE_UUID, pack_message
from ivrasv.telephony.clip import FRAME_SAMPLES, FRAME_SECONDS, AudioClip, Codec
from ivrasv.telephony.server import TelephonyServer
from ivrasv.telephony.settings import TelephonySettings
from tests.support.certificates import write_self_signed_certificate

BARE_RTP, SIP, TLS, AUDIOSOCKET = "bare RTP", "SIP and RTP", "TLS and SRTP", "AudioSocket"
ROUTES = (BARE_RTP, SIP, TLS, AUDIOSOCKET)
RTP_HEADER = struct.Struct("!BBHII")
MAX_DURATION_SECONDS = 600
WARM_UP_SECONDS = 2
NOISE_CLIP = AudioClip(np.random.default_rng(0).normal(0, 0.05, RATE).astype(np.float32))  # one second
NOISE_CLIPS = [NOISE_CLIP] * MAX_DURATION_SECONDS
EPHEMERAL_ADDRESS = "127.0.0.1:0"


async def send_periodically(send_frames: Callable[[int], object]) -> None:
    """Call `send_frames` with the frame index, once per frame."""
    loop = asyncio.get_running_loop()
    start_time = loop.time()
    for frame_index in range(round(MAX_DURATION_SECONDS / FRAME_SECONDS)):
        send_frames(frame_index)
        await asyncio.sleep(start_time + (frame_index + 1) * FRAME_SECONDS - loop.time())


class RawRtpProtocol(asyncio.DatagramProtocol):
    def datagram_received(self, data: bytes, _: object) -> None:
        self.header = RTP_HEADER.unpack_from(data)
        self.payload = data[RTP_HEADER.size :]


async def run_bare_rtp(call_count: int, pipe: Connection) -> None:
    """Exchange addresses over `pipe`, and then only send and parse RTP packets, on a single timer."""
    loop = asyncio.get_running_loop()
    payload = bytes(FRAME_SAMPLES)
    transports = [
        (await loop.create_datagram_endpoint(RawRtpProtocol, ("127.0.0.1", 0)))[0] for _ in range(call_count)
    ]
    pipe.send([transport.get_extra_info("sockname") for transport in transports])
    streams = list(zip(transports, pipe.recv(), strict=True))

    def send_frames(frame_index: int) -> None:
        for transport, peer in streams:
            transport.sendto(
                RTP_HEADER.pack(0x80, 0, frame_index, FRAME_SAMPLES * frame_index, 1) + payload, peer
            )

    try:
        await send_periodically(send_frames)
    finally:
        for transport in transports:
            transport.close()


async def answer_calls(call_count: int, pipe: Connection, certificate_path: Path) -> None:
    sip_settings = {
        "listen": EPHEMERAL_ADDRESS,
        "listen_tls": EPHEMERAL_ADDRESS,
        "certificate": certificate_path,
    }
    settings = TelephonySettings.model_validate(
        {"sip": sip_settings, "asterisk": {"audiosocket": EPHEMERAL_ADDRESS}, "max_calls": call_count}
    )
    async with TelephonyServer(settings, lambda leg: leg.play(*NOISE_CLIPS)) as server:
        pipe.send((server.sip_address, server.tls_address, server.audiosocket_address))
        await asyncio.sleep(MAX_DURATION_SECONDS)


def run_server(route: str, call_count: int, pipe: Connection, certificate_path: Path) -> None:
    if route == BARE_RTP:
        uvloop.run(run_bare_rtp(call_count, pipe))
    else:
        uvloop.run(answer_calls(call_count, pipe, certificate_path))


async def start_audiosocket_calls(address: HostPort, call_count: int, stack: AsyncExitStack) -> None:
    loop = asyncio.get_running_loop()
    message = pack_message(TYPE_AUDIO, NOISE_CLIP.encode(Codec.SLIN)[: 2 * FRAME_SAMPLES])
    transports = [(await loop.create_connection(asyncio.Protocol, *address))[0] for _ in range(call_count)]
    for transport in transports:
        stack.enter_context(closing(transport)).write(pack_message(TYPE_UUID, uuid.uuid4().bytes))

    def send_frames(_: int) -> None:
        for transport in transports:
            transport.write(message)

    stack.callback(asyncio.create_task(send_periodically(send_frames)).cancel)


async def start_calls(
    route: str, call_count: int, pipe: Connection, certificate_path: Path, stack: AsyncExitStack
) -> None:
    """Start `call_count` calls, which last until `stack` closes."""
    if route == BARE_RTP:
        stack.callback(asyncio.create_task(run_bare_rtp(call_count, pipe)).cancel)
        return
    sip_address, tls_address, audiosocket_address = pipe.recv()
    if route == AUDIOSOCKET:
        await start_audiosocket_calls(audiosocket_address, call_count, stack)
        return
    settings = TelephonySettings.model_validate(
        {"sip": {"listen": EPHEMERAL_ADDRESS, "ca_file": certificate_path}, "max_calls": call_count}
    )
    client = await stack.enter_async_context(TelephonyServer(settings))
    uri = f"sips:1@{tls_address}" if route == TLS else f"sip:1@{sip_address}"
    for _ in range(call_count):
        leg = await client.dial(uri, srtp=route == TLS)
        leg.play(*NOISE_CLIPS)


def measure_route(route: str, call_count: int, duration_seconds: float) -> float:
    """Return the server's CPU time per call-second, in ms."""
    client_pipe, server_pipe = multiprocessing.Pipe()

    async def measure_cpu_seconds(pid: int) -> float:
        async with AsyncExitStack() as stack:
            await start_calls(route, call_count, client_pipe, certificate_path, stack)
            await asyncio.sleep(WARM_UP_SECONDS)
            pin_to_core(pid)
            start_cpu_seconds = read_cpu_seconds(pid)
            await asyncio.sleep(duration_seconds)
            return read_cpu_seconds(pid) - start_cpu_seconds

    with tempfile.TemporaryDirectory() as directory:
        certificate_path = write_self_signed_certificate(Path(directory, "tls.pem"))
        process = multiprocessing.get_context("spawn").Process(
            target=run_server, args=(route, call_count, server_pipe, certificate_path)
        )
        process.start()
        try:
            assert process.pid
            return 1000 * uvloop.run(measure_cpu_seconds(process.pid)) / (call_count * duration_seconds)
        finally:
            process.kill()
            process.join()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, nargs="+", default=[30, 300])
    parser.add_argument("--seconds", type=float, default=10)
    arguments = parser.parse_args()
    print("| CPU per call-second |", *(f"{call_count} calls |" for call_count in arguments.calls))
    for route in ROUTES:
        costs_ms = [measure_route(route, call_count, arguments.seconds) for call_count in arguments.calls]
        print(f"| {route} |", *(f"{cost_ms:.2f} ms |" for cost_ms in costs_ms))


if __name__ == "__main__":
    main()
