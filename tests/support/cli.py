"""Runs the `ivrasv` command in a subprocess."""

import subprocess

from tests.support.daemon_process import IVRASV_COMMAND

COMMAND_TIMEOUT_SECONDS = 300


def run_cli(*arguments, status=0, **options):
    """Run the command, check that it exits with `status`, and return its stdout followed by its stderr."""
    process = subprocess.run(
        [*IVRASV_COMMAND, *arguments],
        capture_output=True,
        text=True,
        timeout=COMMAND_TIMEOUT_SECONDS,
        **options,
    )
    output = process.stdout + process.stderr
    assert process.returncode == status, output
    assert "Traceback" not in process.stderr
    return output
