"""The shipped systemd units and production settings."""

import re
import subprocess
import sys

import pytest

from ivrasv.daemon.settings import load_settings
from tests.support.paths import REPOSITORY_ROOT

SYSTEMD_DIRECTORY = REPOSITORY_ROOT / "systemd"
SETTINGS_PATH = SYSTEMD_DIRECTORY / "ivrasv.toml"


def read_lines_after_exec_start(unit_name):
    lines = [line for line in (SYSTEMD_DIRECTORY / unit_name).read_text().splitlines() if line]
    return lines[lines.index("Type=notify") :]


def test_daemon_units_differ_only_in_start_command():
    assert read_lines_after_exec_start("ivrasv.service") == read_lines_after_exec_start("ivrasv@.service")


def test_production_settings_enable_redis():
    assert load_settings(SETTINGS_PATH).store.redis_url


def test_journal_units_watch_and_copy_configured_journal():
    journal_path = str(load_settings(SETTINGS_PATH).store.erasure_list)
    for unit_name in ("ivrasv-journal.path", "ivrasv-journal.service"):
        assert journal_path in (SYSTEMD_DIRECTORY / unit_name).read_text()


def test_copy_journal_keeps_copy_of_lost_or_other_store(tmp_path):
    copy_directory = tmp_path / "offsite"
    copy_directory.mkdir()
    first_content, other_content = '{"store":"aa"}\n1\n', '{"store":"bb"}\n'
    for content in ('{"store":"aa"}\n', first_content, "", other_content):
        (tmp_path / "journal").write_text(content)
        subprocess.run([SYSTEMD_DIRECTORY / "copy-journal", tmp_path / "journal", copy_directory], check=True)
    copies = {path.name: path.read_text() for path in copy_directory.iterdir()}
    assert copies == {"journal": other_content, "journal.aa": first_content}


def test_stop_timeout_exceeds_max_call_duration():
    [minutes] = re.findall(r"TimeoutStopSec=(\d+)min", (SYSTEMD_DIRECTORY / "ivrasv.service").read_text())
    assert 60 * int(minutes) > load_settings(SETTINGS_PATH).telephony.max_call_seconds


def test_production_settings_with_examples_uncommented_load(tmp_path):
    text = re.sub(r"^# (\w+ = |\[[\w.]+\]$)", r"\1", SETTINGS_PATH.read_text(), flags=re.MULTILINE)
    (tmp_path / "all.toml").write_text(text)
    settings = load_settings(tmp_path / "all.toml")
    assert settings.store.url
    assert settings.telephony.asterisk.agi
    assert settings.http.certificate


@pytest.mark.peers
@pytest.mark.parametrize("unit_name", ["ivrasv.service", "ivrasv@01.service", "ivrasv-ports@01.service"])
def test_unit_passes_systemd_analyze(program, tmp_path, unit_name):
    def run_systemd_analyze(*arguments):
        result = subprocess.run(
            [program("systemd-analyze"), *arguments, unit_path], capture_output=True, text=True
        )
        assert (result.returncode, result.stderr) == (0, ""), result.stdout
        return result.stdout

    for source_path in SYSTEMD_DIRECTORY.glob("*.service"):
        # `verify` checks that the executable exists.
        text = re.sub(r"/opt/ivrasv/bin/\w+", sys.executable, source_path.read_text())
        text = text.replace("/usr/local/libexec/ivrasv-copy-journal", sys.executable)
        (tmp_path / source_path.name).write_text(text)
    unit_path = tmp_path / unit_name
    unit_path.write_text((tmp_path / unit_name.replace("01", "")).read_text())
    assert run_systemd_analyze("verify") == ""
    assert "Overall exposure" in run_systemd_analyze("security", "--offline=true", "--threshold=20")
