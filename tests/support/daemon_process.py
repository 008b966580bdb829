"""Runs `ivrasv serve` and Redis as subprocesses, and queries a daemon over HTTP."""

import json
import socket
import subprocess
import sys
from contextlib import closing, contextmanager

import httpx
from prometheus_client.parser import text_string_to_metric_families

from ivrasv.common.net import HostPort
from ivrasv.daemon.settings import load_settings
from ivrasv.services.admin import AdminServices
from ivrasv.services.settings import CurrentSettings
from ivrasv.store.store import Store
from tests.support import seeding
from tests.support.waiting import wait_until

IVRASV_COMMAND = [sys.executable, "-P", seeding.__file__]
EPHEMERAL_PORT_FLAGS = ["--sip", "127.0.0.1:0", "--http", "127.0.0.1:0"]


class DaemonSubprocess:
    """A daemon process, observed through its log. The constructor waits for the `ready` event."""

    def __init__(self, process, config_path, log_path):
        self.process = process
        self.config_path = config_path
        self.log_path = log_path
        wait_until(lambda: self.read_events("ready") or process.poll() is not None)
        assert process.poll() is None, log_path.read_text()
        self.addresses = self.read_events("ready")[0]
        self.sip_address = HostPort.parse(self.addresses["sip"])

    def read_events(self, name):
        complete_lines = self.log_path.read_text().split("\n")[:-1]
        events = (json.loads(line) for line in complete_lines if line.startswith("{"))
        return [event for event in events if event["event"] == name]

    def wait_for_call_events(self, count):
        wait_until(lambda: len(self.read_events("call")) >= count)
        return self.read_events("call")

    def issue_enrolment_codes(self, account_ids):
        """Add the accounts to the running daemon's store, and return the code of each."""
        settings = load_settings(self.config_path)
        with closing(Store(settings.data, settings.store)) as store:
            accounts = AdminServices(store, CurrentSettings(settings)).accounts
            for account_id in account_ids:
                accounts.add_account(account_id, actor="test")
            return {
                account_id: accounts.issue_code(account_id, actor="test").code for account_id in account_ids
            }


@contextmanager
def start_daemon_process(directory, toml=""):
    """Yield a daemon on ephemeral ports, with the settings `toml` and its store in `directory`/data."""
    config_path = directory / "ivrasv.toml"
    config_path.write_text(f'data = "data"\n{toml}')
    log_path = directory / "log"
    command = [*IVRASV_COMMAND, "serve", "--config", config_path, *EPHEMERAL_PORT_FLAGS]
    with log_path.open("w") as log_file, subprocess.Popen(command, stderr=log_file) as process:
        try:
            yield DaemonSubprocess(process, config_path, log_path)
        finally:
            process.kill()


@contextmanager
def start_redis_server(directory):
    """Yield the URL of a Redis server on a loopback TCP port."""
    log_path = directory / "redis.log"
    log_path.touch()
    # While the port is bound but not listening, Redis can bind it and no other process is assigned it.
    with socket.socket() as reservation:
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind(("127.0.0.1", 0))
        port = reservation.getsockname()[1]
        options = ["--bind", "127.0.0.1", "--port", str(port), "--save", "", "--logfile", log_path]
        with subprocess.Popen(["redis-server", *options], cwd=directory) as process:
            try:
                wait_until(lambda: "Ready to accept" in log_path.read_text())
                yield f"redis://127.0.0.1:{port}"
            finally:
                process.kill()


def http_get(daemon, path, **options):
    """Send a GET request to `daemon`, which is a `Daemon` or a `DaemonSubprocess`."""
    return httpx.get(f"http://{daemon.addresses['http']}{path}", trust_env=False, timeout=60, **options)


def scrape_metrics(daemon):
    """Return each sample's value, keyed by its name without the prefix, followed by its label values."""
    families = text_string_to_metric_families(http_get(daemon, "/metrics").raise_for_status().text)
    return {
        " ".join([sample.name.removeprefix("ivrasv_"), *sample.labels.values()]): sample.value
        for family in families
        for sample in family.samples
    }
