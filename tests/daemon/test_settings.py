import os

import pytest

from ivrasv.daemon.settings import Settings, iter_settings, load_settings
from ivrasv.errors import ConfigError


@pytest.fixture(autouse=True)
def _clear_variables(monkeypatch):
    for name in [name for name in os.environ if name.startswith("IVRASV_")]:
        monkeypatch.delenv(name)


@pytest.fixture
def write_config(tmp_path):
    def write_file(text):
        (tmp_path / "ivrasv.toml").write_text(text)
        return tmp_path / "ivrasv.toml"

    return write_file


def test_load_settings_with_all_layers_prefers_arguments_then_variables(write_config, monkeypatch):
    path = write_config(
        '[telephony]\nmax_calls = 7\nsip.listen = "127.0.0.1:1"\n[http]\nlisten = "127.0.0.1:1"'
    )
    monkeypatch.setenv("IVRASV_TELEPHONY__SIP__LISTEN", "[::1]:2")
    monkeypatch.setenv("IVRASV_HTTP__LISTEN", "127.0.0.1:2")
    monkeypatch.setenv("IVRASV_CALLS__ENROL_NUMBERS", '["0800"]')
    settings = load_settings(path, http="127.0.0.1:3")
    assert (settings.telephony.max_calls, str(settings.telephony.sip.listen)) == (7, "[::1]:2")
    assert (str(settings.http.listen), settings.calls.enrol_numbers) == ("127.0.0.1:3", ["0800"])


def test_load_settings_with_json_table_variable_merges_nested_variable(monkeypatch):
    monkeypatch.setenv("IVRASV_TELEPHONY", '{"max_calls": 7, "media_timeout": 8}')
    monkeypatch.setenv("IVRASV_TELEPHONY__MEDIA_TIMEOUT", "9")
    monkeypatch.setenv("IVRASV_TELEPHONY__SIP__RTP_PORTS", "[2000, 2100]")
    monkeypatch.setenv("IVRASV_TELEPHONY__SIP__TRANSFER__ACCEPT", "sip:1@pbx")
    telephony = load_settings().telephony
    assert (telephony.max_calls, telephony.media_timeout) == (7, 9)
    assert (telephony.sip.rtp_ports, telephony.sip.transfer) == ((2000, 2100), {"accept": "sip:1@pbx"})


def test_load_settings_with_relative_paths_resolves_them_from_file(write_config, monkeypatch, tmp_path):
    monkeypatch.setenv("IVRASV_CONFIG", str(write_config('data = "d"\n[verification.packs]\nar = "p"')))
    settings = load_settings()
    assert (settings.data, settings.verification.packs) == (tmp_path / "d", {"ar": tmp_path / "p"})


def test_load_settings_with_dialplan_variables_ignores_them(monkeypatch):
    monkeypatch.setenv("IVRASV_RESULT", "accept")
    monkeypatch.setenv("IVRASV_CALL_ID", "1")
    assert load_settings() == Settings()


def test_settings_model_ignores_environment(monkeypatch):
    """The demo and the doctor build scratch settings, which must not point at a deployment's store."""
    monkeypatch.setenv("IVRASV_STORE__REDIS_URL", "redis://127.0.0.1:1")
    assert Settings.model_validate({}).store.redis_url is None


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[verification]\npasword_length = 6", 'Did you mean "verification.password_length"'),
        ("redis_url = 'redis://h'", 'Did you mean "store.redis_url"'),
        ("[verification]\npassword_length = 9", "verification.password_length: .* 8"),
        ("[[telephony.peers]]\naddresses = ['pbx']", "telephony.peers.addresses"),
        ("[telephony.sip]\nlisten = 5060", "HOST:PORT"),
        ("data = ", "TOML"),
        ("telephony = 3", "telephony"),
    ],
)
def test_load_settings_with_invalid_file_names_file_and_key(write_config, text, message):
    with pytest.raises(ConfigError, match=rf"ivrasv\.toml: .*{message}"):
        load_settings(write_config(text))


@pytest.mark.parametrize(
    "name", ["IVRASV_WEBHOOK__SECRT", "IVRASV_WEBHOK__SECRET", "IVRASV_SECRET", "IVRASV_DATA__SECRET"]
)
def test_load_settings_with_unknown_variable_names_it_without_value(write_config, monkeypatch, name):
    monkeypatch.setenv(name, "hunter2")
    with pytest.raises(ConfigError, match=rf"^{name}: no setting") as error:
        load_settings(write_config(""))
    assert "hunter2" not in str(error.value)


