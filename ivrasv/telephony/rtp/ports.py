"""Allocation of RTP ports."""

import errno
import secrets
import socket


def open_rtp_socket(host: str, port_range: tuple[int, int]) -> socket.socket:
    """Return a non-blocking UDP socket on a free even port in the inclusive `port_range`.

    The port is random, which makes packet injection harder. Raises OSError if no port is free.
    """
    first_port, last_port = port_range
    even_ports = range(first_port + first_port % 2, last_port + 1, 2)
    start_index = secrets.randbelow(len(even_ports))
    udp_socket = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, socket.SOCK_DGRAM)
    udp_socket.setblocking(False)
    for offset in range(len(even_ports)):
        try:
            udp_socket.bind((host, even_ports[(start_index + offset) % len(even_ports)]))
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                udp_socket.close()
                raise
        else:
            return udp_socket
    udp_socket.close()
    raise OSError(errno.EADDRINUSE, f"every even port in rtp_ports ({first_port} to {last_port}) is in use")
