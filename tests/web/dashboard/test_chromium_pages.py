"""The dashboard's pages and forms, in Chromium."""

import re
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import expect

from ivrasv.outcome import Reason
from ivrasv.services.admin.tokens import Role
from tests.support.chromium import PHONE_VIEWPORT, click_button
from tests.support.services import (
    PADDING,
    format_outcome,
    make_answer,
    make_origin,
    record_failed_attempts,
    run_verification,
    start_enrolment,
)
from tests.support.web import LOGIN_PASSWORD

pytestmark = pytest.mark.peers

MAX_TAB_PRESSES = 60


def press_tab_until_focused(page, selector):
    for _ in range(MAX_TAB_PRESSES):
        page.keyboard.press("Tab")
        if page.locator(f"{selector}:focus-visible").count():
            return
    raise AssertionError(f"{selector} has no focus after {MAX_TAB_PRESSES} presses of Tab")


def count_audit_entries(dashboard, account_id, action):
    entries = dashboard.admin.system.export_audit_log(account_id, actor="test")
    return sum(entry.action == action for entry in entries)


def mark_fraud(page, call_id):
    """Mark the call as fraud, and return the warning that preceded the mark."""
    page.goto(f"calls/{call_id}")
    page.click("#fraud-warning summary")
    warning = page.inner_text("#fraud-warning")
    click_button(page, "Mark as fraud")
    return warning


def test_rejection_reason_is_reachable_by_keyboard(open_page, shared_dashboard, enrolled_id, voices):
    record_failed_attempts(shared_dashboard.service, enrolled_id, count=5)
    run_verification(shared_dashboard.service, enrolled_id, voices["john"])

    with open_page(role=None) as page:
        page.goto("./")
        page.wait_for_selector("[name=name]:focus")
        page.keyboard.type("help-desk")
        page.keyboard.press("Tab")
        page.keyboard.type(f"{LOGIN_PASSWORD}\n")
        page.wait_for_url(shared_dashboard.url)
        press_tab_until_focused(page, "[type=search]")
        page.keyboard.type(f"{enrolled_id}\n")
        page.wait_for_url(f"**/calls?q={enrolled_id}")
        with page.expect_download() as download:
            press_tab_until_focused(page, "[action*=export] button")
            page.keyboard.press("Enter")
        _header, *exported_rows = Path(download.value.path()).read_text().splitlines()
        assert len(exported_rows) == 7
        press_tab_until_focused(page, "tbody a")
        page.keyboard.press("Enter")
        assert (
            page.inner_text(".verdict p")
            == "Refused: the account was locked after too many failed passwords."
        )
        assert "is locked for another 60 minutes" in page.inner_text(".account-status")
        page.click("h1 a")
        click_button(page, "Unlock")
        assert page.inner_text("#flash") == "The account is unlocked."

    assert shared_dashboard.admin.accounts.get_account(enrolled_id).failures == 0


@pytest.mark.parametrize("width", [340, PHONE_VIEWPORT["width"]])
def test_every_page_fits_phone_viewport(open_page, shared_dashboard, enrolled_id, voices, width):
    dashboard = shared_dashboard
    long_id = dashboard.admin.accounts.add_account(f"{width}{'W' * 61}", actor="test").id
    dashboard.admin.accounts.issue_code(long_id, actor="W" * 64)
    record_failed_attempts(dashboard.service, long_id, caller="9" * 128)
    run_verification(dashboard.service, enrolled_id, voices["cori"])
    fraud_call_id = dashboard.get_last_call(enrolled_id).call_id
    dashboard.admin.fraud.mark_fraud(fraud_call_id, actor="W" * 64)
    paths = ["./", "calls", "accounts", "watchlist", "try", "sign-in?form_dropped=on"]
    for account_id in (enrolled_id, long_id):
        paths += [f"accounts/{account_id}", f"calls/{dashboard.get_last_call(account_id).call_id}"]

    with open_page(viewport={"width": width, "height": 700}) as page:
        for path in paths:
            assert page.goto(path).ok
            page.evaluate("document.querySelectorAll('.stack details').forEach((node) => node.open = true)")
            assert page.evaluate("document.documentElement.scrollWidth") <= width, path

    dashboard.admin.fraud.unmark_fraud(fraud_call_id, actor="test")


def test_background_follows_system_colour_scheme(page):
    brightness = {}
    page.goto("./")
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        colour = page.evaluate("getComputedStyle(document.documentElement).backgroundColor")
        brightness[scheme] = max(map(int, re.findall(r"\d+", colour)))

    assert brightness["dark"] < 64
    assert brightness["light"] > 192


