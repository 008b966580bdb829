"""A stateful property test of administrative actions, calls, backups, restores, key rotations and kills.

Its invariants are that nothing acknowledged is lost, except what a restore is meant to roll back, and that
nothing erased or revoked returns. A kill is a real SIGKILL of a forked process, in the middle of an action.
"""

import itertools
import os
import shutil
import signal
from contextlib import closing, suppress
from copy import deepcopy
from dataclasses import dataclass, field
from pathlib import Path

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test
from sqlalchemy import Engine, event, select

from ivrasv.errors import ConfigError, InputError
from ivrasv.store import accounts, audit, calls, cohorts, enrolments, key_backup, schema, speaker_models
from ivrasv.store.backup import create_backup
from ivrasv.store.calls import CallRecord, EncryptedCallData, VoicePrint
from ivrasv.store.enrolments import Consent, Mode
from ivrasv.store.restore import restore_backup
from ivrasv.store.settings import StoreSettings
from ivrasv.store.store import Store
from tests.support.databases import make_admin_services

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")]

EXAMPLE_COUNT = int(os.environ.get("IVRASVTEST_DURABILITY_EXAMPLES", "5"))
ACTION_KINDS = (
    *("enrol", "call", "suspend", "unlock", "erase", "opt-out", "opt-in", "fraud", "unmark"),
    *("add-token", "revoke-token", "add-login", "remove-login"),
)
NAMES = st.sampled_from("ab")
# The number of transaction starts, commits and fsyncs after which the process is killed, or None for no kill.
KILL_POINTS = st.one_of(st.none(), st.none(), st.integers(0, 4))


@dataclass(frozen=True)
class Action:
    kind: str
    name: str
    call_id: str
    """The id of a new call or enrolment, or of the call to mark."""


@dataclass
class State:
    """What the store must contain. `voices` maps each account to its enrolment's id, or to None."""

    voices: dict = field(default_factory=dict)
    suspended: set = field(default_factory=set)
    opted_out: set = field(default_factory=set)
    call_owners: dict = field(default_factory=dict)
    marked_calls: set = field(default_factory=set)
    tokens: set = field(default_factory=set)
    logins: set = field(default_factory=set)

    def apply_action(self, action, *, is_replay=False):
        """Apply an acknowledged action. A replay omits enrolments and calls, which are rolled back."""
        name = action.name
        match action.kind:
            case "enrol" if not is_replay:
                self.voices[name] = action.call_id
            case "enrol" if name in self.voices:
                self.voices[name] = None
            case "call" if not is_replay:
                self.call_owners[action.call_id] = name
            case "erase" | "opt-out":
                self.voices.pop(name, None)
                self.suspended.discard(name)
                self.call_owners |= {key: None for key, owner in self.call_owners.items() if owner == name}
        added_to = {"opt-out": self.opted_out, "add-token": self.tokens, "add-login": self.logins}
        removed_from = {"opt-in": self.opted_out, "revoke-token": self.tokens, "remove-login": self.logins}
        added_to.get(action.kind, set()).add(name)
        removed_from.get(action.kind, set()).discard(name)
        if action.kind == "fraud":
            self.marked_calls.add(action.call_id)
        if action.kind == "unmark":
            self.marked_calls.discard(action.call_id)
        if action.kind in ("suspend", "fraud") and name in self.voices:
            self.suspended.add(name)
        if action.kind == "unlock":
            self.suspended.discard(name)


@dataclass(frozen=True)
class Backup:
    path: Path
    key_path: Path
    state: State
    action_count: int


def read_state(store):
    admin = make_admin_services(store)
    with store.read_transaction() as tx:
        stored_accounts = accounts.query_accounts(tx, limit=100)
        voices = {account.id: enrolments.load_enrolment_audio(tx, account) for account in stored_accounts}
        call_records = calls.query_calls(tx, calls.CallFilter(), limit=None)
        marked_calls = set(tx.connection.scalars(select(schema.fraud_marks.c.call_id)))
        assert set(tx.connection.scalars(select(schema.watchlist.c.call_id))) == marked_calls
        return State(
            voices={name: audio[0].decode() if audio else None for name, audio in voices.items()},
            suspended={account.id for account in stored_accounts if account.suspended},
            opted_out={name for name in "ab" if accounts.has_opted_out(tx, name)},
            call_owners={record.id: record.details.account for record in call_records},
            marked_calls=marked_calls,
            tokens={token.name for token in admin.tokens.list_tokens()},
            logins={user.name for user in admin.users.list_users()},
        )


def enrol_account(store, action):
    with store.write_transaction() as tx:
        account = accounts.lock_account(tx, action.name) or accounts.create_account(tx, action.name)
        consent = Consent(action.call_id, 0, "notice", "me")
        enrolments.save_enrolment(tx, account, Mode.REPLACE, consent, action.call_id.encode())
        speaker_models.replace_models(tx, account, "v1", b"model")
        accounts.update_account(tx, account, vocabulary="en/digits", used_at=tx.now)
        cohorts.set_cohort_size(tx, "en/digits", 3)
        audit.record_action(tx, "me", "enrol", action.name)


