"""`ivrasv demo`: the lifetime of its temporary store, and a user's actions during its scripted calls."""

import os
import signal
import subprocess
from contextlib import contextmanager

import pytest
from playwright.sync_api import sync_playwright

from tests.support.chromium import FAKE_DEVICE_FLAG, click_button, launch_chromium, open_browser_page
from tests.support.daemon_process import IVRASV_COMMAND
from tests.support.waiting import wait_until

STORE_PATTERN = "ivrasv-demo-*"


@contextmanager
def start_demo(directory, *options):
    """Yield the demo's process. Its store, its `output` and the `url` that it opens go to `directory`."""
    fake_browser_path = directory / "browser"
    fake_browser_path.write_text(f'#!/bin/sh\necho "$1" > {directory}/url\n')
    fake_browser_path.chmod(0o700)
    environment = os.environ | {"BROWSER": str(fake_browser_path), "TMPDIR": str(directory)}
    with (
        (directory / "output").open("w") as output_file,
        subprocess.Popen([*IVRASV_COMMAND, "demo", *options], env=environment, stdout=output_file) as process,
    ):
        try:
            yield process
        finally:
            process.kill()


def wait_for_output(directory, text):
    wait_until(lambda: text in (directory / "output").read_text())


def wait_for_url(directory):
    return wait_until((directory / "url").read_text, ignored_errors=(FileNotFoundError,)).strip()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "stop_signal", "expected_status"),
    [(["--stay"], signal.SIGHUP, 0), ([], signal.SIGTERM, 128 + signal.SIGTERM)],
)
def test_repeated_signal_during_call_deletes_store(tmp_path, options, stop_signal, expected_status):
    with start_demo(tmp_path, *options) as process:
        wait_for_output(tmp_path, "Call 1 of")
        assert list(tmp_path.glob(STORE_PATTERN))
        process.send_signal(stop_signal)
        process.send_signal(stop_signal)
        assert process.wait(60) == expected_status

    assert not list(tmp_path.glob(STORE_PATTERN))


@pytest.mark.slow
def test_signal_during_startup_deletes_store(tmp_path):
    with start_demo(tmp_path, "--stay") as process:
        wait_until(lambda: list(tmp_path.glob(STORE_PATTERN)))
        process.send_signal(signal.SIGHUP)
        assert process.wait(60) == 0

    assert not list(tmp_path.glob(STORE_PATTERN))


@pytest.mark.peers
def test_user_actions_during_scripted_calls_keep_demo_running(program, tmp_path):
    with (
        start_demo(tmp_path, "--stay") as process,
        sync_playwright() as playwright,
        launch_chromium(playwright, program("chromium"), FAKE_DEVICE_FLAG) as chromium,
    ):
        url = wait_for_url(tmp_path)
        origin = url.partition("/dashboard")[0]
        with open_browser_page(chromium, origin, permissions=["microphone"]) as page:
            page.goto(url)
            assert page.inner_text("h1") == "Try it"
            wait_for_output(tmp_path, "Call 1 of")
            page.goto("accounts")
            page.get_by_label("Add an account").fill("1001")
            click_button(page, "Add")
            page.goto("accounts/990017")
            click_button(page, "Issue a code")

            page.goto("try")
            page.get_by_role("button", name="Verify").click()
            # With one password per call, the call would end instead of asking again.
            for state in ("answer", "prompt", "answer"):
                page.wait_for_selector(f"[data-state={state}]")
            page.keyboard.press("Escape")

            wait_for_output(tmp_path, "the dashboard stays open")
            assert page.goto("accounts/1001").ok
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 0

    assert not list(tmp_path.glob(STORE_PATTERN))
