"""Timeouts and the connection limit, with raw sockets against a real server."""

import asyncio
import socket
import ssl
import threading
from contextlib import ExitStack, suppress
from types import SimpleNamespace

import pytest
from fastapi import FastAPI, Request, Response, WebSocket
from websockets.sync.client import connect as connect_websocket

from ivrasv.web import connection, request_limits
from ivrasv.web.server import HttpServer
from ivrasv.web.settings import HttpSettings
from tests.support.waiting import wait_until

CLIENT_TIMEOUT_SECONDS = 30
SHORT_TIMEOUT_SECONDS = 0.3
GET_REQUEST = b"GET /small HTTP/1.1\r\nHost: a\r\n\r\n"
STALLED_UPLOAD = b"POST /upload HTTP/1.1\r\nHost: a\r\nContent-Length: 9000\r\n\r\nx"


def create_test_app(started_event, release_event):
    app = FastAPI()
    app.get("/small")(lambda: "ok")
    app.get("/large")(lambda: Response(bytes(32 << 20)))

    @app.get("/blocking")
    def wait_for_release():
        started_event.set()
        release_event.wait(CLIENT_TIMEOUT_SECONDS)

    @app.post("/upload")
    async def read_body(request: Request):
        return len(await Request(request.scope, request_limits.limit_body(request, 10_000)).body())

    @app.websocket("/socket")
    async def send_late_message(websocket: WebSocket):
        await websocket.accept()
        await asyncio.sleep(2 * SHORT_TIMEOUT_SECONDS)
        await websocket.send_text(websocket.url.scheme)

    return app


@pytest.fixture(params=["http", "https"])
def server(request, certificate, monkeypatch):
    """A server whose timeouts exceed the client's, unless a test shortens one."""
    monkeypatch.setattr(connection, "HEADER_TIMEOUT_SECONDS", 600)
    monkeypatch.setattr(connection, "TRANSFER_TIMEOUT_SECONDS", 600)
    monkeypatch.setattr(request_limits, "BODY_IDLE_TIMEOUT_SECONDS", 600)
    monkeypatch.setattr(connection, "MAX_HTTP_CONNECTIONS", 8)
    uses_tls = request.param == "https"
    ssl_context = ssl.create_default_context(cafile=certificate) if uses_tls else None
    started_event, release_event = threading.Event(), threading.Event()
    settings = HttpSettings(listen="127.0.0.1:0", certificate=certificate if uses_tls else None)
    http_server = HttpServer(create_test_app(started_event, release_event), settings)
    http_server.start()

    with ExitStack() as stack:
        stack.callback(http_server.stop)
        stack.callback(release_event.set)

        def connect(data=None):
            """Open a connection and send `data`. If it is None, do not even start the TLS handshake."""
            client = socket.create_connection(http_server.address, CLIENT_TIMEOUT_SECONDS)
            if data is not None:
                client = ssl_context.wrap_socket(client, server_hostname="127.0.0.1") if uses_tls else client
                client.sendall(data)
            return stack.enter_context(client)

        yield SimpleNamespace(
            connect=connect,
            port=http_server.address[1],
            ssl_context=ssl_context,
            started_event=started_event,
            release_event=release_event,
            connections=http_server._server.server_state.connections,
        )


def read_status(client):
    return int(client.recv(4096).split()[1])


def read_until_closed(client):
    content = bytearray()
    with suppress(ConnectionError, ssl.SSLError):
        while chunk := client.recv(1 << 20):
            content += chunk
    return content


def test_silent_connection_is_closed(server, monkeypatch):
    monkeypatch.setattr(connection, "HEADER_TIMEOUT_SECONDS", SHORT_TIMEOUT_SECONDS)
    assert read_until_closed(server.connect()) == b""
    wait_until(lambda: not server.connections)


@pytest.mark.parametrize(
    ("timeout_name", "prefix"),
    [
        ("HEADER_TIMEOUT_SECONDS", b"GET / HTTP/1.1\r\nX-Padding: "),
        ("TRANSFER_TIMEOUT_SECONDS", STALLED_UPLOAD),
    ],
    ids=["header", "body"],
)
def test_slowly_sent_request_is_closed(server, monkeypatch, timeout_name, prefix):
    client = server.connect(GET_REQUEST)
    assert read_status(client) == 200
    monkeypatch.setattr(connection, timeout_name, SHORT_TIMEOUT_SECONDS)
    client.sendall(prefix)

    with pytest.raises((ConnectionError, ssl.SSLError)):
        wait_until(lambda: client.sendall(b"x"), CLIENT_TIMEOUT_SECONDS)


def test_stalled_body_gets_408(server, monkeypatch):
    monkeypatch.setattr(request_limits, "BODY_IDLE_TIMEOUT_SECONDS", 0.05)
    assert read_until_closed(server.connect(STALLED_UPLOAD)).startswith(b"HTTP/1.1 408 ")


def test_oversized_content_length_gets_413_before_body(server):
    assert read_status(server.connect(STALLED_UPLOAD.replace(b"9000", b"10001"))) == 413


def test_unread_response_is_dropped(server, monkeypatch):
    monkeypatch.setattr(connection, "TRANSFER_TIMEOUT_SECONDS", SHORT_TIMEOUT_SECONDS)
    client = server.connect(GET_REQUEST.replace(b"small", b"large"))
    assert read_status(client) == 200

    wait_until(lambda: not server.connections, CLIENT_TIMEOUT_SECONDS)

    assert len(read_until_closed(client)) < 31 << 20


@pytest.mark.parametrize("data", [None, b"GET / HT", STALLED_UPLOAD], ids=["silent", "header", "body"])
def test_stalled_connections_at_limit_exclude_no_client(server, data):
    busy_client = server.connect(GET_REQUEST.replace(b"small", b"blocking"))
    assert server.started_event.wait(CLIENT_TIMEOUT_SECONDS)
    stalled_clients = [server.connect(data) for _ in range(12)]

    assert read_status(server.connect(GET_REQUEST)) == 200

    assert len(server.connections) <= 8
    assert read_until_closed(stalled_clients[0]) == b""
    server.release_event.set()
    assert read_status(busy_client) == 200


def test_request_beyond_limit_of_busy_connections_gets_503(server):
    for _ in range(8):
        server.started_event.clear()
        server.connect(GET_REQUEST.replace(b"small", b"blocking"))
        assert server.started_event.wait(CLIENT_TIMEOUT_SECONDS)
    assert read_status(server.connect(GET_REQUEST)) == 503


def test_invalid_first_bytes_release_connection(server):
    client = server.connect()
    client.sendall(b"\0 not TLS or HTTP\r\n\r\n")
    read_until_closed(client)
    wait_until(lambda: not server.connections, CLIENT_TIMEOUT_SECONDS)


def test_websocket_outlives_http_timeouts(server, monkeypatch):
    client = server.connect()
    wait_until(lambda: server.connections)
    monkeypatch.setattr(connection, "TRANSFER_TIMEOUT_SECONDS", SHORT_TIMEOUT_SECONDS)
    [server_side] = server.connections
    scheme = "wss" if server.ssl_context else "ws"

    url = f"{scheme}://127.0.0.1:{server.port}/socket"
    with connect_websocket(url, sock=client, ssl=server.ssl_context) as websocket:
        assert websocket.recv(CLIENT_TIMEOUT_SECONDS) == scheme
    assert server_side._timer.cancelled()
