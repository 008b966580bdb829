"""Speakers from recorded corpora call a daemon process over SIP. `pytest -s` prints the results."""

import asyncio
import shutil
import statistics
import subprocess
from collections import Counter
from itertools import permutations

import pytest

from ivrasv.common.csv_io import write_csv
from ivrasv.datasets.recordings import read_recordings
from ivrasv.softphone.caller import SimulatedCaller, build_dtmf_responses
from ivrasv.softphone.client import SipClient
from ivrasv.softphone.voice import RecordedVoice
from ivrasv.speech.pack import LanguagePack
from ivrasv.telephony.clip import Codec
from tests.support.clips import load_prompt_templates
from tests.support.daemon_process import IVRASV_COMMAND, start_daemon_process, start_redis_server

pytestmark = pytest.mark.corpora

FSDD_SPEAKERS = ["george", "jackson", "lucas", "nicolas", "theo", "yweweler"]

# A locked account would reject impostors without scoring them.
NO_LOCKOUT_TOML = "[lockout]\nfailures = 1000\nfailures_in_30_days = 1000\n"


def count_outcomes(outcomes):
    return Counter(f"{outcome.result} ({outcome.reason})" for outcome in outcomes)


def get_scores(outcomes):
    return sorted(outcome.score for outcome in outcomes if outcome.score is not None)


async def run_trials(daemon, voices, pack="en"):
    """Enrol every voice, then claim its own account twice and every other account once.

    `voices` is keyed by account id. Returns the outcomes of the enrolment, target and impostor calls.
    """

    async def place_call(speaker, number, voice, dtmf_responses=None):
        caller = SimulatedCaller(load_prompt_templates(pack), voice.render_text, dtmf_responses)
        codec = (Codec.PCMU, Codec.PCMA)[int(speaker) % 2]
        return (await client.place_call(number, caller, caller_id=f"555{speaker}", codec=codec)).outcome

    codes = daemon.issue_enrolment_codes(voices)
    async with SipClient(daemon.sip_address) as client:
        enrolments = await asyncio.gather(
            *(
                place_call(speaker, "enrol", voice, build_dtmf_responses(speaker, codes[speaker]))
                for speaker, voice in voices.items()
            )
        )
        targets = []
        for _ in range(2):
            targets += await asyncio.gather(
                *(place_call(speaker, speaker, voice) for speaker, voice in voices.items())
            )
        impostors = await asyncio.gather(
            *(
                place_call(speaker, claimed_account, RecordedVoice(voices[speaker].recordings))
                for speaker, claimed_account in permutations(voices, 2)
            )
        )
    for label, outcomes in ("enrolment", enrolments), ("target", targets), ("impostor", impostors):
        print(
            f"\n{label}: {dict(count_outcomes(outcomes))}",
            *(f"{score:.1f}" for score in get_scores(outcomes)),
        )
    return enrolments, targets, impostors


async def test_fsdd_calls_with_redis_accept_only_target_speakers(corpora, program, tmp_path):
    program("redis-server")
    digits = LanguagePack.load().get_vocabulary("digits")
    voices = {
        str(account_number): RecordedVoice.load(corpora / "fsdd", digits, f"fsdd-{name}")
        for account_number, name in enumerate(FSDD_SPEAKERS, 101)
    }
    with (
        start_redis_server(tmp_path) as redis_url,
        start_daemon_process(tmp_path, f'[store]\nredis_url = "{redis_url}"\n{NO_LOCKOUT_TOML}') as daemon,
    ):
        enrolments, targets, impostors = await run_trials(daemon, voices)
        events = daemon.wait_for_call_events(48)
    model_sources = Counter(event["model_source"] for event in events if event["purpose"] == "verify")
    print("model sources:", dict(model_sources))

    assert count_outcomes(enrolments) == {"enrolled (ok)": 6}
    # The passwords depend on the order of concurrent calls, and a cohort of six makes the threshold strict.
    # The accept count therefore varies, and the scores give the tighter bounds.
    assert count_outcomes(targets)["accept (ok)"] >= 7
    assert count_outcomes(targets)["reject (wrong-voice)"] == 0
    assert statistics.median(get_scores(targets)) > 2
    assert count_outcomes(impostors)["accept (ok)"] == 0
    assert count_outcomes(impostors)["reject (wrong-voice)"] >= 28
    assert max(get_scores(impostors)) < -4
    assert statistics.median(get_scores(impostors)) < -8
    assert model_sources["redis"] >= 30


@pytest.mark.timeout(1500)  # It trains a language pack, and then makes calls in real time.
async def test_arabic_calls_with_pack_trained_on_other_speakers_accept_only_target_speakers(
    corpora, tmp_path
):
    test_speakers = [f"arabic-{number}" for number in range(27, 31)]
    training_recordings = [
        recording
        for recording in read_recordings(corpora / "arabic-words/recordings.csv")
        if recording.text[0].isdigit() and recording.speaker not in test_speakers
    ]
    training_csv = tmp_path / "training.csv"
    rows = [(recording.audio, recording.speaker, *recording.text) for recording in training_recordings]
    write_csv(training_csv, ["audio", "speaker", "text"], rows)
    clips_directory = tmp_path / "clips"
    clips_directory.mkdir()
    for recording in training_recordings:
        if recording.speaker == "arabic-01":
            shutil.copy(recording.audio, clips_directory / f"{recording.text[0]}.opus")
    pack_directory = tmp_path / "arabic"
    for arguments in (
        ["train", "language", training_csv, "--out", pack_directory, "--recipe", "default"],
        ["prompts", pack_directory, "--clips", clips_directory, "--borrow", "en"],
    ):
        subprocess.run([*IVRASV_COMMAND, *arguments], check=True)

    digits = LanguagePack.load(pack_directory).get_vocabulary("digits")
    voices = {name[-2:]: RecordedVoice.load(corpora / "arabic-words", digits, name) for name in test_speakers}
    toml = f'[verification]\npack = "ar"\npacks.ar = "arabic"\n{NO_LOCKOUT_TOML}'
    with start_daemon_process(tmp_path, toml) as daemon:
        enrolments, targets, impostors = await run_trials(daemon, voices, pack_directory)

    assert count_outcomes(enrolments) == {"enrolled (ok)": 4}
    assert count_outcomes(targets)["accept (ok)"] >= 5
    assert count_outcomes(targets)["reject (wrong-voice)"] == 0
    assert statistics.median(get_scores(targets)) > 7
    assert count_outcomes(impostors)["accept (ok)"] == 0
    assert max(get_scores(impostors)) < 0
    assert statistics.median(get_scores(impostors)) < -8