def save_call(store, action):
    voiceprint = VoicePrint(vocabulary="en/digits", version="v1", blob=b"print")
    details = EncryptedCallData(account=action.name, prints=[voiceprint])
    with store.write_transaction() as tx:
        record = CallRecord(
            id=action.call_id, started_at=tx.now, purpose="verify", channel="sip", details=details
        )
        calls.save_call(tx, record)


def run_action(store, action):
    admin, name = make_admin_services(store), action.name
    {
        "enrol": lambda: enrol_account(store, action),
        "call": lambda: save_call(store, action),
        "suspend": lambda: admin.accounts.suspend_account(name, actor="me"),
        "unlock": lambda: admin.accounts.unlock_account(name, actor="me"),
        "erase": lambda: admin.accounts.erase_account(name, actor="me"),
        "opt-out": lambda: admin.accounts.opt_out(name, actor="me"),
        "opt-in": lambda: admin.accounts.opt_in(name, actor="me"),
        "fraud": lambda: admin.fraud.mark_fraud(action.call_id, actor="me"),
        "unmark": lambda: admin.fraud.unmark_fraud(action.call_id, actor="me"),
        "add-token": lambda: admin.tokens.create_token(name, "admin", actor="me"),
        "revoke-token": lambda: admin.tokens.revoke_token(name, actor="me"),
        "add-login": lambda: admin.users.add_user(name, "admin", "a password of a test", actor="me"),
        "remove-login": lambda: admin.users.remove_user(name, actor="me"),
    }[action.kind]()


def run_until_killed(function, kill_point):
    """Call `function(arm_kill)` in a child process, and return whether the kill interrupted it."""
    if child_pid := os.fork():
        exit_code = os.waitstatus_to_exitcode(os.waitpid(child_pid, 0)[1])
        assert exit_code in (0, -signal.SIGKILL)
        return exit_code != 0
    point_indexes, real_fsync = itertools.count(), os.fsync

    def kill_if_due(*_):
        if next(point_indexes) == kill_point:
            os.kill(os.getpid(), signal.SIGKILL)

    def arm_kill():
        for event_name in ("engine_connect", "commit"):
            event.listen(Engine, event_name, kill_if_due)
        os.fsync = lambda descriptor: (kill_if_due(), real_fsync(descriptor))

    try:
        function(arm_kill)
        os._exit(0)
    finally:
        os._exit(1)


