"""Marking calls as fraud, undoing the marks, and the watchlist entries that they add."""

import itertools

import pytest
from sqlalchemy import select

from ivrasv.services.watchlist import find_unusable_entries, rebuild_watchlist
from ivrasv.store import accounts, calls, schema, speaker_models
from ivrasv.store.backup import create_backup
from ivrasv.store.calls import Label
from ivrasv.store.enrolments import Mode
from ivrasv.store.errors import ConflictError, NotFoundError
from ivrasv.store.restore import restore_backup
from tests.support.services import (
    format_outcome,
    get_default_context,
    make_origin,
    run_enrolment,
    run_verification,
)


@pytest.fixture
def place_call(service, voices):
    """Return a function that calls account 1001, and returns the call's id."""

    def verify(voice_name="john", expected_result="accept"):
        origin = make_origin()
        assert run_verification(service, "1001", voices[voice_name], origin).result == expected_result
        return origin.id

    return verify


def get_account(service):
    return service.accounts.get_account("1001")


def get_enrolment_call_id(service):
    return get_account(service).enrolments[0].call_id


def add_adaptation(service, clock):
    clock.advance(60)
    with service.store.write_transaction() as tx:
        account = accounts.lock_account(tx, "1001")
        model = speaker_models.load_model(tx, account, account.model_id)
        speaker_models.add_adapted_model(tx, account, model.verifier_version, model.blob)
    clock.advance(60)


def read_voice_state(service):
    """Return every stored row that a mark may change, without the serial ids of fingerprints."""
    queries = [
        select(schema.metadata.tables[name]) for name in ("accounts", "enrolments", "models", "watchlist")
    ]
    queries += [select(*schema.fingerprints.c["permanent", "sealed"]), select(*schema.calls.c["id", "label"])]
    with service.store.read_transaction() as tx:
        return [set(map(tuple, tx.connection.execute(query))) for query in queries]


def get_generations(service):
    return [model.generation for model in get_account(service).models]


def test_mark_of_accepted_call_does_not_list_owner(service, place_call):
    call_id = place_call()

    report = service.admin.fraud.mark_fraud(call_id, actor="desk")

    assert (report.suspended, report.watchlist_entries) == ("1001", [])
    service.accounts.unlock_account("1001", actor="desk")
    place_call()


def test_mark_of_call_accepted_in_shadow_mode_does_not_list_owner(make_service, voices):
    service = make_service(verification={"shadow": True})
    origin = make_origin()
    run_verification(service, "1001", voices["john"], origin)
    status = service.admin.fraud.get_fraud_status(origin.id)
    assert (status.has_voiceprint, status.lists_voice_by_default) == (True, False)
    assert service.admin.fraud.mark_fraud(origin.id, actor="desk").watchlist_entries == []


def test_voice_of_marked_call_is_listed_once_on_request(service, place_call):
    call_id = place_call()
    service.admin.fraud.mark_fraud(call_id, actor="desk")

    report = service.admin.fraud.mark_fraud(call_id, list_voice=True, actor="analyst")

    [entry] = service.admin.system.list_watchlist()
    assert (entry.call_id, entry.has_call, entry.account, entry.added_by) == (
        call_id,
        True,
        "1001",
        "analyst",
    )
    status = service.admin.fraud.get_fraud_status(call_id)
    assert status.marked_by == "desk"
    assert (
        report.watchlist_entries
        == status.watchlist_entries
        == get_account(service).watchlist_entries
        == [entry.id]
    )
    with pytest.raises(ConflictError, match="already marked"):
        service.admin.fraud.mark_fraud(call_id, list_voice=True, actor="analyst")


@pytest.mark.parametrize(("list_voice", "expected_entry_count"), [(None, 1), (False, 0)])
def test_mark_of_rejected_call_lists_voice_by_default(service, place_call, list_voice, expected_entry_count):
    report = service.admin.fraud.mark_fraud(place_call("cori", "reject"), list_voice=list_voice, actor="desk")
    assert len(report.watchlist_entries) == expected_entry_count


