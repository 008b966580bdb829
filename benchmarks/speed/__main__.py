"""python -m benchmarks.speed VOICES RECIPE [--parts PART ...]. Linux only.

RECIPE is a `large` recipe that names CAM++.
"""

import argparse
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import uvloop
from threadpoolctl import threadpool_limits

from benchmarks.speed.baseline import measure_baseline
from benchmarks.speed.chart import plot_latency
from benchmarks.speed.offline_parity import FROZEN_MODEL_SETTINGS, RecordingSpeaker, compare_with_offline
from benchmarks.speed.seed_accounts import add_idle_accounts
from benchmarks.transport import BARE_RTP, measure_route
from ivrasv.cli.load import format_result
from ivrasv.common.progress import no_progress
from ivrasv.loadtest.environment import LoadTestEnvironment, create_environment
from ivrasv.loadtest.runner import LoadTestResult, run_load_test
from ivrasv.loadtest.speakers import create_speakers, load_voices
from ivrasv.softphone.voice import RecordedVoice
from tests.support.daemon_process import start_redis_server

RATED_CALL_COUNT = 300
BASELINE_CALL_COUNT = 100  # the most that the baseline carries on one core
LARGE_STORE_ACCOUNT_COUNT = 100_000
MEMORY_SAMPLES_PER_MINUTE = 12
PARTS = ("baseline", "levels", "large-store", "overload", "parity")


@contextmanager
def create_redis_environment(
    max_calls: int, settings: Mapping[str, Any] = {}
) -> Iterator[LoadTestEnvironment]:
    with (
        tempfile.TemporaryDirectory() as directory,
        start_redis_server(Path(directory)) as redis_url,
        create_environment(
            {"telephony.max_calls": max_calls, "store.redis_url": redis_url, **settings}
        ) as environment,
    ):
        yield environment


def print_result(title: str, result: LoadTestResult) -> None:
    print(f"\n{title}: {format_result(result)}")
    memory_mb = result.memory_mb[::MEMORY_SAMPLES_PER_MINUTE]
    print("Memory each minute, MB:", *(f"{megabytes:.0f}" for megabytes in memory_mb), flush=True)


def measure_load(
    voices: list[RecordedVoice],
    call_count: int,
    max_calls: int,
    duration_seconds: float,
    idle_account_count: int = 0,
) -> LoadTestResult:
    with create_redis_environment(max_calls) as environment:
        if idle_account_count:
            add_idle_accounts(environment, voices, idle_account_count)
        return run_load_test(environment, *create_speakers(voices, call_count), duration_seconds, no_progress)


def run_baseline(voices: list[RecordedVoice], recipe_path: Path, duration_seconds: float) -> None:
    for call_count in BASELINE_CALL_COUNT, RATED_CALL_COUNT:
        cost_ms = measure_route(BARE_RTP, call_count, 10)
        print(f"Bare RTP, {call_count} concurrent calls, CPU per call-second: {cost_ms:.2f} ms")
    speakers, _ = create_speakers(voices, BASELINE_CALL_COUNT)
    summary = uvloop.run(measure_baseline(speakers, recipe_path, duration_seconds))
    print(f"\npyVoIP and CAM++, {BASELINE_CALL_COUNT} concurrent calls: {summary}", flush=True)


def run_levels(voices: list[RecordedVoice], arguments: argparse.Namespace) -> None:
    results = {}
    for call_count in arguments.calls:
        duration_seconds = arguments.soak if call_count == RATED_CALL_COUNT else arguments.seconds
        # A call that has just ended may still count toward the limit when its caller dials again.
        max_calls = 2 * call_count
        results[call_count] = measure_load(voices, call_count, max_calls, duration_seconds)
        print_result(f"{call_count} concurrent calls for {duration_seconds:g} s", results[call_count])
        if call_count == BASELINE_CALL_COUNT and "large-store" in arguments.parts:
            idle_account_count = LARGE_STORE_ACCOUNT_COUNT - call_count
            result = measure_load(voices, call_count, max_calls, duration_seconds, idle_account_count)
            print_result(f"The same, with {LARGE_STORE_ACCOUNT_COUNT:,} accounts", result)
    if len(results) > 1:
        plot_latency(results, arguments.chart)


def run_parity(voices: list[RecordedVoice], duration_seconds: float) -> None:
    speakers = [RecordingSpeaker(voices, index) for index in range(RATED_CALL_COUNT)]
    with create_redis_environment(2 * RATED_CALL_COUNT, FROZEN_MODEL_SETTINGS) as environment:
        result = run_load_test(environment, speakers, iter(()), duration_seconds, no_progress)
        print_result(f"{RATED_CALL_COUNT} concurrent calls, with frozen models", result)
        print(compare_with_offline(environment.service, speakers))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("voices", type=Path)
    parser.add_argument("recipe", type=Path)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument(
        "--calls", type=int, nargs="+", default=[BASELINE_CALL_COUNT, 200, RATED_CALL_COUNT, 400]
    )
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument(
        "--soak", type=float, default=600, help=f"seconds to sustain {RATED_CALL_COUNT} calls"
    )
    parser.add_argument("--chart", type=Path, default=Path("docs/performance.png"))
    arguments = parser.parse_args()
    voices = load_voices(arguments.voices)
    if "baseline" in arguments.parts:
        run_baseline(voices, arguments.recipe, arguments.seconds)
    if "levels" in arguments.parts:
        run_levels(voices, arguments)
    if "overload" in arguments.parts:
        result = measure_load(voices, 2 * RATED_CALL_COUNT, RATED_CALL_COUNT, arguments.seconds)
        print_result(f"{2 * RATED_CALL_COUNT} callers, with a limit of {RATED_CALL_COUNT} calls", result)
    if "parity" in arguments.parts:
        run_parity(voices, arguments.seconds)


if __name__ == "__main__":
    with threadpool_limits(1):
        main()
