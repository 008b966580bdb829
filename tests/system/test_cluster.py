"""Two daemons behind real Kamailio, with real PostgreSQL and Redis, while each component fails in turn."""

import asyncio
from collections import Counter
from contextlib import closing

import pytest

from ivrasv.outcome import Result
from ivrasv.services.admin import AdminServices
from ivrasv.services.admin.tokens import Role
from ivrasv.services.settings import CurrentSettings, ServiceSettings
from ivrasv.softphone.caller import SimulatedCaller
from ivrasv.store.backup import create_backup
from ivrasv.store.calls import CallFilter
from ivrasv.store.restore import restore_backup
from ivrasv.store.settings import StoreSettings
from ivrasv.store.store import Store
from ivrasv.telephony.server import CallFailedError, TelephonyServer
from tests.support.asterisk import AsteriskPbx
from tests.support.clips import load_prompt_templates
from tests.support.cluster import PBX_HOST, ClusterPbx, start_cluster_daemon, start_dispatcher
from tests.support.daemon_process import http_get
from tests.support.legs import make_telephony_settings
from tests.support.waiting import async_wait_until, wait_until

pytestmark = [pytest.mark.peers, pytest.mark.usefixtures("network_namespace")]

FIRST_PORT = 5101
SECOND_PORT = 5102
BOTH_PORTS = {FIRST_PORT, SECOND_PORT}


@pytest.fixture
def shared_store(enrolled_data_directory, postgresql, tmp_path):
    """John's store, moved from SQLite to PostgreSQL, and the settings with which a daemon opens it."""
    url = postgresql.create_database()
    key_path = enrolled_data_directory / "master.key"
    settings = StoreSettings(url=url, master_key=key_path)
    with closing(Store(enrolled_data_directory, StoreSettings())) as sqlite_store:
        create_backup(sqlite_store, tmp_path / "backup", "me")
    restore_backup(tmp_path / "backup", enrolled_data_directory, settings, actor="me")
    with closing(Store(enrolled_data_directory, settings)) as store:
        yield store, {"url": url, "master_key": key_path}


@pytest.mark.parametrize(("source_host", "status"), [("127.0.0.8", 403), ("127.0.0.1", 403), (PBX_HOST, 503)])
async def test_dispatcher_without_daemons_rejects_call_by_source(exit_stack, program, source_host, status):
    start_dispatcher(exit_stack, program)
    async with TelephonyServer(make_telephony_settings({"listen": f"{source_host}:0"})) as client:
        with pytest.raises(CallFailedError) as error:
            await client.dial("sip:1001@127.0.0.1:5060")
    assert error.value.status == status


