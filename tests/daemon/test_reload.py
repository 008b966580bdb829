import asyncio
import shutil
import ssl

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ivrasv.daemon.reload import RELOADABLE_KEYS, merge_reloadable_settings
from ivrasv.daemon.settings import Settings, iter_settings
from ivrasv.dialog.prompts import PROMPTS_DIRECTORY
from ivrasv.errors import ConfigError, IvrasvError
from ivrasv.speech.pack import LanguagePack
from tests.support.call_harness import make_daemon_settings, run_daemon
from tests.support.certificates import write_self_signed_certificate
from tests.support.daemon_process import http_get
from tests.support.manual import DOCS_DIRECTORY

RELOADABLE_CHANGES = {
    "verification.shadow": True,
    "lockout.failures": 2,
    "log.level": "error",
    "telephony.max_calls": 1,
    "telephony.sip.transfer": {"accept": "sip:1@pbx"},
}
ALL_CHANGES = RELOADABLE_CHANGES | {
    "data": "elsewhere",
    "verification.recipe": "paper",
    "log.format": "json",
    "telephony.sip.listen": "127.0.0.1:1",
}


def make_changed_settings(keys):
    values = {}
    for key in keys:
        *table_names, name = key.split(".")
        table = values
        for table_name in table_names:
            table = table.setdefault(table_name, {})
        table[name] = ALL_CHANGES[key]
    return Settings.model_validate(values)


@given(st.sets(st.sampled_from(list(ALL_CHANGES))))
def test_merge_with_any_changes_applies_only_reloadable_keys(keys):
    reloadable_keys = keys & RELOADABLE_CHANGES.keys()
    settings, result = merge_reloadable_settings(Settings(), make_changed_settings(keys))
    assert settings.model_dump() == make_changed_settings(reloadable_keys).model_dump()
    assert (set(result.applied_keys), set(result.restart_keys)) == (reloadable_keys, keys - reloadable_keys)


def test_reloadable_keys_are_documented_settings():
    known_keys = {".".join(key[:depth]) for key, _ in iter_settings() for depth in (1, 2, 3)}
    page = (DOCS_DIRECTORY / "operations.md").read_text()
    assert [key for key in RELOADABLE_KEYS if key not in known_keys or f"`{key}`" not in page] == []


async def test_reload_with_valid_settings_applies_to_next_call(
    call_harness, john_voice, enrolled_data_directory, tmp_path
):
    await call_harness.place_call("1001", john_voice.render_text)
    prompts = shutil.copytree(LanguagePack.load().directory / PROMPTS_DIRECTORY, tmp_path / "prompts")
    shutil.copy(prompts / "person.wav", prompts / "accepted.wav")
    new_settings = make_daemon_settings(
        enrolled_data_directory,
        calls={"prompts": prompts},
        verification={"false_accepts": 0.01, "password_length": 6},
        lockout={"failures": 1},
    )

    await call_harness.daemon.reload(new_settings)

    transcript = await call_harness.place_call("1001", john_voice.render_text)
    assert transcript.outcome.result == "accept"
    assert (len(transcript.texts[0]), transcript.prompt_names[-1]) == (6, "person")
    assert call_harness.events[1]["threshold"] < call_harness.events[0]["threshold"]
    await call_harness.place_call(
        "1001", john_voice.render_text, should_hang_up=lambda transcript, _: transcript.texts
    )
    token = call_harness.service.admin.tokens.create_token("me", "read", actor="me")
    response = http_get(
        call_harness.daemon, "/v1/accounts/1001", headers={"Authorization": f"Bearer {token}"}
    )
    assert response.json()["status"] == "locked"


@pytest.mark.parametrize(
    ("tables", "message"),
    [({"calls": {"prompts": "nowhere"}}, "nowhere"), ({"verification": {"password_length": 3}}, "12 bits")],
)
async def test_reload_with_one_invalid_setting_changes_nothing(
    call_harness, enrolled_data_directory, tables, message
):
    daemon = call_harness.daemon
    original_settings = daemon.settings
    original_prompt_renderer = daemon.calls.prompt_renderer

    with pytest.raises(IvrasvError, match=message):
        await daemon.reload(make_daemon_settings(enrolled_data_directory, lockout={"failures": 1}, **tables))

    assert daemon.settings is daemon.service.settings is original_settings
    assert daemon.calls.prompt_renderer is original_prompt_renderer


async def test_reload_replaces_certificate_only_if_valid(enrolled_data_directory, tmp_path):
    def fetch_certificates():
        addresses = daemon.http.address, daemon.telephony.tls_address
        return {ssl.get_server_certificate(address, timeout=60) for address in addresses}

    chain_path = write_self_signed_certificate(tmp_path / "chain.pem")
    sip = {"listen": "127.0.0.1:0", "listen_tls": "127.0.0.1:0", "certificate": chain_path}
    tables = {"http": {"certificate": chain_path}, "telephony": {"sip": sip}}
    async with run_daemon(enrolled_data_directory, **tables) as harness:
        daemon = harness.daemon
        old_certificates = await asyncio.to_thread(fetch_certificates)

        chain_path.write_text("")
        with pytest.raises(ConfigError, match=r"chain\.pem.* PEM certificate"):
            await daemon.reload(daemon.settings)
        assert await asyncio.to_thread(fetch_certificates) == old_certificates

        write_self_signed_certificate(chain_path)
        await daemon.reload(daemon.settings)
        [new_certificate] = await asyncio.to_thread(fetch_certificates)
        assert new_certificate not in old_certificates
        assert new_certificate in chain_path.read_text()
