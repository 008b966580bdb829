import os
import shutil
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests.support.seeding import seed_random, seed_store_keys

pytest_plugins = [
    "tests.support.databases",
    "tests.support.backups",
    "tests.support.file_fixtures",
    "tests.support.certificates",
    "tests.support.call_fixtures",
    "tests.support.container",
    "tests.support.peer_fixtures",
    "tests.support.web",
    "tests.support.services",
]

settings.register_profile(
    "quick",
    derandomize=True,
    deadline=None,
    max_examples=50,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("quick")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """Turn a skip into a failure in CI, which installs every dependency."""
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome = "failed"
    return report


@pytest.fixture(autouse=True)
def _seed_randomness(request):
    with seed_random(), seed_store_keys(request.node.nodeid):
        yield


@pytest.fixture(scope="session")
def program():
    """Return a function that finds an external program on PATH, or skips the test."""
    return lambda name: shutil.which(name) or pytest.skip(f"{name} is not installed")


@pytest.fixture(scope="session")
def corpora():
    directory = Path(os.environ.get("IVRASVTEST_CORPORA", "../shared/corpora")).resolve()
    if not directory.is_dir():
        pytest.skip(f"no corpora in {directory}")
    return directory
