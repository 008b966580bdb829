"""A daemon on a background thread, with HTTP and WebSocket clients for its dashboard."""

import asyncio
import html
import json
import re
import threading
from concurrent.futures import Future
from contextlib import contextmanager, suppress

import httpx
from websockets import ConnectionClosed
from websockets.sync.client import connect

from ivrasv.daemon.daemon import Daemon
from ivrasv.services.admin.tokens import Role
from ivrasv.store.calls import CallFilter
from ivrasv.web.dashboard.auth import SESSION_COOKIE
from ivrasv.web.dashboard.flash import FLASH_COOKIE
from tests.support.call_harness import make_daemon_settings
from tests.support.web import LOGIN_PASSWORD

TIMEOUT_SECONDS = 60


@contextmanager
def run_dashboard(data_directory, **tables):
    """Start a daemon with the settings in `tables`, and yield its `DashboardHarness`."""
    started_daemon = Future()
    stop_request = Future()

    async def run_daemon():
        try:
            async with Daemon(make_daemon_settings(data_directory, **tables), lambda _event: None) as daemon:
                started_daemon.set_result((daemon, asyncio.get_running_loop()))
                await asyncio.wrap_future(stop_request)
        except Exception as error:
            started_daemon.set_exception(error)

    thread = threading.Thread(target=asyncio.run, args=[run_daemon()])
    thread.start()
    try:
        dashboard = DashboardHarness(*started_daemon.result())
        with dashboard.client:
            yield dashboard
    finally:
        stop_request.set_result(None)
        thread.join()


class DashboardHarness:
    """A dashboard client with one signed-in login per role, named after the role.

    A `role` argument that is not a role's name is sent as the session token.
    """

    def __init__(self, daemon, daemon_loop):
        self.daemon = daemon
        self.daemon_loop = daemon_loop
        self.service = daemon.service
        self.admin = daemon.service.admin
        scheme = "https" if daemon.settings.http.certificate else "http"
        self.origin = f"{scheme}://{daemon.addresses['http']}"
        self.url = f"{self.origin}/dashboard/"
        self.client = httpx.Client(base_url=self.url, timeout=TIMEOUT_SECONDS, trust_env=False, verify=False)
        self.session_tokens = {role: self.add_login(role, role) for role in Role}

    def add_login(self, name, role):
        """Add a login, and return the token of a new session of it."""
        users = self.admin.users
        users.add_user(name, role, LOGIN_PASSWORD, actor="test")
        return users.accept_invitation(users.create_invitation(name))

    def get_last_call(self, account_id):
        """Return the newest call record of `account_id`, or None."""
        return next(iter(self.admin.calls.list_calls(CallFilter(account_id), 1)), None)

    def get(self, url, role="admin", **query):
        return self.client.get(url, params=query or None, headers=self._build_cookie_header(role))

    def post(self, url, role="admin", origin=None, **form):
        headers = self._build_cookie_header(role) | {"Origin": self.origin if origin is None else origin}
        return self.client.post(url, data=form, headers=headers)

    def submit_form(self, url, role="admin", **form):
        """Post a form, and return the page that it redirects to, with its flash message."""
        response = self.post(url, role, **form)
        cookies = (
            f"{self._build_cookie_header(role)['Cookie']}; {FLASH_COOKIE}={response.cookies[FLASH_COOKIE]}"
        )
        return self.client.get(self.origin + response.headers["location"], headers={"Cookie": cookies})

    @contextmanager
    def open_call(self, purpose, account_id, role="admin", origin=None, **request_fields):
        """Open the browser call's WebSocket, send the call request, and yield the WebSocket."""
        with connect(
            f"ws{self.url.removeprefix('http')}line",
            origin=origin or self.origin,
            additional_headers=self._build_cookie_header(role),
            proxy=None,
            max_queue=None,
        ) as websocket:
            with suppress(ConnectionClosed):
                websocket.send(json.dumps({"purpose": purpose, "account": account_id, **request_fields}))
            yield websocket

    def _build_cookie_header(self, role):
        return {"Cookie": f"{SESSION_COOKIE}={self.session_tokens.get(role, role)}"}


def receive_message(websocket, **expected_fields):
    """Return the next JSON message that has `expected_fields`, or the call's final message."""
    while True:
        frame = websocket.recv(timeout=TIMEOUT_SECONDS)
        if isinstance(frame, str):
            message = json.loads(frame)
            if "explanation" in message or (expected_fields and expected_fields.items() <= message.items()):
                return message


def extract_text(response):
    """Return a page's text without tags, with whitespace collapsed."""
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", response.text)).split())