def test_overview_polls_live_calls_until_session_ends(open_page, shared_dashboard, account_id):
    with open_page(session_token=shared_dashboard.add_login("observer", Role.READ)) as page:
        page.goto("./")
        with shared_dashboard.open_call("enrol", account_id):
            page.wait_for_selector(f"#live-status td:text('{account_id}')")
        page.wait_for_selector("#live-status :text('Nobody is calling')")
        shared_dashboard.admin.users.remove_user("observer", actor="test")
        page.wait_for_url("**/sign-in?*")
        assert page.inner_text("h1") == "Sign in"


def test_overview_counts_failed_enrolment_and_its_parts_sum_to_total(page, shared_dashboard, account_id):
    def read_counts():
        page.goto("./")
        text = page.locator(".metrics dd").first.inner_text()
        total, *parts = map(int, re.findall(r"\d+", text))
        assert total == sum(parts)
        return total, int(re.search(r"(\d+)\snot enrolled", text)[1])

    total, failed_count = read_counts()
    start_enrolment(shared_dashboard.service, account_id).close(Reason.NO_CONSENT)
    shared_dashboard.service.create_empty_session(make_origin()).close(Reason.UNAVAILABLE)
    shared_dashboard.service.create_empty_session(make_origin()).close(Reason.NO_ACCOUNT)

    assert read_counts() == (total + 3, failed_count + 1)


def test_reload_keeps_code_valid_and_shows_it_as_outstanding(page, shared_dashboard, account_id):
    shared_dashboard.admin.accounts.add_account(account_id, actor="test")
    page.goto(f"accounts/{account_id}")
    click_button(page, "Issue a code")
    code = page.inner_text("#enrolment-code")

    page.reload()

    assert code not in page.content() + page.url
    assert "login:admin issued it" in page.inner_text("#outstanding-code")
    assert shared_dashboard.service.start_enrolment_by_code(make_origin(), account_id, code).outcome is None
    click_button(page, "Cancel the code")
    expect(page.locator("#outstanding-code")).to_have_count(0)
    outcome = shared_dashboard.service.start_enrolment_by_code(make_origin(), account_id, code).outcome
    assert format_outcome(outcome) == "not-enrolled bad-code"


def test_confirmation_is_not_shown_again_after_reload_or_back(page, account_id):
    page.goto("accounts")
    page.get_by_label("Add an account").fill(account_id)
    click_button(page, "Add")
    click_button(page, "Suspend")
    assert page.inner_text("#flash") == "The account is suspended."

    for navigate in (page.reload, page.go_back):
        navigate()
        expect(page.locator("#flash")).to_have_count(0)
        assert page.inner_text(".account-status").endswith("UTC by login:admin.")


def test_double_click_takes_effect_once(page, shared_dashboard, account_id):
    page.goto("accounts")
    page.get_by_label("Add an account").fill(account_id)
    page.get_by_role("button", name="Add", exact=True).dblclick(delay=20)
    assert page.inner_text("#flash").startswith("The account is added.")
    page.get_by_role("button", name="Issue a code").dblclick(delay=20)
    code = page.inner_text("#enrolment-code")

    assert count_audit_entries(shared_dashboard, account_id, "code") == 1
    assert shared_dashboard.service.start_enrolment_by_code(make_origin(), account_id, code).outcome is None


def test_form_sent_after_session_ended_is_reported(open_page, shared_dashboard, account_id):
    shared_dashboard.admin.accounts.add_account(account_id, actor="test")
    session_token = shared_dashboard.add_login("agent", Role.HELP_DESK)
    with open_page(session_token=session_token) as page:
        page.goto(f"accounts/{account_id}")
        shared_dashboard.admin.users.sign_out(session_token)
        click_button(page, "Suspend")
        assert "the form that you sent had no effect" in page.inner_text(".alert")
        page.fill("[name=name]", "agent")
        page.fill("[name=password]", LOGIN_PASSWORD)
        click_button(page, "Sign in")

        assert page.inner_text("h1") == f"Account {account_id} not-enrolled"
        assert "had no effect. Send it again." in page.inner_text("#flash")


def test_saved_pack_can_be_reset_to_default(page, shared_dashboard, account_id):
    shared_dashboard.admin.accounts.add_account(account_id, actor="test")
    page.goto(f"accounts/{account_id}")

    for label, expected_pack in (("en", "en"), ("Default", None)):
        page.select_option("[name=pack]", label=label)
        click_button(page, "Save")
        assert shared_dashboard.admin.accounts.get_account(account_id).pack == expected_pack


def test_explanation_lists_wrong_answers_before_silent_one(page, shared_dashboard, enrolled_id, voices):
    session = shared_dashboard.service.start_verification(make_origin(), [enrolled_id])
    for _ in range(2):
        password = session.issue_password()
        wrong_text = [str((int(unit) + 5) % 10) for unit in password]
        samples = np.concatenate([PADDING, voices["john"].render_text(wrong_text), PADDING])
        session.evaluate_answer(session.segmenter.segment_audio(samples, password))
    session.evaluate_answer(make_answer(session, None, session.issue_password()))
    session.close()

    page.goto(f"calls/{shared_dashboard.get_last_call(enrolled_id).call_id}")

    assert page.inner_text(".verdict p") == (
        "No verdict: the caller did not say the words that were asked (answers 1 and 2), "
        "and no speech was heard (answer 3)."
    )


