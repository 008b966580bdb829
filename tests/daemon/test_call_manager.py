import pytest

from ivrasv.daemon.call_manager import select_call_flow
from ivrasv.daemon.settings import Settings
from ivrasv.dialog.enrolment import run_code_enrolment_flow
from ivrasv.dialog.verification import run_dtmf_verification_flow
from ivrasv.telephony.leg import CallInfo


@pytest.mark.parametrize(
    ("dialled", "expected_flow"),
    [
        ("700", run_dtmf_verification_flow),
        ("verify", run_dtmf_verification_flow),
        ("enrol", run_code_enrolment_flow),
    ],
)
def test_select_call_flow_with_reserved_number_claims_no_account(dialled, expected_flow):
    registration = {"server": "127.0.0.1:1", "user": "700", "password": "p"}
    settings = Settings.model_validate({"telephony": {"sip": {"registrations": [registration]}}})
    assert select_call_flow(CallInfo("sip", "", dialled=dialled, own_pbx=True), settings) is expected_flow
