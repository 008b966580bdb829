"""What `doctor` reports after the speaker network has changed."""

import shutil

import pytest

from ivrasv.doctor.models import check_models
from ivrasv.services.settings import ServiceSettings
from ivrasv.store import watchlist
from ivrasv.store.calls import VoicePrint
from ivrasv.voice.background import find_background_path, get_output_path
from ivrasv.voice.calibration import write_calibrations
from ivrasv.voice.recipe import Recipe
from ivrasv.voice.verifier import Verifier
from tests.support.services import load_verifier


def get_failure_messages(data_directory, **verification):
    results = check_models(ServiceSettings(data=data_directory, verification=verification))
    return {result.check: result.message for result in results if result.status == "fail"}


@pytest.mark.parametrize(
    ("audio", "expected_remedy"), [(None, "ivrasv watchlist remove"), (b"audio", "Restart the daemon")]
)
def test_watchlist_entry_of_other_network_fails(open_store, tmp_path, monkeypatch, audio, expected_remedy):
    verifier = load_verifier()
    monkeypatch.setattr(Verifier, "load", lambda *_: verifier)
    store = open_store()

    def add_entry(version):
        with store.write_transaction() as tx:
            voiceprint = VoicePrint(vocabulary="en/digits", version=version, blob=b"print")
            return watchlist.add_entry(tx, voiceprint, audio, "me", "", None)

    add_entry(verifier.voiceprint_version)
    assert get_failure_messages(tmp_path) == {}

    entry_id = add_entry("previous network")

    message = get_failure_messages(tmp_path)["watchlist"]
    assert entry_id in message
    assert expected_remedy in message


def test_recalibration_of_other_network_fails(tmp_path):
    write_calibrations(tmp_path / "old.json", {"previous network": load_verifier().calibration})
    recipe_path = tmp_path / "recipe.toml"
    recipe_path.write_text('base = "default"\n[decision]\nrecalibration = "old.json"\n')
    assert "Run `ivrasv evaluate` again" in get_failure_messages(tmp_path, recipe=str(recipe_path))["models"]


def test_background_of_other_network_fails(tmp_path):
    ensemble = load_verifier("paper").ensemble
    recipe_path = tmp_path / "recipe.toml"
    recipe_path.write_text('base = "default"\n')
    background_path = find_background_path(ensemble.recipe, ensemble.pack.directory, "digits")
    shutil.copy(background_path, get_output_path(Recipe.load(recipe_path), ensemble.pack.directory, "digits"))
    assert "ivrasv train" in get_failure_messages(tmp_path, recipe=str(recipe_path))["models"]
