"""A disposable overlay of this host, running systemd in namespaces that have no network access."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.support.manual import read_shell_script
from tests.support.paths import REPOSITORY_ROOT
from tests.support.waiting import wait_until

# The container cannot download anything. The `apt-get` stub therefore checks that each package is installed,
# and the `pip` stub mounts this interpreter, its packages and the checkout where the unit expects them.
OFFLINE_SETUP_SCRIPT = f"""
install /dev/stdin /usr/local/bin/apt-get <<'END'
#!/bin/sh -e
shift
dpkg -s "$@" > /dev/null
systemd-run --quiet --unit redis-server redis-server --bind 127.0.0.1 --save '' --dir /tmp
until redis-cli ping > /dev/null 2>&1; do sleep 0.1; done
END
install /dev/stdin /usr/local/bin/python3 <<'END'
#!/bin/sh -e
test "$*" = '-m venv /opt/ivrasv'
install -D /usr/local/lib/pip /opt/ivrasv/bin/pip
END
cat > /usr/local/lib/pip <<'END'
#!/bin/bash -e
mkdir -p /opt/ivrasv/{{python,packages,checkout}}
mount --bind {sys.base_prefix} /opt/ivrasv/python
mount --bind {sysconfig.get_path("purelib")} /opt/ivrasv/packages
mount --bind {REPOSITORY_ROOT} /opt/ivrasv/checkout
install /usr/local/lib/{{python,ivrasv}} /opt/ivrasv/bin/
END
cat > /usr/local/lib/python <<'END'
#!/bin/sh
export LD_LIBRARY_PATH=/opt/ivrasv/python/lib PYTHONPATH=/opt/ivrasv/checkout:/opt/ivrasv/packages
exec /opt/ivrasv/python/bin/python{sysconfig.get_python_version()} -P "$@"
END
cat > /usr/local/lib/ivrasv <<'END'
#!/bin/sh
# A loaded host must not cause a ticket timeout.
IVRASV_CALLS__TICKET_WAIT=60 exec /opt/ivrasv/bin/python -m ivrasv "$@"
END
"""


class SystemdContainer:
    """Runs commands in the namespaces of the container's init process."""

    def __init__(self, init_pid):
        self.root_directory = Path(f"/proc/{init_pid}/root")
        self._nsenter_command = ["nsenter", "--all", "--target", init_pid]

    def run(self, script, check=True):
        """Run `script` as root in the checkout, and return its standard output."""
        result = subprocess.run(
            [
                *self._nsenter_command,
                "bash",
                "-eo",
                "pipefail",
                "-c",
                f"umask 022; cd {REPOSITORY_ROOT}\n{script}",
            ],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            env={"PATH": "/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"},
        )
        print(f"$ {script}\n{result.stdout}{result.stderr}")
        assert not (check and result.returncode), result.stdout + result.stderr
        return result.stdout.strip()

    def run_manual_section(self, location):
        """Run the shell blocks at `location`, which is `page#anchor`."""
        return self.run(read_shell_script(location))


@pytest.fixture
def cgroup_directory():
    mounts = [line.split() for line in Path("/proc/mounts").read_text().splitlines()]
    cgroup_root = next((Path(mount[1]) for mount in mounts if mount[2] == "cgroup2"), None)
    if cgroup_root is None or os.geteuid():
        pytest.skip("systemd needs root and cgroup v2")
    current_cgroup = Path("/proc/self/cgroup").read_text().partition("0::/")[2].strip()
    directory = cgroup_root / current_cgroup / f"ivrasv-test-{os.getpid()}"
    directory.mkdir()
    yield directory
    wait_until(lambda: "populated 0" in (directory / "cgroup.events").read_text())
    for subdirectory, _, _ in directory.walk(top_down=False):
        subdirectory.rmdir()


@pytest.fixture
def systemd_container(program, cgroup_directory, tmp_path):
    program("systemctl")
    unshare_flags = "--pid --mount --net --uts --ipc --cgroup --kill-child"
    script = (
        f"echo $$ > {cgroup_directory}/cgroup.procs;"
        f" exec unshare {unshare_flags} {REPOSITORY_ROOT}/tests/system/boot {tmp_path}"
    )
    with subprocess.Popen(["bash", "-ec", script]) as unshare_process:
        try:
            children_path = Path(f"/proc/{unshare_process.pid}/task/{unshare_process.pid}/children")
            init_pid = wait_until(children_path.read_text).strip()
            wait_until(lambda: Path(f"/proc/{init_pid}/comm").read_text() == "systemd\n")
            container = SystemdContainer(init_pid)
            wait_until(lambda: container.run("systemctl is-system-running", check=False) == "running")
            container.run(OFFLINE_SETUP_SCRIPT)
            yield container
            container.run("journalctl -o cat -n 40", check=False)
        finally:
            unshare_process.kill()
