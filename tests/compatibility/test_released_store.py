"""A store, key file and backup that the release wrote open with all their contents.

Account 1001 is enrolled with the voice `john`. Account 1002 is enrolled with `cori`, and three failures
have turned its voice verification off. The voice `rms` is on the watchlist.
"""

import shutil

import httpx
import pytest

from tests.support.compatibility import (
    LOGIN_PASSWORD,
    RELEASE_DIRECTORY,
    UNENROLLED_REPETITION,
    create_api_client,
    find_differences,
    read_release_json,
    read_store_contents,
    request_json,
    run_store_command,
    serve_store,
    verify_upload,
    write_store_config,
)

RELEASED_CONTENTS = read_release_json("store-contents.json")
TOKENS = read_release_json("tokens.json")


@pytest.fixture(scope="module", params=["store", "backup"])
def directory(request, tmp_path_factory):
    """A directory with a copy of the released store, or with a store restored from the released backup."""
    directory = tmp_path_factory.mktemp(request.param)
    write_store_config(directory)
    data_directory = RELEASE_DIRECTORY / "data"
    if request.param == "store":
        shutil.copytree(data_directory, directory / "data")
        # Git does not record this mode, and the daemon requires it.
        (directory / "data" / "master.key").chmod(0o600)
    else:
        options = ("--key", data_directory / "master.key", "--erasures", data_directory / "erasures.jsonl")
        run_store_command(
            directory, "restore", RELEASE_DIRECTORY / "store.backup", *options, "--accept-stale"
        )
    return directory


@pytest.fixture(scope="module")
def client(directory):
    with serve_store(directory) as ready_event, create_api_client(ready_event, TOKENS["admin"]) as client:
        yield client


@pytest.fixture(scope="module", autouse=True)
def initial_contents(directory, client):
    """The contents after the daemon has started, and before any test has added calls."""
    return read_store_contents(directory, client, len(RELEASED_CONTENTS["audit"]))


def verify_voice(client, account_id, voice, repetition):
    outcome = verify_upload(client, account_id, voice, repetition)
    return outcome["result"], outcome["reason"]


@pytest.mark.parametrize("section", RELEASED_CONTENTS)
def test_contents_equal_released_contents(initial_contents, section):
    """The accounts include their model ids, so this also fails if a model was rebuilt."""
    assert RELEASED_CONTENTS[section]
    assert find_differences(RELEASED_CONTENTS[section], initial_contents[section]) == []


def test_stored_model_accepts_enrolled_voice(client):
    assert verify_voice(client, "1001", "john", UNENROLLED_REPETITION) == ("accept", "ok")


def test_stored_fingerprints_reject_replayed_enrolment(client):
    assert verify_voice(client, "1001", "john", 0) == ("reject", "replay")


def test_stored_watchlist_rejects_listed_voice(client):
    assert verify_voice(client, "1001", "rms", 0) == ("reject", "watchlist")


def test_stored_failures_block_account_until_unlocked(client):
    assert verify_voice(client, "1002", "cori", UNENROLLED_REPETITION) == ("reject", "locked")

    request_json(client, "POST", "/v1/accounts/1002/unlock")

    assert verify_voice(client, "1002", "cori", UNENROLLED_REPETITION) == ("accept", "ok")


def test_erased_account_stays_erased(client):
    assert client.get("/v1/accounts/erased").status_code == 404


def test_stored_opt_out_blocks_new_account(client):
    assert client.post("/v1/accounts", json={"id": "opted-out"}).status_code == 409


def test_stored_token_keeps_its_role(client):
    headers = {"Authorization": f"Bearer {TOKENS['read']}"}

    assert client.get("/v1/accounts", headers=headers).status_code == 200
    assert client.get("/v1/audit", headers=headers).status_code == 403


def test_stored_login_accepts_only_its_password(client):
    origin = str(client.base_url).rstrip("/")
    with httpx.Client(base_url=origin, headers={"Origin": origin}, trust_env=False, timeout=60) as browser:
        status_codes = [
            browser.post("/dashboard/sign-in", data={"name": "ana", "password": password}).status_code
            for password in ("an incorrect password", LOGIN_PASSWORD)
        ]

        assert status_codes == [403, 303]
        assert browser.get("/dashboard/calls").status_code == 200