def test_explanation_distinguishes_missing_account_from_missing_voice(
    page, shared_dashboard, account_id, voices
):
    def explain_new_call():
        run_verification(shared_dashboard.service, account_id, voices["john"])
        page.goto(f"calls/{shared_dashboard.get_last_call(account_id).call_id}")
        return page.inner_text(".verdict p")

    assert explain_new_call() == "Not enrolled: there was no such account."
    shared_dashboard.admin.accounts.add_account(account_id, actor="test")
    assert explain_new_call() == "Not enrolled: the account had no voice enrolled."


def test_fraud_mark_is_linked_from_watchlist_and_undone_there(
    open_page, shared_dashboard, enrolled_id, voices
):
    run_verification(shared_dashboard.service, enrolled_id, voices["cori"])
    call_id = shared_dashboard.get_last_call(enrolled_id).call_id

    with open_page("help-desk") as page:
        assert "The voice will be added to the watchlist" in mark_fraud(page, call_id)
        assert page.reload().ok
        assert "marked as fraud by login:help-desk" in page.inner_text("#fraud-mark")
        page.click("h1 a")
        assert "because login:help-desk marked a call as fraud" in page.inner_text(".account-status")
        page.get_by_role("link", name="Watchlist", exact=True).click()
        assert "by login:help-desk" in page.inner_text(".watchlist")
        link_urls = [link.get_attribute("href") for link in page.locator(".watchlist a").all()]
        assert link_urls == [f"/dashboard/calls/{call_id}", f"/dashboard/accounts/{enrolled_id}"]
        click_button(page, "Undo the fraud mark")
        assert page.inner_text(".empty") == "The watchlist is empty."

    assert (
        format_outcome(run_verification(shared_dashboard.service, enrolled_id, voices["john"])) == "accept ok"
    )


def test_accepted_voice_is_listed_only_on_request(page, shared_dashboard, enrolled_id, voices):
    run_verification(shared_dashboard.service, enrolled_id, voices["john"])

    warning = mark_fraud(page, shared_dashboard.get_last_call(enrolled_id).call_id)

    assert "only if you ask" in warning
    assert "The voice is not on the watchlist." in page.inner_text("#flash")
    click_button(page, "Add the voice to the watchlist")
    assert len(shared_dashboard.admin.system.list_watchlist()) == 1
    page.click("#fraud-mark a")
    page.click(".watchlist summary")
    click_button(page, "Remove the voice")
    assert shared_dashboard.admin.system.list_watchlist() == []


def test_marking_enrolment_call_warns_of_withdrawal_and_is_undone(
    page, shared_dashboard, enrolled_id, voices
):
    warning = mark_fraud(page, shared_dashboard.get_last_call(enrolled_id).call_id)

    assert "its voice and consent will be withdrawn" in warning
    assert shared_dashboard.admin.accounts.get_account(enrolled_id).enrolments == []
    click_button(page, "Undo the fraud mark")
    assert "Its voice and consent are restored." in page.inner_text("#flash")
    assert (
        format_outcome(run_verification(shared_dashboard.service, enrolled_id, voices["john"])) == "accept ok"
    )


def test_phone_is_learned_and_rolled_back(open_page, shared_dashboard, enrolled_id, voices):
    run_verification(shared_dashboard.service, enrolled_id, voices["john"])
    call_id = shared_dashboard.get_last_call(enrolled_id).call_id
    models = shared_dashboard.admin.accounts.get_account(enrolled_id).models

    with open_page("help-desk") as page:
        page.goto(f"calls/{call_id}")
        page.get_by_label("I have identified the caller").check()
        click_button(page, "Learn this phone")
        assert "login:help-desk added this call's answers" in page.inner_text("#phone-learning")
        page.click("h1 a")
        page.locator(".history").get_by_role("link", name="See the call").first.click()
        click_button(page, "Roll back")

    assert shared_dashboard.admin.accounts.get_account(enrolled_id).models == models


def test_learning_another_speaker_is_refused(open_page, shared_dashboard, enrolled_id, voices):
    run_verification(shared_dashboard.service, enrolled_id, voices["cori"])

    with open_page(allow_network_errors=True) as page:
        page.goto(f"calls/{shared_dashboard.get_last_call(enrolled_id).call_id}")
        page.get_by_label("I have identified the caller").check()
        click_button(page, "Learn this phone")
        assert "too different from the account" in page.inner_text("#error-detail")

    assert len(shared_dashboard.admin.accounts.get_account(enrolled_id).models) == 1
