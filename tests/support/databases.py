"""Fixtures for stores: real PostgreSQL and Redis servers on Unix sockets, and an adjustable clock."""

import os
import shutil
import signal
import subprocess
import tempfile
import time
from contextlib import ExitStack, closing
from pathlib import Path

import psycopg
import pytest
import redis

from ivrasv.common.limits import SECONDS_PER_DAY
from ivrasv.services.admin import AdminServices
from ivrasv.services.settings import CurrentSettings, ServiceSettings
from ivrasv.store import accounts, cohorts, enrolments, speaker_models
from ivrasv.store.enrolments import Consent, Mode
from ivrasv.store.settings import StoreSettings
from ivrasv.store.store import Store
from tests.support.waiting import wait_until

STUB_COHORT_SIZE = 3


class FakeClock:
    """A clock that advances by one millisecond per reading, and otherwise only by `advance`."""

    def __init__(self):
        self.now = time.time()

    def __call__(self):
        self.now += 0.001
        return self.now

    def advance(self, seconds=0, days=0):
        self.now += seconds + days * SECONDS_PER_DAY


class RedisServer:
    def __init__(self, program, directory):
        socket_path = directory / "redis"
        self.url = f"unix://{socket_path}"
        self.client = redis.Redis.from_url(self.url)
        self._command = [
            program,
            "--port",
            "0",
            "--unixsocket",
            socket_path,
            "--save",
            "",
            "--dir",
            directory,
        ]
        self.start()

    def start(self):
        self.process = subprocess.Popen(self._command, stdout=subprocess.DEVNULL)
        wait_until(self.client.ping, ignored_errors=redis.ConnectionError)

    def stop(self):
        self.process.kill()
        self.process.wait()


class PostgresServer:
    """A new server or, with `primary`, a streaming standby of that one."""

    def __init__(self, bin_directory, directory, primary=None):
        self.bin_directory = bin_directory
        self.directory = directory
        # PostgreSQL does not run as root.
        user = "postgres" if os.geteuid() == 0 else None
        if user:
            shutil.chown(directory, user)
        self._process_options = {
            "user": user,
            "cwd": directory,
            "stdout": subprocess.DEVNULL,
            "stderr": subprocess.DEVNULL,
        }
        command = [bin_directory / "initdb", "-N", "-A", "trust", "-U", "test", "-E", "UTF8", "data"]
        if primary:
            source_options = ["-h", primary.directory, "-U", "test"]
            command = [
                bin_directory / "pg_basebackup",
                "-R",
                "-N",
                "-c",
                "fast",
                "-D",
                "data",
                *source_options,
            ]
        subprocess.run(command, check=True, **self._process_options)
        self.start()

    def create_database(self, name="ivrasv"):
        """Create an empty database, dropping any existing one of that name, and return its URL."""
        with self.connect() as connection:
            connection.execute(f"DROP DATABASE IF EXISTS {name} WITH (FORCE)")
            connection.execute(f"CREATE DATABASE {name}")
        return f"postgresql://test@/{name}?host={self.directory}"

    def connect(self, name="postgres"):
        return psycopg.connect(host=self.directory, user="test", dbname=name, autocommit=True)

    def start(self):
        command = [self.bin_directory / "postgres", "-D", "data", "-F", "-h", "", "-k", self.directory]
        self.process = subprocess.Popen(command, **self._process_options)
        wait_until(self.connect, ignored_errors=psycopg.OperationalError).close()

    def stop(self):
        self.process.send_signal(signal.SIGINT)
        self.process.wait()


def read_store_files(data_directory):
    """Return the concatenated bytes of the SQLite database, its write-ahead log and its shared memory."""
    return b"".join(path.read_bytes() for path in data_directory.glob("ivrasv.db*"))


def make_admin_services(store):
    return AdminServices(store, CurrentSettings(ServiceSettings()))


@pytest.fixture
def redis_server(program, monkeypatch):
    # On a loaded host, a slow reply must not count as a server failure.
    monkeypatch.setattr("ivrasv.store.redis_client.TIMEOUT_SECONDS", 10)
    with tempfile.TemporaryDirectory() as directory:
        server = RedisServer(program("redis-server"), Path(directory))
        yield server
        server.stop()


@pytest.fixture(scope="session")
def postgresql(program):
    debian_initdb_paths = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
    initdb_path = debian_initdb_paths[-1] if debian_initdb_paths else Path(program("initdb"))
    with tempfile.TemporaryDirectory(dir="/dev/shm" if Path("/dev/shm").is_dir() else None) as directory:
        server = PostgresServer(initdb_path.parent, directory)
        yield server
        server.stop()


@pytest.fixture(params=["sqlite", pytest.param("postgresql", marks=pytest.mark.slow)])
def database_url(request):
    """The value of `store.url` for each database, which is None for SQLite."""
    return request.getfixturevalue("postgresql").create_database() if request.param == "postgresql" else None


@pytest.fixture
def clock():
    return FakeClock()


@pytest.fixture
def open_store(tmp_path, clock):
    """A function that opens the store in `tmp_path` with the given StoreSettings fields."""
    with ExitStack() as open_stores:
        yield lambda **settings: open_stores.enter_context(
            closing(Store(tmp_path, StoreSettings(**settings), clock=clock))
        )


@pytest.fixture
def store(open_store, database_url):
    return open_store(url=database_url)


@pytest.fixture
def admin(store):
    return make_admin_services(store)


@pytest.fixture
def enrol_stub_account():
    """A function that stores and returns an enrolled account, whose audio and model are both `blob`."""

    def enrol_account(store, account_id, blob=b"voice"):
        with store.write_transaction() as tx:
            account = accounts.create_account(tx, account_id)
            enrolments.save_enrolment(tx, account, Mode.FIRST, Consent("call", 0, "notice", "me"), blob)
            speaker_models.replace_models(tx, account, "v1", blob)
            accounts.update_account(tx, account, vocabulary="en/digits", used_at=tx.now)
            cohorts.set_cohort_size(tx, "en/digits", STUB_COHORT_SIZE)
            cohorts.bump_version_if_affected(tx, "en/digits", account.subject)
            return accounts.find_account(tx, account_id)

    return enrol_account
