"""Measures the load that one accepted call with a ticket puts on PostgreSQL and Redis. Linux only.

python -m benchmarks.store_load
"""

import asyncio
import tempfile
from collections import Counter
from pathlib import Path

from sqlalchemy import Engine, event

from ivrasv.softphone.voice import RecordedVoice
from tests.support.call_harness import run_daemon
from tests.support.databases import PostgresServer, RedisServer

# After about fifteen calls the voice reuses its recordings, and is rejected as a replay.
WARM_UP_CALL_COUNT = 2
MEASURED_CALL_COUNT = 10


def read_process_tree_cpu_ms(pid: int) -> float:
    """Return the CPU time of process `pid` and its direct children."""
    child_pids = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    paths = [Path(f"/proc/{process_id}/schedstat") for process_id in (pid, *child_pids)]
    return sum(int(path.read_text().split()[0]) for path in paths) / 1e6


async def measure_store_load(directory: Path, postgresql: PostgresServer, redis: RedisServer) -> None:
    counts: Counter[str] = Counter()

    def read_counters() -> dict[str, float]:
        [wal_bytes] = connection.execute("SELECT pg_current_wal_insert_lsn() - '0/0'").fetchone()
        return {
            **counts,
            "ms of PostgreSQL's CPU": read_process_tree_cpu_ms(postgresql.process.pid),
            "ms of Redis's CPU": read_process_tree_cpu_ms(redis.process.pid),
            "kB of write-ahead log": float(wal_bytes) / 1000,
        }

    event.listen(Engine, "commit", lambda *_: counts.update(["commits"]))
    voice = RecordedVoice.load_bundled("john")
    store_settings = {"url": postgresql.create_database("ivrasv"), "redis_url": redis.url}
    async with run_daemon(directory / "data", store=store_settings) as harness:
        await harness.enrol_voice("1001", voice)
        with postgresql.connect("ivrasv") as connection:
            for index in range(WARM_UP_CALL_COUNT + MEASURED_CALL_COUNT):
                if index == WARM_UP_CALL_COUNT:
                    initial_counters = read_counters()
                ticket = harness.service.tickets.create_ticket("verify", ["1001"])
                await harness.place_call("ticket", voice.render_text, ticket=ticket.token)
                harness.service.tickets.get_outcome(ticket.token)
            for name, total in read_counters().items():
                print(f"{(total - initial_counters[name]) / MEASURED_CALL_COUNT:8.1f} {name}")
            for table in ("calls", "models", "enrolments", "fingerprints"):
                [mean_bytes] = connection.execute(f"SELECT avg(octet_length(sealed)) FROM {table}").fetchone()
                print(f"{mean_bytes / 1000:8.1f} kB encrypted per row of {table}")
    call_events = harness.events[-MEASURED_CALL_COUNT:]
    print(Counter(f"{call['result']}, {len(call['scores'])} passwords" for call in call_events))


def main() -> None:
    with tempfile.TemporaryDirectory() as directory, tempfile.TemporaryDirectory() as cluster_directory:
        bin_directory = sorted(Path("/usr/lib/postgresql").glob("*/bin"))[-1]
        postgresql = PostgresServer(bin_directory, Path(cluster_directory))
        redis = RedisServer("redis-server", Path(directory))
        try:
            asyncio.run(measure_store_load(Path(directory), postgresql, redis))
        finally:
            postgresql.stop()
            redis.stop()


if __name__ == "__main__":
    main()
