import re

import pytest

from ivrasv.services.call_events import mask_caller_id
from ivrasv.services.schemas import Preferences
from ivrasv.store.calls import CallTimings
from tests.support.services import answer_passwords, make_origin

COMMON_KEYS = {
    "call_id",
    "purpose",
    "route",
    "peer",
    "caller",
    "result",
    "reason",
    "account_pseudonym",
    "score",
}
SCORING_KEYS = {"scores", "threshold", "model_id", "model_source", "verifier_version", "cohort_version"}


def test_call_event_of_verification_has_scoring_keys(service, voices):
    session = service.start_verification(make_origin("+442079460123"), ["1001"])
    fields = session.build_call_event(answer_passwords(session, voices["john"])).to_fields()
    assert set(fields) == COMMON_KEYS | SCORING_KEYS
    assert fields["caller"] == "**********123"


def test_call_event_names_account_by_pseudonym_that_erasure_destroys(service, voices):
    def get_pseudonym():
        session = service.start_verification(make_origin(), ["1001"])
        return session.build_call_event(session.close()).account_pseudonym

    pseudonym = get_pseudonym()
    assert re.fullmatch("[0-9a-f]{12}", pseudonym)
    assert get_pseudonym() == pseudonym
    service.accounts.erase_account("1001", actor="test")
    assert get_pseudonym() is None
    service.accounts.add_account("1001", Preferences(), actor="test")
    assert get_pseudonym() not in (None, pseudonym)


@pytest.mark.parametrize("entered_digits", ["73519046", "02079460958"])
def test_call_event_omits_digits_entered_at_account_prompt(open_service, entered_digits):
    service = open_service()
    for session in (
        service.start_verification(make_origin(), [entered_digits]),
        service.start_enrolment_by_code(make_origin(), entered_digits, "1"),
        service.create_empty_session(make_origin(), entered_digits),
    ):
        event = session.build_call_event(session.close())
        assert event.account_pseudonym is None
        assert entered_digits not in event.model_dump_json()


def test_call_event_with_leg_metrics_omits_unknown_verdict_delay(open_service):
    session = open_service().create_empty_session(make_origin())
    event = session.build_call_event(session.close())
    media_statistics = {"codec": "PCMU", "encrypted": False, "packets": 50, "lost": 1}

    fields = event.with_leg_metrics(CallTimings(call_s=1.5, line=media_statistics), "a@pbx").to_fields()

    assert set(event.to_fields()) == COMMON_KEYS
    assert fields == event.to_fields() | media_statistics | {"call_s": 1.5, "sip_call_id": "a@pbx"}


@pytest.mark.parametrize(
    ("caller_id", "expected"), [("+442079460123", "**********123"), ("201", "**1"), ("", "")]
)
def test_mask_caller_id_shows_at_most_one_third(caller_id, expected):
    assert mask_caller_id(caller_id) == expected
