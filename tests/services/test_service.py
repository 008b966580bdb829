import pytest

from ivrasv.errors import InputError
from ivrasv.services.settings import LockoutSettings, VerificationSettings
from tests.support.services import (
    CONSENT_TEXT,
    format_outcome,
    get_default_context,
    record_failed_attempts,
    run_verification,
)


def test_reload_settings_reaches_sessions_and_admin_services(service):
    new_values = {
        "lockout": LockoutSettings(failures=1),
        "verification": VerificationSettings(false_accepts=0.01),
    }
    service.reload_settings(service.settings.model_copy(update=new_values))

    record_failed_attempts(service, "1001", count=2)

    account = service.accounts.get_account("1001")
    assert (account.status, account.failures) == ("locked", 1)
    assert get_default_context(service).verifier.false_accept_rate == 0.01


def test_reload_settings_with_invalid_value_changes_nothing(open_service):
    service = open_service()
    settings = service.settings
    verifier = get_default_context(service).verifier
    invalid_verification = VerificationSettings(false_accepts=0.01, password_length=4)

    with pytest.raises(InputError, match="12 bits"):
        service.reload_settings(settings.model_copy(update={"verification": invalid_verification}))

    assert service.settings is settings
    assert get_default_context(service).verifier is verifier


def test_enrol_from_audio_stores_usable_model(open_service, voices):
    service = open_service()
    voice = voices["john"]

    outcome = service.enrol_from_audio("7", voice.render_text, actor="test", consent_text=CONSENT_TEXT)

    assert format_outcome(outcome) == "enrolled ok"
    assert format_outcome(run_verification(service, "7", voice)) == "accept ok"
    assert sorted(service.get_unit_ranking("7").units) == list("0123456789")
    assert service.get_unit_ranking("404") is None


def test_enrol_from_audio_for_enrolled_account_requests_no_audio(service):
    outcome = service.enrol_from_audio("1001", pytest.fail, actor="test", consent_text=CONSENT_TEXT)
    assert format_outcome(outcome) == "not-enrolled already-enrolled"