class StoreMachine(RuleBasedStateMachine):
    def __init__(self, directory, create_database):
        super().__init__()
        self.directory, self.create_database = directory, create_database
        self.data_directory = directory / "data"
        self.settings = StoreSettings(url=create_database())
        self.state, self.actions, self.backups, self.audit_entries = State(), [], [], []
        self.serial_numbers = itertools.count()

    def open_store(self):
        return closing(Store(self.data_directory, self.settings))

    def run_on_store(self, function, kill_point):
        """Call `function(store)`, and return whether it was killed."""

        def open_and_run(arm_kill):
            with self.open_store() as store:
                arm_kill()
                function(store)

        if kill_point is None:
            open_and_run(lambda: None)
            return False
        return run_until_killed(open_and_run, kill_point)

    def check_store(self, *allowed_states):
        """Check the invariants, and adopt the one of `allowed_states` that the store has."""
        with self.open_store() as store:
            self.state = read_state(store)
            with store.read_transaction() as tx:
                audit_entries = tx.connection.execute(select(schema.audit).order_by(schema.audit.c.id)).all()
        assert self.state in allowed_states
        assert audit_entries[: len(self.audit_entries)] == self.audit_entries
        self.audit_entries = audit_entries

    def is_valid(self, kind, name):
        state = self.state
        if kind in ("call", "suspend", "unlock", "erase"):
            return name in state.voices
        members = state.tokens if "token" in kind else state.logins if "login" in kind else state.opted_out
        if kind in ("opt-in", "revoke-token", "remove-login"):
            return name in members
        return kind == "opt-out" or name not in members

    @initialize()
    def create_store(self):
        for kind in ("enrol", "call", "add-token", "add-login"):
            self.perform_action(ACTION_KINDS.index(kind), "a", None)
        self.back_up_store(None)

    @rule(kind_index=st.integers(0, len(ACTION_KINDS) - 1), name=NAMES, kill_point=KILL_POINTS)
    def perform_action(self, kind_index, name, kill_point):
        """Perform the first action, from `kind_index` on, that is valid in the current state."""
        call_ids = sorted(key for key, owner in self.state.call_owners.items() if owner == name)
        for kind in ACTION_KINDS[kind_index:] + ACTION_KINDS:
            if kind in ("fraud", "unmark"):
                valid_ids = [
                    key for key in call_ids if (key in self.state.marked_calls) == (kind == "unmark")
                ]
                if valid_ids:
                    action = Action(kind, name, valid_ids[0])
                    break
            elif self.is_valid(kind, name):
                action = Action(kind, name, f"id-{next(self.serial_numbers)}")
                break
        previous_state, previous_entry_count = self.state, len(self.audit_entries)
        expected_state = deepcopy(previous_state)
        expected_state.apply_action(action)
        # Undoing a mark lifts the suspension unless it has another cause, which the fraud tests cover.
        unsuspended_state = deepcopy(expected_state)
        unsuspended_state.suspended.discard(name)
        allowed_states = [expected_state, unsuspended_state] if kind == "unmark" else [expected_state]

        is_killed = self.run_on_store(lambda store: run_action(store, action), kill_point)

        self.check_store(*allowed_states, *[previous_state] * is_killed)
        if len(self.audit_entries) > previous_entry_count:
            assert self.state in allowed_states
            self.actions.append(action)
            if kind == "unmark" and name not in self.state.suspended:
                self.actions.append(Action("unlock", name, ""))

    @rule(kind_indexes=st.lists(st.integers(0, len(ACTION_KINDS) - 1), min_size=2, max_size=4), name=NAMES)
    def perform_several_actions(self, kind_indexes, name):
        for kind_index in kind_indexes:
            self.perform_action(kind_index, name, None)

    @rule(kill_point=KILL_POINTS)
    def back_up_store(self, kill_point):
        path, key_path = self.directory / f"backup-{next(self.serial_numbers)}", self.save_key()
        is_killed = self.run_on_store(lambda store: create_backup(store, path, "me"), kill_point)
        assert is_killed or path.exists()
        if path.exists():
            self.backups.append(Backup(path, key_path, self.state, len(self.actions)))
        self.check_store(self.state)

    def save_key(self):
        key_path = self.directory / f"key-{next(self.serial_numbers)}"
        self.run_on_store(lambda store: key_backup.save_key_backup(store, key_path, "me"), None)
        return key_path

    @rule(kill_point=st.none() | st.integers(0, 9))
    def rotate_key(self, kill_point):
        self.save_key()
        self.run_on_store(
            lambda store: make_admin_services(store).system.rotate_master_key(actor="me"), kill_point
        )
        with self.open_store() as store, suppress(InputError):
            # This must be refused if the key has changed, and so has no copy.
            if not key_backup.has_key_backup(store):
                make_admin_services(store).system.rotate_master_key(actor="me")
                pytest.fail("an unsaved key was rotated")
        self.check_store(self.state)

    @rule(
        backup_index=st.integers(0, 9),
        loss=st.sampled_from([None, "database", "host"]),
        kill_point=st.none() | st.integers(0, 40),
    )
    def restore_store(self, backup_index, loss, kill_point):
        backup = self.backups[backup_index % len(self.backups)]
        expected_state = deepcopy(backup.state)
        for action in self.actions[backup.action_count :]:
            expected_state.apply_action(action, is_replay=True)
        journal_paths = self.lose_store(loss) if loss else None

        def run_restore(arm_kill):
            arm_kill()
            restore_backup(
                *(backup.path, self.data_directory, self.settings),
                actor="me",
                key_path=backup.key_path,
                journal_paths=journal_paths,
                may_replace=True,
                accept_stale=loss == "host",
            )

        if kill_point is not None:
            run_until_killed(run_restore, kill_point)
            # After a loss, the store is either restored or refuses to open.
            with suppress(*[ConfigError] * bool(loss)):
                Store(self.data_directory, self.settings, create=loss != "host").close()
                self.check_store(expected_state, *[self.state] * (not loss))
        run_restore(lambda: None)
        self.check_store(expected_state)

    def lose_store(self, loss):
        """Destroy the database or the whole host, and return the journals to restore with."""
        self.create_database()
        for path in self.data_directory.glob("ivrasv.db*"):
            path.unlink()
        if loss == "database":
            return None
        copy_path = Path(shutil.copy(self.data_directory / "erasures.jsonl", self.directory / "journal"))
        shutil.rmtree(self.data_directory)
        return [copy_path]


@pytest.mark.parametrize("dialect", ["sqlite", "postgresql"])
def test_random_histories_lose_and_revive_nothing(
    dialect, request, tmp_path_factory, fast_password_hashing, monkeypatch
):
    # The calls have stub voiceprints, which can't be averaged.
    monkeypatch.setattr("ivrasv.voice.watchlist.average_voiceprints", lambda blobs: blobs[0])
    create_database = (
        request.getfixturevalue("postgresql").create_database if dialect == "postgresql" else None
    )
    run_state_machine_as_test(
        lambda: StoreMachine(tmp_path_factory.mktemp("history"), create_database or (lambda: None)),
        settings=settings(
            max_examples=EXAMPLE_COUNT,
            stateful_step_count=20,
            phases=[Phase.generate],
            suppress_health_check=list(HealthCheck),
        ),
    )
