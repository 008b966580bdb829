"""python -m benchmarks.throughput [PART ...]. Linux only.

Runs each job through the CLI or the HTTP API, at two input sizes, and prints a Markdown table.
"""

import argparse
import tempfile
from pathlib import Path

from threadpoolctl import threadpool_limits

from benchmarks.throughput import api, commands
from benchmarks.throughput.inputs import InputGenerator
from benchmarks.throughput.resource_usage import JobMeasurement, ProcessProfiler

PARTS = {
    "segment": commands.measure_segment,
    "score": commands.measure_score,
    "evaluate": commands.measure_evaluate,
    "train": commands.measure_train,
    "enrol": commands.measure_enrol,
    "backup": commands.measure_backup,
    "api": api.measure_api,
}
SCALES = 1, 10
TABLE_HEADER = "| Job | Input | Wall time | CPU | Peak memory | CPU per item |\n|---|--:|--:|--:|--:|--:|"


def format_row(job: JobMeasurement, show_name: bool) -> str:
    usage = job.usage
    ms_per_item = float(f"{1000 * usage.cpu_seconds / job.item_count:.3g}")
    cells = (
        job.name if show_name else "",
        f"{job.item_count:,} {job.item_name}",
        f"{usage.wall_seconds:.1f} s",
        f"{usage.cpu_seconds:.1f} s",
        f"{usage.peak_memory_mb:,.0f} MB",
        f"{ms_per_item:,g} ms",
    )
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", choices=PARTS, help="Default: all.")
    parser.add_argument("--voices", type=Path, help="As for `ivrasv load`. Default: synthesized voices.")
    parser.add_argument("--keep", type=Path, help="Cache the recordings in this directory between runs.")
    parser.add_argument("--profiles", type=Path, help="Write cProfile output here. It slows the commands.")
    arguments = parser.parse_args()
    print(TABLE_HEADER, flush=True)
    with tempfile.TemporaryDirectory(prefix="ivrasv-throughput-") as directory:
        audio_directory = (arguments.keep or Path(directory, "audio")).absolute()
        inputs = InputGenerator(Path(directory), audio_directory, arguments.voices)
        profiler = ProcessProfiler(Path(directory), arguments.profiles)
        for part in arguments.parts or PARTS:
            jobs_by_scale = [list(PARTS[part](inputs, profiler, scale)) for scale in SCALES]
            for jobs in zip(*jobs_by_scale, strict=True):
                for index, job in enumerate(jobs):
                    print(format_row(job, show_name=index == 0), flush=True)


if __name__ == "__main__":
    with threadpool_limits(1):
        main()
