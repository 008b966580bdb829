"""The dashboard's users and their sessions."""

import pytest

from ivrasv.errors import InputError
from ivrasv.services.admin.tokens import Role
from ivrasv.services.admin.users import MAX_LOGIN_ATTEMPTS, SESSION_TTL_SECONDS
from ivrasv.store.errors import ThrottledError
from tests.support.databases import read_store_files
from tests.support.web import LOGIN_PASSWORD

CLIENT_HOST = "192.0.2.1"


@pytest.fixture
def users(admin, fast_password_hashing):
    admin.users.add_user("desk", Role.HELP_DESK, LOGIN_PASSWORD, actor="test")
    return admin.users


def test_session_identifies_user_until_it_expires(users, admin, clock):
    session_token = users.sign_in("desk", LOGIN_PASSWORD, CLIENT_HOST)

    user = users.get_session_user(session_token)
    assert (user.actor, user.role) == ("login:desk", "help-desk")
    assert admin.system.export_audit_log(actor="test")[-1].action == "sign-in"
    clock.advance(SESSION_TTL_SECONDS)
    assert users.get_session_user(session_token) is None


def test_store_contains_no_plaintext_credentials(users, tmp_path):
    session_token = users.sign_in("desk", LOGIN_PASSWORD, CLIENT_HOST)

    stored_bytes = read_store_files(tmp_path)
    assert session_token.encode() not in stored_bytes
    assert LOGIN_PASSWORD.encode() not in stored_bytes


@pytest.mark.parametrize(
    ("name", "password"), [("desk", ""), ("Desk", LOGIN_PASSWORD), ("\0\ud800", "\ud800")]
)
def test_sign_in_with_wrong_credentials_fails(users, name, password):
    assert users.sign_in(name, password, CLIENT_HOST) is None


def test_session_ends_on_sign_out_or_password_reset_or_removal(users):
    for end_session in (
        users.sign_out,
        lambda _token: users.set_password("desk", LOGIN_PASSWORD, actor="test"),
        lambda _token: users.remove_user("desk", actor="test"),
    ):
        session_token = users.sign_in("desk", LOGIN_PASSWORD, CLIENT_HOST)
        assert users.get_session_user(session_token)
        end_session(session_token)
        assert users.get_session_user(session_token) is None


@pytest.mark.parametrize("name", ["desk", "nobody"])
def test_failed_sign_ins_throttle_only_their_client_address(users, clock, name):
    for _ in range(MAX_LOGIN_ATTEMPTS):
        assert users.sign_in("desk", LOGIN_PASSWORD, CLIENT_HOST)
        assert users.sign_in(name, "a wrong password", CLIENT_HOST) is None

    with pytest.raises(ThrottledError):
        users.sign_in(name, LOGIN_PASSWORD, CLIENT_HOST)
    assert users.sign_in("desk", LOGIN_PASSWORD, "192.0.2.2")
    clock.advance(3600)
    assert users.sign_in("desk", LOGIN_PASSWORD, CLIENT_HOST)


def test_invitation_is_exchanged_for_one_session(users):
    invitation = users.create_invitation("desk")
    assert users.get_session_user(invitation) is None

    session_token = users.accept_invitation(invitation)

    assert users.get_session_user(session_token).name == "desk"
    assert users.accept_invitation(invitation) is None
    assert users.accept_invitation(session_token) is None


def test_invitation_expires_after_ten_minutes(users, clock):
    invitation = users.create_invitation("desk")
    clock.advance(600)

    assert users.accept_invitation(invitation) is None


@pytest.mark.parametrize(
    ("name", "password", "expected_error"),
    [
        ("desk", LOGIN_PASSWORD, "already"),
        ("a b", LOGIN_PASSWORD, "not a valid login name"),
        ("new", "short", "12 to 256"),
    ],
)
def test_add_user_with_invalid_name_or_password_raises(users, name, password, expected_error):
    with pytest.raises(InputError, match=expected_error):
        users.add_user(name, Role.READ, password, actor="test")
