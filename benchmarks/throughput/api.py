"""Measures the HTTP API with sequential requests on one connection. CPU time and memory are the daemon's."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import httpx

from benchmarks.processes import read_cpu_seconds, start_daemon
from benchmarks.throughput.commands import get_enrolled_store, list_enrolled_accounts
from benchmarks.throughput.inputs import FIRST_ACCOUNT_ID, SEQUENCES_PER_SPEAKER, InputGenerator, encode_wav
from benchmarks.throughput.resource_usage import ENVIRONMENT, JobMeasurement, ProcessProfiler, ResourceUsage


class ApiProfiler:
    def __init__(self, pid: int, client: httpx.Client) -> None:
        self._pid = pid
        self._client = client
        self._response_seconds = 0.0

    def send_request(self, method: str, path: str, **options: Any) -> Any:
        response = self._client.request(method, path, **options).raise_for_status()
        self._response_seconds += response.elapsed.total_seconds()
        return response.json()

    def measure_job(
        self, name: str, item_count: int, item_name: str, process_item: Callable[[int], object]
    ) -> JobMeasurement:
        """Call `process_item` with each index. Wall time counts only the response times."""
        self._response_seconds = 0.0
        start_cpu_seconds = read_cpu_seconds(self._pid)
        for index in range(item_count):
            process_item(index)
        cpu_seconds = read_cpu_seconds(self._pid) - start_cpu_seconds
        peak_memory_kb = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{self._pid}/status").read_text())
        assert peak_memory_kb
        usage = ResourceUsage(self._response_seconds, cpu_seconds, int(peak_memory_kb[1]) / 1024)
        return JobMeasurement(name, item_count, item_name, usage)


def measure_api(inputs: InputGenerator, profiler: ProcessProfiler, scale: int) -> Iterator[JobMeasurement]:
    """Measure each kind of request. Both the store and the number of requests grow with `scale`."""
    data_directory = get_enrolled_store(inputs, profiler, scale)
    account_ids = list_enrolled_accounts(profiler, data_directory)
    token = profiler.run_command("tokens", "add", "benchmark", "--role", "admin", "--data", data_directory)
    headers = {"Authorization": f"Bearer {token}"}
    with (
        start_daemon(data_directory, ENVIRONMENT) as (origin, pid),
        httpx.Client(base_url=f"{origin}/v1/", headers=headers, trust_env=False, timeout=60) as client,
    ):
        api = ApiProfiler(pid, client)

        def answer_challenge(index: int) -> None:
            account_id = account_ids[index % len(account_ids)]
            challenge = api.send_request(
                "POST", "challenges", json={"accounts": [account_id], "caller": account_id}
            )
            speaker_index = int(account_id) - FIRST_ACCOUNT_ID
            speech = inputs.render_text(speaker_index, challenge["password"], SEQUENCES_PER_SPEAKER + index)
            outcome = api.send_request(
                "POST", f"challenges/{challenge['token']}/answer", content=encode_wav(speech)
            )
            # A reused recording may be rejected as a replay, but only after it has been scored.
            assert outcome["result"] != "error", outcome

        def create_ticket(index: int) -> None:
            ticket = api.send_request(
                "POST", "tickets", json={"accounts": [account_ids[index % len(account_ids)]]}
            )
            api.send_request("GET", f"tickets/{ticket['token']}")

        def add_account(index: int) -> None:
            api.send_request("POST", "accounts", json={"id": f"new-{index}"})
            api.send_request("POST", f"accounts/new-{index}/code")

        def get_account(index: int) -> None:
            account_id = account_ids[index % len(account_ids)]
            api.send_request("GET", f"accounts/{account_id}")
            api.send_request("GET", "calls", params={"account": account_id, "limit": 2})

        def get_page(index: int) -> None:
            api.send_request("GET", "calls" if index % 2 else "accounts", params={"limit": 100})

        yield api.measure_job("API: a challenge and its answer", 60 * scale, "uploads", answer_challenge)
        yield api.measure_job("API: a ticket and its outcome", 100 * scale, "tickets", create_ticket)
        yield api.measure_job("API: a new account and its code", 100 * scale, "accounts", add_account)
        yield api.measure_job("API: an account and its last calls", 100 * scale, "look-ups", get_account)
        yield api.measure_job("API: 100 accounts or calls", 20 * scale, "pages", get_page)