def test_undo_restores_label_models_and_access(service, place_call, clock):
    add_adaptation(service, clock)
    call_id = place_call()
    add_adaptation(service, clock)
    service.admin.calls.label_call(call_id, Label.GENUINE, actor="desk")
    original_state = read_voice_state(service)
    mark_report = service.admin.fraud.mark_fraud(call_id, list_voice=True, actor="desk")
    assert get_generations(service) == [0, 1]
    with pytest.raises(ConflictError, match="Undo the mark"):
        service.admin.calls.label_call(call_id, Label.GENUINE, actor="desk")

    report = service.admin.fraud.unmark_fraud(call_id, actor="desk")

    assert (report.unsuspended, report.adaptations_restored, report.enrolment_restored) == ("1001", 1, False)
    assert report.watchlist_entries_removed == mark_report.watchlist_entries
    assert read_voice_state(service) == original_state
    place_call()
    with pytest.raises(ConflictError, match="not marked"):
        service.admin.fraud.unmark_fraud(call_id, actor="desk")


def test_undo_of_enrolment_mark_restores_voice_consent_and_cohort(service, place_call):
    call_id = get_enrolment_call_id(service)
    original_state = read_voice_state(service)
    assert service.admin.fraud.get_fraud_status(call_id).removes_enrolment
    service.admin.fraud.mark_fraud(call_id, actor="desk")
    assert get_account(service).enrolments == []
    assert not get_default_context(service).get_cohort_snapshot().members

    assert service.admin.fraud.unmark_fraud(call_id, actor="desk").enrolment_restored

    assert read_voice_state(service) == original_state
    assert len(get_default_context(service).get_cohort_snapshot().members) == 1
    place_call()


@pytest.mark.slow
def test_undo_of_overlapping_marks_in_any_order_leaves_effects_of_remaining_marks(service, place_call, clock):
    # Each call maps to the number of model generations that its mark leaves.
    model_counts = {get_enrolment_call_id(service): 0}
    for model_count in 1, 2:
        clock.advance(60)
        model_counts[place_call()] = model_count
        add_adaptation(service, clock)
    original_state = read_voice_state(service)

    for mark_order, undo_order in itertools.product(itertools.permutations(model_counts), repeat=2):
        for call_id in mark_order:
            service.admin.fraud.mark_fraud(call_id, list_voice=False, actor="desk")
        for undone_count, call_id in enumerate(undo_order, 1):
            service.admin.fraud.unmark_fraud(call_id, actor="desk")
            marked_ids = undo_order[undone_count:]
            account = get_account(service)
            assert len(account.models) == min(map(model_counts.get, marked_ids), default=3)
            assert {suspension.call_id for suspension in account.suspensions} == set(marked_ids)
        assert read_voice_state(service) == original_state


def test_undo_keeps_operator_suspension_and_rollback(service, place_call, clock):
    call_id = place_call()
    add_adaptation(service, clock)
    service.admin.fraud.mark_fraud(call_id, actor="desk")
    service.accounts.roll_back_adaptations("1001", actor="manager")
    account = service.accounts.suspend_account("1001", actor="manager")
    assert [(item.cause, item.by, item.call_id) for item in account.suspensions] == [
        ("fraud", "desk", call_id),
        ("operator", "manager", None),
    ]

    report = service.admin.fraud.unmark_fraud(call_id, actor="desk")

    assert (report.unsuspended, report.adaptations_restored, get_generations(service)) == (None, 0, [0])
    assert [suspension.cause for suspension in get_account(service).suspensions] == ["operator"]


def test_undo_keeps_newer_enrolment(service, voices):
    call_id = get_enrolment_call_id(service)
    service.admin.fraud.mark_fraud(call_id, actor="desk")
    service.accounts.unlock_account("1001", actor="desk")
    assert format_outcome(run_enrolment(service, "1001", voices["cori"], Mode.FIRST)) == "enrolled ok"
    new_account = get_account(service)

    assert not service.admin.fraud.unmark_fraud(call_id, actor="desk").enrolment_restored

    assert get_account(service) == new_account.model_copy(update={"watchlist_entries": []})


def test_undo_after_erasure_restores_no_voice(service):
    call_id = get_enrolment_call_id(service)
    service.admin.fraud.mark_fraud(call_id, actor="desk")
    service.accounts.erase_account("1001", actor="desk")
    service.accounts.add_account("1001", actor="desk")

    report = service.admin.fraud.unmark_fraud(call_id, actor="desk")

    assert (report.enrolment_restored, len(report.watchlist_entries_removed)) == (False, 1)
    assert get_account(service).status == "not-enrolled"


