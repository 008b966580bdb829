"""The daemon's log output."""

import pytest
import structlog

from ivrasv.daemon.logging_config import configure_logging
from ivrasv.daemon.settings import LogSettings


@pytest.mark.parametrize("log_format", ["console", "json"])
def test_control_characters_in_sip_field_are_escaped(capsys, log_format):
    with configure_logging(LogSettings(format=log_format)):
        structlog.get_logger().info("call", sip_call_id="a\x1b[2J\x9b\x07\u202e\nb")

    line = capsys.readouterr().err.removesuffix("\n")
    assert "sip_call_id" in line
    assert line.isprintable()
