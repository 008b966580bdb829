"""Drives a real Firefox through Marionette, with a PulseAudio server as its microphone and speaker."""

import os
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import numpy as np

from ivrasv.speech.audio import RATE
from tests.support.nginx import find_free_tcp_port
from tests.support.programs import run_program
from tests.support.waiting import wait_until

TIMEOUT_SECONDS = 90

_PULSEAUDIO_SCRIPT = """
load-module module-native-protocol-unix socket={socket_path} auth-anonymous=1
load-module module-null-sink sink_name=speaker norewinds=1
load-module module-null-sink sink_name=voice norewinds=1
load-module module-remap-source source_name=microphone master=voice.monitor
set-default-sink speaker
set-default-source microphone
"""


@contextmanager
def run_pulseaudio(pulseaudio_path):
    """Run a private sound server, and point child processes at it. Firefox plays no audio without one."""
    # A Unix socket's path is limited to 108 bytes, which pytest's temporary paths can exceed.
    with tempfile.TemporaryDirectory(prefix="pulse-") as directory_name:
        directory = Path(directory_name)
        socket_path = directory / "socket"
        script_path = directory / "default.pa"
        script_path.write_text(_PULSEAUDIO_SCRIPT.format(socket_path=socket_path))
        command = [pulseaudio_path, "-n", "-F", script_path, "--exit-idle-time=-1", "--disable-shm"]
        environment = {"HOME": directory_name, "XDG_RUNTIME_DIR": directory_name}
        with (
            run_program(command, directory / "pulseaudio.log", env=environment),
            patch.dict(os.environ, environment, PULSE_SERVER=f"unix:{socket_path}"),
        ):
            wait_until(socket_path.exists, 30)
            yield


def play_into_microphone(pacat_path, samples):
    """Play float `samples` at 8 kHz into the microphone of `run_pulseaudio`, and return when they end."""
    options = ["--device=voice", "--format=float32le", f"--rate={RATE}", "--channels=1"]
    audio = np.asarray(samples, "<f4").tobytes()
    subprocess.run([pacat_path, *options], input=audio, check=True, timeout=TIMEOUT_SECONDS)


class FirefoxPage:
    """Finds elements by CSS selector, and waits until they are displayed."""

    def __init__(self, marionette):
        self.marionette = marionette

    def find_displayed(self, selector):
        script = (
            "return [...document.querySelectorAll(arguments[0])].filter((node) => node.checkVisibility())"
        )
        return self.marionette.execute_script(script, [selector]) or []

    def wait_for_element(self, selector):
        return wait_until(lambda: self.find_displayed(selector), TIMEOUT_SECONDS)[0]

    def fill(self, selector, text):
        element = self.wait_for_element(selector)
        element.clear()
        element.send_keys(text)


@contextmanager
def launch_firefox(firefox_path, log_path):
    """Yield a `FirefoxPage`. The browser grants the microphone, and accepts self-signed certificates."""
    # The library belongs to the `peers` extra, which collecting the quick tests must not need.
    from marionette_driver.marionette import Marionette

    marionette = Marionette(
        bin=firefox_path,
        port=find_free_tcp_port(),
        headless=True,
        gecko_log=str(log_path),
        prefs={"media.navigator.permission.disabled": True},
    )
    try:
        marionette.start_session({"acceptInsecureCerts": True})
        yield FirefoxPage(marionette)
    finally:
        marionette.cleanup()
