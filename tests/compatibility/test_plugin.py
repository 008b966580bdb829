"""The example plug-in of the release runs unchanged, with the commands that its manual showed."""

import os
import shutil
import tomllib

import pytest

from tests.support.compatibility import (
    RELEASE_DIRECTORY,
    run_command,
    score_trials,
    write_enrolment_audio,
    write_list,
)

TRAINING_SAMPLE_RATES = (8200, 8400, 8600, 8800, 9000, 9200, 9400, 9600)


def write_package_metadata(plugin_directory):
    """Write the entry points as pip would, which saves building the package."""
    project = tomllib.loads((plugin_directory / "pyproject.toml").read_text())["project"]
    metadata_directory = plugin_directory / "ivrasv_pitch-1.0.dist-info"
    metadata_directory.mkdir()
    (metadata_directory / "METADATA").write_text("Metadata-Version: 2.1\nName: ivrasv-pitch\nVersion: 1.0\n")
    sections = (
        f"[{group}]\n{name} = {target}\n"
        for group, entry_points in project["entry-points"].items()
        for name, target in entry_points.items()
    )
    (metadata_directory / "entry_points.txt").write_text("".join(sections))


@pytest.mark.slow
def test_released_plugin_trains_and_separates_speakers(tmp_path):
    plugin_directory = shutil.copytree(RELEASE_DIRECTORY / "pitch-expert", tmp_path / "plugin")
    write_package_metadata(plugin_directory)
    search_path = filter(None, [str(plugin_directory), os.environ.get("PYTHONPATH")])
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(search_path)}
    rows = [
        row
        for voice in ("john", "cori")
        for sample_rate in TRAINING_SAMPLE_RATES
        for row in write_enrolment_audio(tmp_path, f"{voice}-{sample_rate}", voice, sample_rate)
    ]
    write_list(tmp_path / "recordings.csv", ("audio", "speaker", "text"), rows)
    recipe_path = plugin_directory / "with-pitch.toml"

    run_command(tmp_path, "train", "background", "recordings.csv", "--recipe", recipe_path, env=environment)
    trials = score_trials(tmp_path, recipe_path, env=environment)

    assert [trial["score"] > 0 for trial in trials[:6]] == [True] * 4 + [False] * 2
    # As in the release: a calibration from two voices is too weak to reject the impostors outright.
    assert [trial["reason"] for trial in trials[4:]] == ["unsure", "unsure", "wrong-words"]