@pytest.mark.parametrize(
    ("name", "value", "key"),
    [
        ("IVRASV_TELEPHONY__MAX_CALLS", "0", "telephony.max_calls"),
        ("IVRASV_TELEPHONY__LOCAL_USERS", "[not json", "telephony.local_users"),
        ("IVRASV_LOG", "3", "log"),
    ],
)
def test_load_settings_with_invalid_variable_names_variable_and_key(
    write_config, monkeypatch, name, value, key
):
    monkeypatch.setenv("IVRASV_TELEPHONY__MEDIA_TIMEOUT", "5")
    monkeypatch.setenv(name, value)
    with pytest.raises(ConfigError, match=rf"^{name}: {key}: "):
        load_settings(write_config("telephony.max_calls = 7"))


def test_load_settings_with_invalid_argument_names_parameter():
    with pytest.raises(ConfigError, match=r"^telephony\.sip\.listen: .*HOST:PORT") as error:
        load_settings(sip="5060")
    assert error.value.parameter == "sip"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("privacy.expire_after_days = true", "privacy.expire_after_days: must be an integer, not a boolean"),
        ('privacy.keep_calls_days = "30"', "must be an integer, not a string"),
        ("privacy.keep_calls_days = 30.0", "must be an integer, not a decimal number"),
        ("privacy.mask_callers = 0", "must be true or false, not an integer"),
        ('verification.shadow = "no"', "must be true or false, not a string"),
        ("lockout.seconds = inf", "finite"),
        ("telephony.media_timeout = nan", "finite"),
        ("telephony.peers = [{addresses = [10]}]", "telephony.peers.addresses: must be a string"),
        ("telephony.peers = [{addresses = ['::1'], own_pbx = 1}]", "own_pbx: must be true or false"),
        ("telephony.sip.advertise = 1", "must be a string, not an integer"),
        ("telephony.sip.listen = ['::1', 99999]", "HOST:PORT"),
        ("telephony.sip.rtp_ports = ['2000', 3000]", "must be an integer, not a string"),
        ("calls.enrol_numbers = [1.10]", "must be a string, not a decimal number"),
        ("data = 2027-01-01", "must be a string, not a date or time"),
        ("data = ''", "data: is empty"),
    ],
)
def test_load_settings_with_wrong_type_names_expected_type(write_config, text, message):
    with pytest.raises(ConfigError, match=rf"ivrasv\.toml: .*{message}"):
        load_settings(write_config(text))


def test_load_settings_with_boolean_accepts_it_only_for_boolean_settings(write_config):
    keys = [key for key, _ in iter_settings()]
    for key, field in iter_settings():
        is_in_array = key[:-1] in keys
        if field.annotation is not bool and not is_in_array:
            for value in ("true", "[true, true]"):
                with pytest.raises(ConfigError):
                    load_settings(write_config(f"{'.'.join(key)} = {value}"))


def test_load_settings_with_integers_accepts_them_as_numbers_and_names(write_config):
    settings = load_settings(
        write_config("lockout.seconds = 5\ncalls.enrol_numbers = [800]\ntelephony.local_users = [1000]")
    )
    assert (settings.lockout.seconds, settings.calls.enrol_numbers) == (5.0, ["800"])
    assert settings.telephony.local_users == ["1000"]


def test_load_settings_with_variables_parses_their_text(monkeypatch):
    monkeypatch.setenv("IVRASV_PRIVACY__EXPIRE_AFTER_DAYS", "30")
    monkeypatch.setenv("IVRASV_PRIVACY__MASK_CALLERS", "false")
    monkeypatch.setenv("IVRASV_VERIFICATION__SHADOW", "1")
    monkeypatch.setenv("IVRASV_VERIFICATION__FALSE_ACCEPTS", "1e-4")
    settings = load_settings()
    assert (settings.privacy.expire_after_days, settings.privacy.mask_callers) == (30, False)
    assert (settings.verification.shadow, settings.verification.false_accepts) == (True, 1e-4)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("IVRASV_PRIVACY__EXPIRE_AFTER_DAYS", "true"),
        ("IVRASV_PRIVACY", '{"expire_after_days": true}'),
        ("IVRASV_MONITORING__SCRAPERS", "[1]"),
        ("IVRASV_LOCKOUT__SECONDS", "inf"),
        ("IVRASV_DATA", ""),
    ],
)
def test_load_settings_with_wrong_type_in_variable_names_variable(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(ConfigError, match=rf"^{name}: "):
        load_settings()
