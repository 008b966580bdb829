"""Runs nginx as a reverse proxy that terminates TLS, with the `location` block from the manual."""

import re
import socket
from contextlib import contextmanager

from tests.support.paths import REPOSITORY_ROOT
from tests.support.programs import run_program
from tests.support.waiting import wait_until

DOCUMENTED_UPSTREAM = "http://127.0.0.1:8470"
_TEMPORARY_PATH_NAMES = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")


def find_free_tcp_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def _is_listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def run_nginx(nginx_path, directory, upstream_origin, certificate):
    """Yield the HTTPS origin of a proxy for `upstream_origin`."""
    manual = (REPOSITORY_ROOT / "docs/dashboard.md").read_text()
    location_block = re.search("```nginx\n(.*?)```", manual, re.DOTALL)[1]
    assert DOCUMENTED_UPSTREAM in location_block
    port = find_free_tcp_port()
    temporary_paths = "".join(f"{name}_temp_path {directory}/{name};\n" for name in _TEMPORARY_PATH_NAMES)
    config_path = directory / "nginx.conf"
    config_path.write_text(f"""
        daemon off;
        master_process off;
        pid {directory}/nginx.pid;
        events {{}}
        http {{
            access_log off;
            {temporary_paths}
            server {{
                listen 127.0.0.1:{port} ssl;
                ssl_certificate {certificate};
                ssl_certificate_key {certificate};
                {location_block.replace(DOCUMENTED_UPSTREAM, upstream_origin)}
            }}
        }}
    """)
    with run_program([nginx_path, "-e", "stderr", "-c", config_path], directory / "nginx.log"):
        wait_until(lambda: _is_listening(port), 30)
        yield f"https://127.0.0.1:{port}"
