"""The port holder, which keeps a daemon's ports bound while the daemon is down.

Usage: python -m ivrasv.daemon.holder STATE_DIRECTORY [--detach]

Asterisk executes the commands of any program on the FastAGI port, callers enter their codes on the SIP port,
and clients send their tokens to the HTTP port. Another program must therefore never be able to bind one.

A daemon sends its listen addresses over a Unix socket, and receives the bound sockets (SCM_RIGHTS). It uses
them until that connection closes. The holder saves the addresses in STATE_DIRECTORY, and binds them again
early in the next boot. With --detach it runs in the background, until STATE_DIRECTORY/data no longer exists.

systemd's socket units could also hold the ports. However, they duplicate the addresses in the settings,
queue callers while the daemon is down, and start a daemon that was stopped deliberately.
"""

import os
import select
import socket
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from ivrasv.common.files import atomic_write
from ivrasv.common.net import ListenAddress
from ivrasv.daemon.systemd import sd_notify
from ivrasv.errors import ConfigError

DIRECTORY_VARIABLE = "PORT_HOLDER"
STATE_ROOT_DIRECTORY = Path("/var/lib/ivrasv-ports")
"""The parent of the state directories that ivrasv-ports@.service assigns."""
DETACH_FLAG = "--detach"
DATA_LINK_FILENAME = "data"

# A running holder outlives an upgrade, so the file names, the JSON and the reply must not change.
_ADDRESS_LIST_ADAPTER = TypeAdapter(list[ListenAddress])
_CONTROL_SOCKET_FILENAME = "socket"
ADDRESS_LIST_FILENAME = "ports.json"
_SUCCESS_REPLY = b"lent"
_MAX_MESSAGE_BYTES = 8192
_SOCKET_TIMEOUT_SECONDS = 60
_DATA_LINK_POLL_SECONDS = 0.5


@contextmanager
def acquire_sockets(
    addresses: list[ListenAddress], state_directory: Path | None = None
) -> Iterator[dict[ListenAddress, socket.socket]]:
    """Yield the bound socket of each address, from the port holder in `state_directory` or PORT_HOLDER.

    Addresses with port 0 are omitted, and the result is empty if neither is set. Raises ConfigError
    if the holder does not answer or cannot bind an address.
    """
    if not (directory := state_directory or os.environ.get(DIRECTORY_VARIABLE)):
        yield {}
        return
    fixed_addresses = [address for address in addresses if address.address.port]
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection, ExitStack() as stack:
        connection.settimeout(_SOCKET_TIMEOUT_SECONDS)
        try:
            connection.connect(str(Path(directory, _CONTROL_SOCKET_FILENAME)))
            connection.send(
                _ADDRESS_LIST_ADAPTER.dump_json([address.resolve_host() for address in fixed_addresses])
            )
            reply, descriptors, _, _ = socket.recv_fds(connection, _MAX_MESSAGE_BYTES, len(fixed_addresses))
        except OSError as error:
            raise ConfigError(
                f"The port holder in {directory} does not answer: {error.strerror or error}. "
                "Start it, and use a separate holder for each daemon."
            ) from None
        if reply != _SUCCESS_REPLY:
            raise ConfigError(reply.decode() or f"The port holder in {directory} failed. See its log.")
        sockets = [stack.enter_context(socket.socket(fileno=descriptor)) for descriptor in descriptors]
        for bound_socket in sockets:
            bound_socket.setblocking(False)
        yield dict(zip(fixed_addresses, sockets, strict=True))


def is_running(state_directory: Path) -> bool:
    """Return whether a holder is listening in `state_directory`."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection:
        return connection.connect_ex(str(state_directory / _CONTROL_SOCKET_FILENAME)) == 0


def read_saved_addresses(state_directory: Path) -> list[ListenAddress]:
    """Return the addresses of the holder's last successful request, or none if the file is unreadable."""
    try:
        return _ADDRESS_LIST_ADAPTER.validate_json((state_directory / ADDRESS_LIST_FILENAME).read_bytes())
    except OSError, ValidationError:
        return []


