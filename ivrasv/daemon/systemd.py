"""The client side of systemd's notification protocol, sd_notify(3). Without systemd it does nothing."""

import asyncio
import os
import socket

import structlog

log = structlog.get_logger()

_KEEPALIVES_PER_WATCHDOG_TIMEOUT = 4


def sd_notify(**state: object) -> None:
    """Send each keyword argument as a NAME=value line to NOTIFY_SOCKET, without blocking."""
    if not (address := os.environ.get("NOTIFY_SOCKET")):
        return
    if address.startswith("@"):  # An address in Linux's abstract namespace.
        address = "\0" + address[1:]
    # A newline in a value would start another assignment.
    message = "".join(f"{name}={' '.join(str(value).split())}\n" for name, value in state.items())
    try:
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notify_socket:
            notify_socket.sendto(message.encode(errors="replace"), socket.MSG_DONTWAIT, address)
    except OSError as error:
        log.warning("notify-failed", error=error.strerror)


async def run_watchdog_keepalive() -> None:
    """Send watchdog keepalives until cancelled, if systemd has enabled the watchdog for this process.

    Run it on the event loop that paces audio, so that systemd restarts the daemon if that loop blocks.
    """
    timeout_microseconds = os.environ.get("WATCHDOG_USEC", "")
    pid = str(os.getpid())
    is_enabled = timeout_microseconds.isdecimal() and int(timeout_microseconds) > 0
    if not is_enabled or os.environ.get("WATCHDOG_PID", pid) != pid:
        return
    while True:
        sd_notify(WATCHDOG=1)
        await asyncio.sleep(int(timeout_microseconds) / 1e6 / _KEEPALIVES_PER_WATCHDOG_TIMEOUT)
