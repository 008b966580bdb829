import itertools
from contextlib import contextmanager

import pytest
from playwright.sync_api import sync_playwright

from ivrasv.voice.verifier import Verifier
from tests.support.chromium import FAKE_DEVICE_FLAG, launch_chromium, open_browser_page
from tests.support.dashboard import run_dashboard
from tests.support.seeding import seed_store_keys
from tests.support.services import format_outcome, load_verifier, run_enrolment
from tests.support.web import reduce_password_hashing_cost

# A lock must outlast the slowest test.
LOCKOUT_SETTINGS = {"seconds": 3600}


@pytest.fixture(scope="module", autouse=True)
def _speed_up_daemon_start():
    with pytest.MonkeyPatch.context() as monkeypatch:
        reduce_password_hashing_cost(monkeypatch)
        monkeypatch.setattr(Verifier, "load", load_verifier)
        yield


@pytest.fixture
def dashboard(tmp_path):
    with run_dashboard(tmp_path / "data", lockout=LOCKOUT_SETTINGS) as harness:
        yield harness


@pytest.fixture
def enrolled_voice(dashboard, voices):
    """The voice that is enrolled as account 1001."""
    assert format_outcome(run_enrolment(dashboard.service, "1001", voices["john"])) == "enrolled ok"
    return voices["john"]


@pytest.fixture(scope="module")
def shared_dashboard(tmp_path_factory, _speed_up_daemon_start):
    """One daemon for all tests of a module. Each test must use its own accounts."""
    with (
        seed_store_keys("shared"),
        run_dashboard(tmp_path_factory.mktemp("data"), lockout=LOCKOUT_SETTINGS) as harness,
    ):
        yield harness


@pytest.fixture(scope="module")
def account_ids():
    return map(str, itertools.count(2001))


@pytest.fixture
def account_id(shared_dashboard, account_ids):
    """An unused id in `shared_dashboard`. Its account is erased afterwards, to leave the cohort empty."""
    unused_id = next(account_ids)
    yield unused_id
    shared_dashboard.admin.accounts.opt_out(unused_id, actor="test")


@pytest.fixture
def enrolled_id(shared_dashboard, account_id, voices):
    """The id of an account in `shared_dashboard` that has the voice "john"."""
    assert (
        format_outcome(run_enrolment(shared_dashboard.service, account_id, voices["john"])) == "enrolled ok"
    )
    return account_id


# Playwright keeps an event loop running in this thread, so it must not outlive the module.
@pytest.fixture(scope="module")
def playwright():
    with sync_playwright() as instance:
        yield instance


@pytest.fixture(scope="module")
def chromium(program, playwright):
    with launch_chromium(playwright, program("chromium"), FAKE_DEVICE_FLAG) as browser:
        yield browser


@pytest.fixture
def open_page(chromium, shared_dashboard):
    """Open a page of `shared_dashboard` that is signed in with `role`, or signed out if `role` is None."""

    @contextmanager
    def open_with_role(role="admin", **options):
        options.setdefault("session_token", shared_dashboard.session_tokens.get(role))
        with open_browser_page(chromium, shared_dashboard.origin, **options) as page:
            yield page

    return open_with_role


@pytest.fixture
def page(open_page):
    """A page of `shared_dashboard` that is signed in as admin, and may use the microphone."""
    with open_page(permissions=["microphone"]) as admin_page:
        yield admin_page
