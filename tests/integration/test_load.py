"""The `ivrasv load` command."""

import json
import subprocess

import pytest

from ivrasv.loadtest.runner import LoadTestResult
from tests.support.daemon_process import IVRASV_COMMAND


@pytest.mark.slow
def test_load_with_four_calls_completes_every_call():
    command = [*IVRASV_COMMAND, "load", "--calls", "4", "--seconds", "2", "--json"]
    process = subprocess.run(command, capture_output=True)
    assert process.returncode == 0, process.stderr
    result = json.loads(process.stdout)
    assert (result["calls"], result["failed"], result["turned_away"]) == (4, 0, 0)
    assert result["cpu_ms_a_call_second"] > 0
    assert len(result["verdict_ms"]) == 2
    assert LoadTestResult.from_dict(result).to_dict() == result


def test_load_with_deployment_variable_fails_without_creating_store(monkeypatch, tmp_path):
    monkeypatch.setenv("IVRASV_DATA", str(tmp_path / "real"))
    process = subprocess.run([*IVRASV_COMMAND, "load", "--calls", "1"], capture_output=True, text=True)
    assert process.returncode == 1
    assert "IVRASV_DATA is set" in process.stderr
    assert not (tmp_path / "real").exists()