def test_mark_outlives_call_record_until_its_own_retention_ends(service, place_call, clock):
    call_ids = [place_call(), get_enrolment_call_id(service)]
    mark_times = []
    for call_id in call_ids:
        clock.advance(days=1)
        mark_times.append(clock())
        service.admin.fraud.mark_fraud(call_id, actor="desk")
    with service.store.write_transaction() as tx:
        calls.purge_calls(tx, records_before=mark_times[1], audio_before=0, limit=100)

    assert service.admin.fraud.unmark_fraud(call_ids[1], actor="desk").enrolment_restored
    with pytest.raises(NotFoundError):
        service.admin.fraud.unmark_fraud(call_ids[0], actor="desk")
    assert [suspension.call_id for suspension in get_account(service).suspensions] == call_ids[:1]


def test_mark_stored_by_release_can_be_undone(service, place_call):
    call_id = place_call()
    service.admin.fraud.mark_fraud(call_id, list_voice=True, actor="desk")
    with service.store.write_transaction() as tx:
        tx.connection.execute(schema.fraud_marks.delete())
    assert service.admin.fraud.get_fraud_status(call_id).marked_by == "desk"

    report = service.admin.fraud.unmark_fraud(call_id, actor="desk")

    assert (report.unsuspended, len(report.watchlist_entries_removed)) == ("1001", 1)
    assert service.admin.calls.get_call(call_id).label is None


@pytest.mark.parametrize("call_id", ["missing", "\0", "\ud800"], ids=ascii)
def test_unknown_call_is_not_found(service, call_id):
    for action in service.admin.fraud.mark_fraud, service.admin.fraud.unmark_fraud:
        with pytest.raises(NotFoundError):
            action(call_id, actor="desk")


def test_new_speaker_network_rebuilds_entries_with_audio_and_reports_others(service, place_call, voices):
    [entry_without_audio] = service.admin.fraud.mark_fraud(
        place_call("cori", "reject"), actor="desk"
    ).watchlist_entries
    [enrolment_entry] = service.admin.fraud.mark_fraud(
        get_enrolment_call_id(service), actor="desk"
    ).watchlist_entries
    context = get_default_context(service)
    versions = {context.verifier.voiceprint_version}
    assert find_unusable_entries(service.store, versions) == []
    with service.store.write_transaction() as tx:
        tx.connection.execute(schema.watchlist.update(), {"print_version": "previous"})
    assert find_unusable_entries(service.store, versions) == sorted([entry_without_audio, enrolment_entry])
    assert find_unusable_entries(service.store, versions, ignore_rebuildable=True) == [entry_without_audio]

    rebuild_watchlist(service.store, context)

    assert find_unusable_entries(service.store, versions) == [entry_without_audio]
    assert format_outcome(run_enrolment(service, "1002", voices["john"])) == "not-enrolled watchlist"


@pytest.mark.parametrize(
    "steps", ["backup mark restore undo", "backup mark undo restore", "mark backup undo restore"]
)
def test_restore_keeps_mark_and_its_undoing(service, place_call, tmp_path, steps):
    call_id = get_enrolment_call_id(service)
    original_state = read_voice_state(service)
    settings = service.settings
    backup_path = tmp_path / "store.backup"
    actions = {
        "backup": lambda: create_backup(service.store, backup_path, "desk"),
        "restore": lambda: restore_backup(
            backup_path, settings.data, settings.store, actor="desk", may_replace=True
        ),
        "mark": lambda: service.admin.fraud.mark_fraud(call_id, actor="desk"),
        "undo": lambda: service.admin.fraud.unmark_fraud(call_id, actor="desk"),
    }
    is_marked = False

    for step in steps.split():
        actions[step]()
        is_marked = {"mark": True, "undo": False}.get(step, is_marked)
        account = get_account(service)
        assert account.status == ("suspended" if is_marked else "enrolled")
        assert len(account.suspensions) == len(account.watchlist_entries) == is_marked
        assert len(account.enrolments) == (not is_marked)

    assert read_voice_state(service) == original_state
    place_call()
