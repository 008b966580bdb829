import select
import socket

import pytest

from ivrasv.kernels.rtp import UdpSocket

ARRIVAL_TIME = 1.5


def bind_udp(host):
    bound_socket = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, socket.SOCK_DGRAM)
    bound_socket.bind((host, 0))
    bound_socket.setblocking(False)
    return bound_socket


def send_datagram(udp_socket, packet, destination):
    udp_socket.set_destination(destination)
    udp_socket.send(packet)


def read_datagrams(udp_socket, max_count=9):
    datagrams = []
    select.select([udp_socket.socket], [], [], 5)
    udp_socket.read_datagrams(lambda *datagram: datagrams.append(datagram), ARRIVAL_TIME, max_count)
    return datagrams


@pytest.mark.parametrize("host", ["127.0.0.1", "::1"])
def test_read_datagrams_alternating_senders_reports_each_source(host):
    with bind_udp(host) as local, bind_udp(host) as first, bind_udp(host) as second:
        receiver = UdpSocket(local)
        expected = []
        for size, sender in enumerate([first, second, first]):
            send_datagram(UdpSocket(sender), bytes(size), local.getsockname()[:2])
            expected.append((bytes(size), sender.getsockname()[:2], ARRIVAL_TIME))
        assert read_datagrams(receiver, max_count=2) == expected[:2]
        assert read_datagrams(receiver) == expected[2:]


def test_read_datagrams_oversized_datagram_is_dropped():
    with bind_udp("127.0.0.1") as local, bind_udp("127.0.0.1") as remote:
        for size in 3000, 1612:
            remote.sendto(bytes(size), local.getsockname())
        assert [len(data) for data, _, _ in read_datagrams(UdpSocket(local))] == [1612]


def test_send_after_invalid_destination_or_close_sends_nothing():
    with bind_udp("127.0.0.1") as local, bind_udp("127.0.0.1") as remote:
        sender = UdpSocket(local)
        destination = remote.getsockname()
        send_datagram(sender, b"first", destination)
        send_datagram(sender, b"wrong family", ("::1", destination[1]))
        sender.close()
        with bind_udp("127.0.0.1"):  # This socket reuses the closed descriptor.
            send_datagram(sender, b"after close", destination)
        assert [data for data, _, _ in read_datagrams(UdpSocket(remote))] == [b"first"]
