"""Verifies recorded speakers through a UDP relay, with and without SIP and RTP packet loss and jitter.

    python -m benchmarks.lossy_calls CORPORA [--calls 100] [--loss 0.05] [--jitter 0.06]

Each call has one password, so that a retry cannot mask a failure. The `fsdd` speakers have few recordings,
so each round of calls starts from a copy of the store that has no replay fingerprints of earlier rounds.
"""

import argparse
import asyncio
import random
import re
import shutil
import socket
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from itertools import cycle, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import uvloop
from threadpoolctl import threadpool_limits

from ivrasv.common.net import HostPort
from ivrasv.kernels.g711 import encode_ulaw
from ivrasv.outcome import Result
from ivrasv.softphone.caller import SimulatedCaller
from ivrasv.softphone.client import SipClient
from ivrasv.softphone.voice import RecordedVoice
from ivrasv.speech.answer import Answer
from ivrasv.speech.pack import LanguagePack
from ivrasv.speech.vocabulary import UnitSequence
from ivrasv.voice.verifier import Verifier
from tests.support.call_harness import run_daemon
from tests.support.clips import load_prompt_templates
from tests.support.daemon_process import start_daemon_process
from tests.support.rtp_streams import make_rtp_stream, receive_packets

SPEAKERS = ("george", "jackson", "lucas", "nicolas", "theo", "yweweler")
NO_RESULT = "no result"
INCOMPLETE_REASONS = {"hung-up", "timed-out", "unavailable", "internal-error", "no-speech", NO_RESULT}
CALLS_PER_SPEAKER = 4  # A fifth concurrent call would lock the account.
DAEMON_SETTINGS = "[verification]\nmax_passwords = 1\nadapt = false"

_AUDIO_PORT = re.compile(rb"(?<=m=audio )\d+")
_CONTACT_PORT = re.compile(rb"(Contact: <sip:\w+@127.0.0.1:)(\d+)")


class NetworkImpairment(NamedTuple):
    loss_rate: float
    jitter_seconds: float


NO_IMPAIRMENT = NetworkImpairment(0, 0)


class LossyRelay(ExitStack):
    """Relays UDP between two loopback endpoints, and rewrites SIP and SDP so that they address the relay."""

    def __init__(self, impairment: NetworkImpairment) -> None:
        super().__init__()
        self._impairment = impairment
        self._loop = asyncio.get_running_loop()
        self._proxy_sockets: dict[int, socket.socket] = {}
        self.packet_counts: Counter[str] = Counter()

    def get_proxy_port(self, port: int, rewrite: Callable[[bytes], bytes] = bytes) -> int:
        """Return the relay's port that forwards to `port`, binding it on first use."""
        if port not in self._proxy_sockets:
            proxy_socket = self.enter_context(socket.socket(type=socket.SOCK_DGRAM))
            proxy_socket.bind(("127.0.0.1", 0))
            self._proxy_sockets[port] = proxy_socket
            self._loop.add_reader(proxy_socket, self._forward_packet, proxy_socket, port, rewrite)
            self.callback(self._loop.remove_reader, proxy_socket)
        return self._proxy_sockets[port].getsockname()[1]

    def rewrite_sip(self, message: bytes) -> bytes:
        """Substitute proxy ports. Ephemeral ports all have five digits, so Content-Length stays valid."""
        message = _AUDIO_PORT.sub(lambda match: b"%d" % self.get_proxy_port(int(match[0])), message)
        return _CONTACT_PORT.sub(
            lambda match: match[1] + b"%d" % self.get_proxy_port(int(match[2]), self.rewrite_sip), message
        )

    def _forward_packet(
        self, proxy_socket: socket.socket, port: int, rewrite: Callable[[bytes], bytes]
    ) -> None:
        packet, (_, source_port) = proxy_socket.recvfrom(4096)
        self.get_proxy_port(source_port, rewrite)
        protocol = "SIP" if rewrite == self.rewrite_sip else "RTP"
        is_lost = random.random() < self._impairment.loss_rate
        self.packet_counts[f"{protocol} {'dropped' if is_lost else 'relayed'}"] += 1
        if not is_lost:
            delay_seconds = random.uniform(0, self._impairment.jitter_seconds)
            self._loop.call_later(
                delay_seconds, _send_packet, self._proxy_sockets[source_port], rewrite(packet), port
            )


def _send_packet(udp_socket: socket.socket, packet: bytes, port: int) -> None:
    if udp_socket.fileno() >= 0:
        udp_socket.sendto(packet, ("127.0.0.1", port))


def load_voices(corpora_directory: Path) -> dict[str, RecordedVoice]:
    digits = LanguagePack.load().get_vocabulary("digits")
    return {name: RecordedVoice.load(corpora_directory / "fsdd", digits, f"fsdd-{name}") for name in SPEAKERS}


async def enrol_voices(data_directory: Path, voices: dict[str, RecordedVoice]) -> None:
    async with run_daemon(data_directory) as harness:
        for account_id, voice in voices.items():
            await harness.enrol_voice(account_id, voice)


