# A non-blocking UDP socket that does not release the GIL. Python's socket methods release it for each packet,
# and a busy worker thread then holds it for a whole switch interval.

from libc.string cimport memcmp, memset

cdef extern from "<arpa/inet.h>":
    ctypedef unsigned int socklen_t
    enum:
        AF_INET, INET6_ADDRSTRLEN
    struct sockaddr:
        pass
    struct sockaddr_in:
        int sin_family, sin_port
        char sin_addr
    struct sockaddr_in6:
        int sin6_port
        char sin6_addr
    int htons(int)
    int ntohs(int)
    int inet_pton(int, const char *, void *)
    const char *inet_ntop(int, const void *, char *, socklen_t)

cdef extern from "<sys/socket.h>":
    ssize_t sendto(int, const void *, size_t, int, const sockaddr *, socklen_t)
    ssize_t recvfrom(int, void *, size_t, int, sockaddr *, socklen_t *)

cdef enum:
    RECEIVE_BUFFER_BYTES = 2048

cdef union SocketAddress:
    sockaddr_in v4
    sockaddr_in6 v6


cdef class UdpSocket:
    """Takes ownership of `socket`. Addresses are (host, port) tuples."""

    cdef readonly object socket
    cdef int descriptor, family
    cdef object destination, last_source
    cdef SocketAddress raw_destination, raw_last_source
    cdef socklen_t destination_size  # 0 while there is no valid destination

    def __init__(self, socket):
        self.socket = socket
        self.descriptor = socket.fileno()
        self.family = socket.family

    def close(self):
        self.descriptor = -1
        self.socket.close()

    cpdef send(self, bytes packet):
        """Send `packet` to the destination. Errors are ignored, because they are equivalent to packet loss."""
        if self.destination_size:
            sendto(
                self.descriptor, <const char *>packet, len(packet), 0,
                <sockaddr *>&self.raw_destination, self.destination_size,
            )

    cpdef read_datagrams(self, on_datagram, now, int max_count):
        """Call `on_datagram(data, source, now)` for up to `max_count` queued datagrams."""
        cdef char data[RECEIVE_BUFFER_BYTES]
        cdef SocketAddress source
        cdef socklen_t source_size
        cdef ssize_t length
        for _ in range(max_count):
            source_size = sizeof(source)
            length = recvfrom(self.descriptor, data, sizeof(data), 0, <sockaddr *>&source, &source_size)
            if length < 0:
                return
            if length == RECEIVE_BUFFER_BYTES:
                continue  # The datagram may have been truncated.
            if self.last_source is None or memcmp(&source, &self.raw_last_source, source_size):
                self.raw_last_source = source
                self.last_source = self.format_address(&source)
            on_datagram(data[:length], self.last_source, now)

    cpdef set_destination(self, destination):
        host, port = destination
        self.destination = destination
        self.destination_size = 0
        memset(&self.raw_destination, 0, sizeof(SocketAddress))
        # The family and the port have the same offsets in sockaddr_in and sockaddr_in6.
        self.raw_destination.v4.sin_family = self.family
        self.raw_destination.v4.sin_port = htons(port)
        if inet_pton(self.family, host.encode(), self.get_host_field(&self.raw_destination)) == 1:
            self.destination_size = sizeof(sockaddr_in) if self.family == AF_INET else sizeof(sockaddr_in6)

    cdef void *get_host_field(self, SocketAddress *address) noexcept:
        return <void *>&address.v4.sin_addr if self.family == AF_INET else <void *>&address.v6.sin6_addr

    cdef tuple format_address(self, SocketAddress *address):
        cdef char text[INET6_ADDRSTRLEN]
        host = inet_ntop(self.family, self.get_host_field(address), text, sizeof(text)).decode()
        return host, ntohs(address.v4.sin_port)
