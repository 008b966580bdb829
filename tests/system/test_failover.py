"""A PostgreSQL failover to a synchronous standby, during a call."""

import signal
import tempfile
import threading
from contextlib import closing
from pathlib import Path

import pytest

from ivrasv.store.backup import create_backup
from ivrasv.store.restore import restore_backup
from ivrasv.store.settings import StoreSettings
from ivrasv.store.store import Store
from tests.support.call_harness import get_result_and_reason, run_daemon
from tests.support.databases import PostgresServer
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow


@pytest.fixture
def replicated_servers(postgresql):
    """A primary with the empty database `ivrasv`, and its synchronous standby."""
    with (
        tempfile.TemporaryDirectory() as primary_directory,
        tempfile.TemporaryDirectory() as standby_directory,
    ):
        primary = PostgresServer(postgresql.bin_directory, Path(primary_directory))
        primary.create_database()
        standby = PostgresServer(postgresql.bin_directory, Path(standby_directory), primary)
        with primary.connect() as connection:
            connection.execute("ALTER SYSTEM SET synchronous_standby_names = '*'")
            connection.execute("SELECT pg_reload_conf()")
            query = "SELECT 1 FROM pg_stat_replication WHERE sync_state = 'sync'"
            wait_until(lambda: connection.execute(query).fetchone())
        yield primary, standby
        standby.stop()
        primary.stop()


async def test_call_during_failover_is_accepted_and_recorded(
    replicated_servers, enrolled_data_directory, john_voice, tmp_path
):
    primary, standby = replicated_servers
    # The standby is listed first, so that only `target_session_attrs` can select the primary.
    url = f"postgresql://test@/ivrasv?host={standby.directory},{primary.directory}"
    with closing(Store(enrolled_data_directory, StoreSettings())) as sqlite_store:
        create_backup(sqlite_store, tmp_path / "backup", "me")
    restore_backup(tmp_path / "backup", enrolled_data_directory, StoreSettings(url=url), actor="me")

    def promote_standby():
        # The daemon's failed attempt shows that it tries to reconnect while there is no primary.
        wait_until(lambda: count_standby_sessions() > initial_session_count + 1)
        monitor_connection.execute("SELECT pg_promote()")

    def count_standby_sessions():
        query = "SELECT sessions FROM pg_stat_database WHERE datname = 'ivrasv'"
        return monitor_connection.execute(query).fetchone()[0]

    def crash_primary_after_first_password(transcript, _):
        nonlocal initial_session_count
        if transcript.texts and primary.process.poll() is None:
            initial_session_count = count_standby_sessions()
            # SIGQUIT is an immediate shutdown, without a checkpoint.
            primary.process.send_signal(signal.SIGQUIT)
            primary.process.wait()
            promotion_thread.start()
        return False

    initial_session_count = 0
    promotion_thread = threading.Thread(target=promote_standby)
    with standby.connect() as monitor_connection:
        async with run_daemon(enrolled_data_directory, store={"url": url}) as harness:
            admin = harness.service.admin
            admin.accounts.opt_out("1002", actor="me")
            transcript = await harness.place_call(
                "1001", john_voice.render_text, should_hang_up=crash_primary_after_first_password
            )
            promotion_thread.join()

            assert get_result_and_reason(transcript) == ("accept", "ok")
            assert admin.accounts.get_account("1001").failures == 0
            assert (await harness.place_call("1002", john_voice.render_text)).outcome.reason == "opted-out"

    with standby.connect("ivrasv") as connection:
        assert connection.execute("SELECT count(*) FROM calls WHERE result = 'accept'").fetchone() == (1,)
