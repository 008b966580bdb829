"""Daemons behind Kamailio, with the shipped configuration files, and a PBX that calls them continuously."""

import asyncio
import os
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import httpx

from ivrasv.outcome import Outcome
from ivrasv.softphone.caller import SimulatedCaller
from ivrasv.softphone.voice import RecordedVoice
from ivrasv.telephony.server import TelephonyServer
from tests.support.clips import load_prompt_templates
from tests.support.daemon_process import IVRASV_COMMAND, DaemonSubprocess
from tests.support.legs import make_telephony_settings
from tests.support.paths import REPOSITORY_ROOT
from tests.support.programs import run_program
from tests.support.waiting import wait_until

PBX_HOST = "127.0.0.9"
CALL_INTERVAL_SECONDS = 2
MAX_CALL_COUNT = 400


def start_dispatcher(exit_stack, program, address="127.0.0.1:5060", destinations=None):
    """Start Kamailio. `destinations` replaces the shipped dispatcher.list."""
    # pytest's tmp_path can exceed the length limit of a Unix socket's path.
    directory = Path(exit_stack.enter_context(tempfile.TemporaryDirectory()))
    list_path = directory / "dispatcher.list"
    control_path = directory / "control"
    shipped_list = (REPOSITORY_ROOT / "kamailio/dispatcher.list").read_text()
    list_path.write_text(destinations or shipped_list.replace("2 sip:192.0.2.5", f"2 sip:{PBX_HOST}"))
    command = [
        *(program("kamailio"), "-DD", "-E", "-f", REPOSITORY_ROOT / "kamailio/kamailio.cfg", "-Y", directory),
        *(
            "-A",
            f"ADDRESS=udp:{address}",
            "-A",
            f'LIST="{list_path}"',
            "-A",
            f'CONTROL="unix:{control_path}"',
        ),
    ]
    exit_stack.enter_context(run_program(command, directory / "kamailio.log"))
    wait_until(control_path.exists)


def start_cluster_daemon(exit_stack, directory, instance, agi=None, **store_settings):
    """Start a daemon as ivrasv@.service does, with a separate data directory as on another host."""
    data_directory = directory / f"{instance}-{time.monotonic_ns()}"
    data_directory.mkdir()
    overrides = {f"STORE__{name.upper()}": value for name, value in store_settings.items()} | {
        "DATA": data_directory,
        "STORE__ERASURE_LIST": data_directory / "erasures",
        "VERIFICATION__MAX_PASSWORDS": 1,
        "CALLS__TICKET_WAIT": 60,
        "MONITORING__STREAM_LENGTH": 1000,
        # The impostor must be rejected by the voice score, and not by a lockout.
        "LOCKOUT__FAILURES": 1000,
        "LOCKOUT__FAILURES_IN_30_DAYS": 1000,
    }
    if agi:
        overrides["TELEPHONY__ASTERISK__AGI"] = agi
    environment = os.environ | {f"IVRASV_{name}": str(value) for name, value in overrides.items()}
    config_path = REPOSITORY_ROOT / "systemd/ivrasv.toml"
    log_path = data_directory / "log"
    address_flags = ["--sip", f"127.0.0.1:51{instance}", "--http", f"127.0.0.1:85{instance}"]
    command = [*IVRASV_COMMAND, "serve", "--config", config_path, *address_flags]
    process = exit_stack.enter_context(run_program(command, log_path, env=environment))
    return DaemonSubprocess(process, config_path, log_path)


@dataclass(eq=False)
class ClusterCall:
    is_genuine: bool
    caller_id: str
    start_phase: str
    end_phase: str | None = None
    ticket: dict | None = None
    daemon_port: int | None = None
    outcome: Outcome | None = None
    call_id: str | None = None

    @property
    def result(self):
        """The outcome's result, or "lost" if the call ended without one."""
        return str(self.outcome.result) if self.outcome else "lost"


class ClusterPbx:
    """Calls through Kamailio at a fixed rate, in a cycle: an impostor, John with a ticket, and John without.

    The test sets `phase`, which labels the start and the end of each call.
    """

    def __init__(self, api_token):
        self.calls = []
        self.phase = "start"
        self.telephony = TelephonyServer(
            make_telephony_settings({"listen": f"{PBX_HOST}:0"}, media_timeout=10)
        )
        # A keep-alive connection could be reused at the instant when the server closes it as idle.
        headers = {"Authorization": f"Bearer {api_token}", "Connection": "close"}
        self.api_client = httpx.AsyncClient(
            base_url="http://127.0.0.1:8502/v1", headers=headers, trust_env=False, timeout=60
        )
        self._genuine_voice = RecordedVoice.load_bundled("john").skip_enrolment_recordings()
        self._impostor_voice = RecordedVoice.load_bundled("rms")
        self._is_stopping = False

    async def run(self):
        async with asyncio.TaskGroup() as group:
            for call_index in range(MAX_CALL_COUNT):
                if self._is_stopping:
                    break
                group.create_task(self._place_call(call_index))
                await asyncio.sleep(CALL_INTERVAL_SECONDS)

    def stop(self):
        self._is_stopping = True

    def get_active_calls(self, daemon_port):
        return [call for call in self.calls if call.daemon_port == daemon_port and not call.end_phase]

    def get_calls_within(self, phase):
        return [call for call in self.calls if call.start_phase == call.end_phase == phase]

    async def _place_call(self, call_index):
        call = ClusterCall(
            is_genuine=call_index % 3 > 0, caller_id=f"555{call_index:04}", start_phase=self.phase
        )
        self.calls.append(call)
        if call_index % 3 == 1:
            response = await self.api_client.post("/tickets", json={"accounts": ["1001"]})
            call.ticket = response.json() if response.is_success else None
        leg = await self.telephony.dial(
            "sip:1001@127.0.0.1:5060", caller=call.caller_id, ticket=call.ticket and call.ticket["token"]
        )
        call.daemon_port = leg.session.dialog.remote_target.port
        voice = self._genuine_voice if call.is_genuine else self._impostor_voice
        call.outcome = (
            await SimulatedCaller(load_prompt_templates(), voice.render_text).run_call(leg)
        ).outcome
        call.call_id = call.outcome and leg.closing_message.get_header("X-Ivrasv-Call-Id")
        call.end_phase = self.phase
