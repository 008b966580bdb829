"""Process accounting from /proc, and a daemon subprocess. Linux only."""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

_POLL_INTERVAL_SECONDS = 0.05


def read_cpu_seconds(pid: int) -> float:
    """Return the user and system CPU time of process `pid`, including threads that have exited."""
    user_ticks, system_ticks = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user_ticks) + int(system_ticks)) / os.sysconf("SC_CLK_TCK")


@contextmanager
def start_daemon(
    data_directory: Path, environment: Mapping[str, str] | None = None
) -> Iterator[tuple[str, int]]:
    """Run `ivrasv serve` on ephemeral loopback ports, and yield its HTTP origin and process id."""
    command = [sys.executable, "-m", "ivrasv", "serve", "--data", str(data_directory)]
    command += ["--sip", "127.0.0.1:0", "--http", "127.0.0.1:0"]
    with (
        tempfile.NamedTemporaryFile() as log_file,
        subprocess.Popen(command, stderr=log_file, env=environment) as process,
    ):
        log_path = Path(log_file.name)
        try:
            while not (ready_event := re.search(r'.*"event": ?"ready".*\n', log_path.read_text())):
                if process.poll() is not None:
                    sys.exit(f"The daemon exited with status {process.returncode}: {log_path.read_text()}")
                time.sleep(_POLL_INTERVAL_SECONDS)
            yield f"http://{json.loads(ready_event[0])['http']}", process.pid
        finally:
            process.terminate()
