"""Plots latency against the number of concurrent calls."""

from collections.abc import Mapping
from pathlib import Path

from matplotlib.figure import Figure

from ivrasv.loadtest.runner import LoadTestResult


def plot_latency(results: Mapping[int, LoadTestResult], output_path: Path) -> None:
    call_counts = sorted(results)
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    verdict_axes, packet_axes = figure.subplots(1, 2)
    for index, label in enumerate(("median", "99th percentile")):
        verdict_axes.plot(
            call_counts, [results[count].verdict_ms[index] for count in call_counts], "o-", label=label
        )
    send_delays_ms = [results[count].send_delay_ms for count in call_counts]
    packet_axes.plot(call_counts, send_delays_ms, "o-", color="C1", label="99th percentile")
    for axes, title in (verdict_axes, "Last digit to verdict, ms"), (packet_axes, "Packet send delay, ms"):
        axes.set(title=title, xlabel="Concurrent calls on one core", xticks=call_counts)
        axes.set_ylim(0, 1.15 * axes.get_ylim()[1])
        axes.grid(alpha=0.3)
        axes.legend()
    figure.savefig(output_path, dpi=100)
