"""The policy of an address that is both a registrar and a listed peer."""

from types import SimpleNamespace

import pytest

from ivrasv.telephony.admission import AdmissionController
from ivrasv.telephony.settings import Registration, TelephonySettings

HOST = "127.0.0.2"


def create_admission(peer_options, *registration_options, legs=()):
    overrides = {} if peer_options is None else {"peers": [{"addresses": ["127.0.0.0/30"], **peer_options}]}
    admission = AdmissionController(TelephonySettings(**overrides), lambda: legs, lambda: 0.0)
    for options in registration_options:
        admission.set_registrar_hosts(
            Registration(server="h:5060", user="7", password="p", **options), {HOST}
        )
    return admission


@pytest.mark.parametrize("option", ["own_pbx", "require_srtp", "nat"])
def test_option_of_any_entry_applies(option):
    enabled = {option: True}

    for entries in (enabled, {}), ({}, enabled), ({}, {}, enabled):
        assert getattr(create_admission(*entries).get_policy(HOST), option)
    assert not getattr(create_admission({}, {}).get_policy(HOST), option)


def test_explicit_false_overrides_own_pbx_of_other_entry():
    assert not create_admission({"own_pbx": True}, {"own_pbx": False}).is_own_pbx(HOST)
    assert not create_admission({"own_pbx": False}, {"own_pbx": True}).is_own_pbx(HOST)


def test_default_peer_does_not_make_local_registrar_own_pbx():
    assert not create_admission(None, {}).is_own_pbx(HOST)


def test_registrar_shares_call_limit_of_its_peer():
    leg = SimpleNamespace(call=SimpleNamespace(source="127.0.0.3"))

    admission = create_admission({"max_calls": 1}, {}, legs=[leg])

    assert admission.check_capacity(HOST) == "the peer's max_calls reached"
