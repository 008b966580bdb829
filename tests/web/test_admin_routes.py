"""The API's routes for fraud marks and erasure."""

import pytest
from fastapi.testclient import TestClient

from ivrasv.services.admin.tokens import Role
from ivrasv.web.app import create_app
from tests.support.services import make_origin, run_verification


@pytest.fixture
def client(service):
    token = service.admin.tokens.create_token("crm", Role.ADMIN, actor="test")
    app = create_app(service, is_ready=lambda: True)
    return TestClient(app, "http://127.0.0.1/v1", headers={"Authorization": f"Bearer {token}"})


@pytest.fixture
def fraud_path(service, voices):
    """The fraud route of an accepted call to account 1001."""
    origin = make_origin()
    assert run_verification(service, "1001", voices["john"], origin).result == "accept"
    return f"/calls/{origin.id}/fraud"


def test_fraud_mark_lists_accepted_voice_on_request_and_can_be_undone(client, fraud_path):
    assert client.post(fraud_path).json()["watchlist_entries"] == []
    assert client.post(fraud_path).status_code == 409
    [entry_id] = client.post(fraud_path, json={"list_voice": True}).json()["watchlist_entries"]
    assert client.get(fraud_path).json()["marked_by"] == "token:crm"
    assert client.get("/accounts/1001").json()["suspensions"][0]["cause"] == "fraud"

    assert client.delete(fraud_path).json()["watchlist_entries_removed"] == [entry_id]

    assert client.get("/accounts/1001").json()["status"] == "enrolled"
    assert client.delete(fraud_path).status_code == 409


@pytest.mark.parametrize("request_line", ["DELETE /accounts/1001", "PUT /opt-outs/1001"])
def test_erasure_with_remaining_watchlist_entry_returns_report(client, fraud_path, request_line):
    entry_ids = client.post(fraud_path, json={"list_voice": True}).json()["watchlist_entries"]

    response = client.request(*request_line.split())

    assert (response.status_code, response.json()["watchlist_entries"]) == (200, entry_ids)
    assert [entry["id"] for entry in client.get("/accounts/1001/export").json()["watchlist"]] == entry_ids


def test_erasure_without_watchlist_entry_returns_no_content(client):
    response = client.delete("/accounts/1001")
    assert (response.status_code, response.content) == (204, b"")