@pytest.mark.timeout(1200)
async def test_cluster_with_each_component_failing_keeps_serving_calls(
    exit_stack, program, shared_store, postgresql, redis_server, tmp_path
):
    async def start_instance(instance):
        return await asyncio.to_thread(
            start_cluster_daemon, exit_stack, tmp_path, instance, redis_url=redis_server.url, **store_settings
        )

    async def wait_during_traffic(condition):
        await async_wait_until(lambda: condition() or traffic_task.done(), 180)
        assert not traffic_task.done(), traffic_task.result()

    async def wait_for_accepts(phase, ports):
        """Start `phase`, and wait until each daemon in `ports` has accepted John within it."""
        with postgresql.connect("ivrasv") as connection:
            # A bundled voice has few recordings, and reused ones would be rejected as replays.
            connection.execute("DELETE FROM fingerprints WHERE NOT permanent")
        pbx.phase = phase
        await wait_during_traffic(
            lambda: (
                ports <= {call.daemon_port for call in pbx.get_calls_within(phase) if call.result == "accept"}
            )
        )

    async def wait_for_new_call_on_first_daemon():
        earlier_count = len(pbx.calls)
        await wait_during_traffic(
            lambda: any(call.daemon_port == FIRST_PORT for call in pbx.calls[earlier_count:])
        )

    def read_call_events():
        return {event["call_id"]: event for daemon in daemons for event in daemon.read_events("call")}

    def get_model_sources(phase):
        events = read_call_events()
        call_ids = {call.call_id for call in pbx.get_calls_within(phase)}
        return {events[call_id]["model_source"] for call_id in call_ids & events.keys()}

    store, store_settings = shared_store
    admin = AdminServices(store, CurrentSettings(ServiceSettings()))
    daemons = [await start_instance("01"), await start_instance("02")]
    start_dispatcher(exit_stack, program)
    pbx = ClusterPbx(admin.tokens.create_token("pbx", Role.PBX, actor="me"))
    async with pbx.telephony, pbx.api_client:
        traffic_task = asyncio.create_task(pbx.run())
        await wait_for_accepts("both", BOTH_PORTS)

        await wait_for_new_call_on_first_daemon()
        drained_calls = pbx.get_active_calls(FIRST_PORT)
        pbx.phase = "drain"
        daemons[0].process.terminate()
        await wait_during_traffic(lambda: daemons[0].process.poll() is not None)
        assert daemons[0].process.returncode == 0
        pbx.phase = "restart"
        daemons.append(await start_instance("01"))

        await wait_for_new_call_on_first_daemon()
        daemons[-1].process.kill()
        pbx.phase = "kill"
        # These include calls whose 200 response from the killed daemon has not been read yet.
        calls_active_at_kill = [call for call in pbx.calls if not call.end_phase]
        await wait_for_accepts("kill", {SECOND_PORT})
        daemons.append(await start_instance("01"))

        redis_server.stop()
        await wait_for_accepts("no redis", BOTH_PORTS)
        redis_server.start()

        pbx.phase = "postgresql stopping"
        await asyncio.to_thread(postgresql.stop)
        try:
            pbx.phase = "no postgresql"
            await wait_during_traffic(
                lambda: {call.daemon_port for call in pbx.get_calls_within("no postgresql")} == BOTH_PORTS
            )
            assert http_get(daemons[1], "/readyz").status_code == 503
        finally:
            pbx.phase = "postgresql starting"
            await asyncio.to_thread(postgresql.start)

        await wait_for_accepts("recovered", BOTH_PORTS)
        await wait_during_traffic(lambda: "redis" in get_model_sources("recovered"))
        await wait_during_traffic(
            lambda: any(
                call.ticket and call.daemon_port == FIRST_PORT and call.result == "accept"
                for call in pbx.calls
            )
        )
        pbx.stop()
        await traffic_task
        assert http_get(daemons[1], "/readyz").status_code == 200
    print(*Counter((call.start_phase, call.is_genuine, call.result) for call in pbx.calls).items(), sep="\n")

    assert drained_calls
    assert [call for call in drained_calls if call.result in ("lost", "error")] == []
    lost_calls = [call for call in pbx.calls if call.result == "lost"]
    assert lost_calls
    assert all(call in calls_active_at_kill and call.daemon_port == FIRST_PORT for call in lost_calls)
    outage_outcomes = {(call.result, call.outcome.reason) for call in pbx.get_calls_within("no postgresql")}
    assert outage_outcomes == {("error", "unavailable")}
    # Only a call that was active during the database outage may fail.
    for call in (call for call in pbx.calls if call.result == "error"):
        assert call.start_phase != "recovered"
        assert "postgresql" in call.end_phase or call.end_phase == "recovered"

    impostor_calls = [call for call in pbx.calls if not call.is_genuine]
    assert {call.result for call in impostor_calls} <= {"reject", "inconclusive", "error", "lost"}
    recorded_accepts = admin.calls.list_calls(CallFilter(result=Result.ACCEPT), limit=1000)
    assert {record.caller for record in recorded_accepts}.isdisjoint(
        call.caller_id for call in impostor_calls
    )

    accepted_calls = [call for call in pbx.calls if call.result == "accept"]
    for call in accepted_calls:
        assert admin.calls.get_call(call.call_id).result == "accept"
        assert call.ticket is None or call.ticket["call_id"] == call.call_id
    # A call is logged just after its BYE, so the killed daemon may not have logged its last call.
    optional_ids = {
        call.call_id
        for call in accepted_calls
        if call.daemon_port == FIRST_PORT and call.start_phase == "restart"
    }
    expected_ids = {call.call_id for call in accepted_calls + pbx.get_calls_within("no redis")}
    wait_until(lambda: expected_ids - optional_ids <= read_call_events().keys())
    events = read_call_events()
    assert {events[call.call_id]["result"] for call in accepted_calls if call.call_id in events} == {"accept"}
    assert get_model_sources("no redis") == {"sql"}
    assert redis_server.client.xlen("ivrasv:calls")


async def test_asterisk_call_while_agi_daemon_drains_is_accepted(
    exit_stack, program, shared_store, john_voice, tmp_path, telephony_client
):
    _, store_settings = shared_store
    agi_daemon = start_cluster_daemon(exit_stack, tmp_path, "01", agi="127.0.0.1:4573", **store_settings)
    sip_daemon = start_cluster_daemon(exit_stack, tmp_path, "02", **store_settings)
    start_dispatcher(exit_stack, program, "127.0.0.1:5070", "1 sip:127.0.0.1:5102\n2 sip:127.0.0.1 4\n")
    pbx = AsteriskPbx(exit_stack, tmp_path, telephony_client, 22)
    prompt_received = asyncio.Event()
    caller = SimulatedCaller(
        load_prompt_templates(), john_voice.render_text, on_entry=lambda _: prompt_received.set()
    )
    caller_task = asyncio.create_task(caller.run_call(await pbx.dial("verify1001", "john")))
    await asyncio.wait_for(prompt_received.wait(), 60)

    agi_daemon.process.terminate()
    report = await pbx.wait_for_report("john")
    caller_task.cancel()

    assert report[1:4] == ["accept", "ok", "1001"]
    assert [event["call_id"] for event in sip_daemon.wait_for_call_events(1)] == [report[5]]
    assert await asyncio.to_thread(agi_daemon.process.wait, 60) == 0