class PortHolder:
    """Serves one daemon at a time, and discards incoming traffic while no daemon is connected."""

    def __init__(self, state_directory: Path) -> None:
        self._state_directory = state_directory
        self._sockets: dict[ListenAddress, socket.socket] = {}

    def run(self, *, detached: bool = False) -> None:
        """Serve for ever or, if `detached`, until the link to the daemon's data directory is broken."""
        timeout_seconds = _DATA_LINK_POLL_SECONDS if detached else None
        self._bind_addresses(read_saved_addresses(self._state_directory), freebind=True)
        control_path = self._state_directory / _CONTROL_SOCKET_FILENAME
        control_path.unlink(missing_ok=True)
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as control_socket:
            control_socket.bind(str(control_path))
            control_socket.listen()
            sd_notify(READY=1)
            while not detached or (self._state_directory / DATA_LINK_FILENAME).exists():
                sockets = [control_socket, *self._sockets.values()]
                readable_sockets, _, _ = select.select(sockets, [], [], timeout_seconds)
                for readable_socket in readable_sockets:
                    if readable_socket is not control_socket:
                        _discard_input(readable_socket)
                if control_socket in readable_sockets:
                    with control_socket.accept()[0] as connection, suppress(OSError, ValidationError):
                        self._send_sockets(connection)
            # The ports are free before `is_running` turns false.
            self._bind_addresses([], freebind=False)

    def _send_sockets(self, connection: socket.socket) -> None:
        """Reply to a daemon with the sockets or an error message. On success, block until it exits."""
        addresses = _ADDRESS_LIST_ADAPTER.validate_json(connection.recv(_MAX_MESSAGE_BYTES))
        if errors := self._bind_addresses(addresses, freebind=False):
            connection.send(errors[0].encode())
            return
        if addresses != read_saved_addresses(self._state_directory):
            list_path = self._state_directory / ADDRESS_LIST_FILENAME
            try:
                with atomic_write(list_path) as temporary_path:
                    temporary_path.write_bytes(_ADDRESS_LIST_ADAPTER.dump_json(addresses))
            except OSError as error:
                connection.send(f"{list_path} cannot be written: {error.strerror}.".encode())
                return
        socket.send_fds(
            connection, [_SUCCESS_REPLY], [self._sockets[address].fileno() for address in addresses]
        )
        connection.recv(1)  # This returns when the daemon exits or is killed.

    def _bind_addresses(self, addresses: list[ListenAddress], *, freebind: bool) -> list[str]:
        """Bind `addresses` and close every other socket. Return one error message per failed bind.

        `freebind` sets IP_FREEBIND, for addresses that are not yet configured at boot.
        """
        for address in self._sockets.keys() - addresses:
            self._sockets.pop(address).close()
        errors = []
        for address in addresses:
            try:
                if address not in self._sockets:
                    self._sockets[address] = address.bind(freebind=freebind)
            except ConfigError as error:
                errors.append(str(error))
        descriptions = [f"{address.service} on {address.address}" for address in self._sockets]
        sd_notify(STATUS=" ".join([f"Holding {', '.join(descriptions) or 'nothing'}.", *errors]))
        return errors


def _discard_input(bound_socket: socket.socket) -> None:
    """Close one pending connection or drop one datagram.

    A dialplan then fails immediately, and the next daemon receives no stale requests.
    """
    with suppress(OSError):
        if bound_socket.type == socket.SOCK_STREAM:
            bound_socket.accept()[0].close()
        else:
            bound_socket.recv(1)


if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[2:] not in ([], [DETACH_FLAG]) or not Path(sys.argv[1]).is_dir():
        sys.exit("Usage: python -m ivrasv.daemon.holder STATE_DIRECTORY. The directory must exist.")
    os.umask(0o077)
    if DETACH_FLAG in sys.argv and os.fork():
        sys.exit()
    PortHolder(Path(sys.argv[1])).run(detached=DETACH_FLAG in sys.argv)