async def run_call_round(
    daemon_address: HostPort, voices: dict[str, RecordedVoice], call_count: int, impairment: NetworkImpairment
) -> Counter[str]:
    """Place concurrent calls, and return the counts of their reasons and of the relay's packets."""
    callers = [(account_id, voice.skip_enrolment_recordings()) for account_id, voice in voices.items()]
    with LossyRelay(impairment) as relay:
        relay_address = HostPort("127.0.0.1", relay.get_proxy_port(daemon_address.port, relay.rewrite_sip))
        async with SipClient(relay_address) as client:
            calls = [
                client.place_call(
                    account_id,
                    SimulatedCaller(load_prompt_templates(), voice.render_text),
                    caller_id=account_id,
                )
                for account_id, voice in (callers * CALLS_PER_SPEAKER)[:call_count]
            ]
            outcomes = [transcript.outcome for transcript in await asyncio.gather(*calls)]
    return (
        Counter(str(outcome.reason) if outcome else NO_RESULT for outcome in outcomes) + relay.packet_counts
    )


def measure_calls(
    data_directory: Path, voices: dict[str, RecordedVoice], call_count: int, impairment: NetworkImpairment
) -> bool:
    """Print the calls' outcomes, and return whether every call completed."""
    counts: Counter[str] = Counter()
    calls_per_round = len(voices) * CALLS_PER_SPEAKER
    for placed_count in range(0, call_count, calls_per_round):
        round_size = min(calls_per_round, call_count - placed_count)
        with tempfile.TemporaryDirectory() as directory:
            shutil.copytree(data_directory, Path(directory, "data"))
            with start_daemon_process(Path(directory), DAEMON_SETTINGS) as daemon:
                counts += uvloop.run(run_call_round(daemon.sip_address, voices, round_size, impairment))
    incomplete_count = sum(counts[reason] for reason in INCOMPLETE_REASONS)
    print(
        f"{impairment.loss_rate:.0%} loss, {1000 * impairment.jitter_seconds:.0f} ms jitter: "
        f"{call_count - incomplete_count} of {call_count} calls completed, "
        f"{1 - counts['ok'] / call_count:.1%} not accepted\n    {dict(sorted(counts.items()))}"
    )
    return incomplete_count == 0


def receive_answers(
    verifier: Verifier, voice: RecordedVoice, text: UnitSequence, *impairments: NetworkImpairment
) -> list[Answer]:
    """Pass one rendering of `text` through the RTP receiver under each of `impairments`."""
    noise = np.random.default_rng(0).normal(0, 3e-4, 4000).astype(np.float32)
    packets = make_rtp_stream(encode_ulaw(np.concatenate([noise, voice.render_text(text), noise])))
    answers = []
    for loss_rate, jitter_seconds in impairments:
        arrivals = [
            (send_time + random.uniform(0, jitter_seconds), packet)
            for send_time, packet in packets
            if random.random() >= loss_rate
        ]
        samples, _ = receive_packets(arrivals, seconds=packets[-1][0] + 0.3)
        answers.append(verifier.segmenter.segment_audio(samples, text))
    return answers


def compare_paired_answers(
    voices: dict[str, RecordedVoice], impairment: NetworkImpairment, answer_count: int
) -> None:
    """Score the same answers with and without loss, since random passwords vary more than its effect."""
    verifier = Verifier.load()
    enrolments = [
        [
            receive_answers(verifier, voice, text, NO_IMPAIRMENT)[0]
            for text in verifier.generate_enrolment_texts()
        ]
        for voice in voices.values()
    ]
    cohort = verifier.build_cohort(
        [verifier.enrol(answers, verifier.build_cohort([])) for answers in enrolments]
    )
    members = [
        (voice.skip_enrolment_recordings(), verifier.enrol(answers, cohort))
        for voice, answers in zip(voices.values(), enrolments, strict=True)
    ]
    rejections = []
    for voice, model in islice(cycle(members), answer_count):
        password = verifier.generate_password(model.ranking, [])
        answers = receive_answers(verifier, voice, password, NO_IMPAIRMENT, impairment)
        decisions = [
            verifier.decide([verifier.score(answer, model, cohort)], is_last=True) for answer in answers
        ]
        rejections.append([decision.result is not Result.ACCEPT for decision in decisions])
    clean_percent, lossy_percent = 100 * np.array(rejections).T
    differences = lossy_percent - clean_percent
    half_interval = 1.96 * differences.std() / answer_count**0.5
    print(
        f"The same {answer_count} answers through the RTP receiver: "
        f"{clean_percent.mean():.1f}% not accepted, "
        f"{lossy_percent.mean():.1f}% with loss, {differences.mean():+.1f} ± {half_interval:.1f} points"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpora", type=Path)
    parser.add_argument("--calls", type=int, default=100)
    parser.add_argument("--answers", type=int, default=2000, help="the number of paired answers")
    parser.add_argument("--loss", type=float, default=0.05)
    parser.add_argument("--jitter", type=float, default=0.06, help="the maximum delay in seconds")
    arguments = parser.parse_args()
    impairment = NetworkImpairment(arguments.loss, arguments.jitter)
    compare_paired_answers(load_voices(arguments.corpora), impairment, arguments.answers)
    voices = load_voices(arguments.corpora)
    with tempfile.TemporaryDirectory() as directory:
        data_directory = Path(directory, "data")
        uvloop.run(enrol_voices(data_directory, voices))
        completed = [
            measure_calls(data_directory, voices, arguments.calls, condition)
            for condition in (NO_IMPAIRMENT, impairment)
        ]
    sys.exit(not all(completed))


if __name__ == "__main__":
    with threadpool_limits(1):
        main()
