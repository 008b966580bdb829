"""The HTTP server. It has its own thread, so that requests cannot delay the event loop that paces audio."""

import socket
import ssl
import threading
from functools import partial

import uvicorn
from fastapi import FastAPI

from ivrasv.common.net import ListenAddress, ServiceKind
from ivrasv.errors import ConfigError
from ivrasv.web.connection import HttpConnection
from ivrasv.web.settings import HttpSettings

KEEP_ALIVE_TIMEOUT_SECONDS = 5
MAX_WEBSOCKET_MESSAGE_BYTES = 2048
SHUTDOWN_TIMEOUT_SECONDS = 5


class HttpServer:
    """A uvicorn server that serves `app` between `start` and `stop`.

    Attributes:
        address: The bound host and port.
        ssl_context: The TLS context, into which a reload loads a renewed certificate. None without TLS.
    """

    def __init__(self, app: FastAPI, settings: HttpSettings, listener: socket.socket | None = None) -> None:
        """Load the certificate and, unless `listener` is given, bind `settings.listen`.

        Raises:
            ConfigError: The certificate, its key or the address is unusable.
        """
        config = _load_uvicorn_config(app, settings)
        if listener is None:
            listener = ListenAddress(settings.address, ServiceKind.HTTP).bind()
        self.app = app
        # HttpConnection starts TLS itself, so the listener must not.
        self.ssl_context, config.ssl = config.ssl, None
        config.http_protocol_class = partial(HttpConnection, ssl_context=self.ssl_context)  # type: ignore[assignment]
        self.address: tuple[str, int] = listener.getsockname()[:2]
        self._server = uvicorn.Server(config)
        self._thread = threading.Thread(target=self._server.run, args=([listener],), name="http", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        """Stop the server and wait for its thread. Blocking: call it from a worker thread."""
        self._server.should_exit = True
        self._thread.join()


def _load_uvicorn_config(app: FastAPI, settings: HttpSettings) -> uvicorn.Config:
    config = uvicorn.Config(
        app,
        ssl_certfile=settings.certificate,
        ssl_keyfile=settings.key,
        http="h11",
        timeout_keep_alive=KEEP_ALIVE_TIMEOUT_SECONDS,
        timeout_graceful_shutdown=SHUTDOWN_TIMEOUT_SECONDS,
        lifespan="off",
        ws="websockets-sansio",
        ws_max_size=MAX_WEBSOCKET_MESSAGE_BYTES,
        ws_per_message_deflate=False,
        server_header=False,
        proxy_headers=False,
        log_config=None,
        log_level="warning",
        # Request paths contain tickets and account ids.
        access_log=False,
    )
    try:
        config.load()
    except (OSError, ssl.SSLError) as error:
        raise ConfigError(
            f"http.certificate: cannot load {settings.certificate} or its private key: {error}."
        ) from None
    return config
