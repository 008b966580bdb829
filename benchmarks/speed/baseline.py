"""Sustains concurrent calls to the baseline server, and measures its CPU time."""

import asyncio
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from benchmarks.processes import read_cpu_seconds
from ivrasv.common.net import HostPort
from ivrasv.dialog.prompts import PROMPTS_DIRECTORY, PromptSet
from ivrasv.errors import CallError
from ivrasv.loadtest.runner import pin_to_core
from ivrasv.loadtest.speakers import SimulatedSpeaker
from ivrasv.loadtest.traffic import RAMP_SECONDS
from ivrasv.softphone.caller import CallTranscript, SimulatedCaller
from ivrasv.softphone.client import SipClient
from ivrasv.softphone.prompt_detector import PromptTemplates
from ivrasv.speech.pack import LanguagePack


async def measure_baseline(
    speakers: Sequence[SimulatedSpeaker], recipe_path: Path, duration_seconds: float
) -> str:
    """Keep one call per speaker in progress for `duration_seconds`, and return a summary."""
    with socket.socket(type=socket.SOCK_DGRAM) as port_probe:
        port_probe.bind(("127.0.0.1", 0))
        server_address = HostPort(*port_probe.getsockname())
    templates = PromptTemplates(PromptSet.load(LanguagePack.load().directory / PROMPTS_DIRECTORY))
    transcripts: list[CallTranscript] = []

    async def call_repeatedly(speaker: SimulatedSpeaker, delay_seconds: float, deadline: float) -> None:
        await asyncio.sleep(delay_seconds)
        while time.monotonic() < deadline:
            try:
                transcripts.append(
                    await client.place_call(speaker.account, SimulatedCaller(templates, speaker.render_text))
                )
            except CallError:
                transcripts.append(CallTranscript())

    async with SipClient(server_address) as client:
        arguments = map(str, (recipe_path, server_address.port, client.address.port))
        command = [sys.executable, "-m", "benchmarks.speed.baseline_server", *arguments]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
            try:
                assert process.stdout
                process.stdout.readline()
                pin_to_core(process.pid)
                start_cpu_seconds = read_cpu_seconds(process.pid)
                deadline = time.monotonic() + duration_seconds
                interval_seconds = RAMP_SECONDS / len(speakers)
                await asyncio.gather(
                    *(
                        call_repeatedly(speaker, index * interval_seconds, deadline)
                        for index, speaker in enumerate(speakers)
                    )
                )
                cpu_seconds = read_cpu_seconds(process.pid) - start_cpu_seconds
            finally:
                process.kill()
    verdict_count = sum(transcript.verdict_delay_seconds is not None for transcript in transcripts)
    call_seconds = sum(transcript.seconds for transcript in transcripts)
    return (
        f"{verdict_count} of {len(transcripts)} calls received a verdict\n"
        f"CPU per call-second: {1000 * cpu_seconds / call_seconds:.2f} ms"
    )
