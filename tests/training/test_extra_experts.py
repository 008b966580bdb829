import numpy as np
import pytest
from typer.testing import CliRunner

from ivrasv.cli.main import app
from ivrasv.common.progress import no_progress
from ivrasv.datasets.augmentation import ChannelSampler
from ivrasv.errors import InputError
from ivrasv.softphone.voice import RecordedVoice, list_bundled_voices
from ivrasv.speech.audio import RATE, resample
from ivrasv.speech.pack import LanguagePack
from ivrasv.speech.segmenter import Segmenter
from ivrasv.training.speaker import background, extra_experts
from ivrasv.training.speaker.simulation import CorpusSpeaker, WordRecording
from ivrasv.voice.ensemble import ExpertEnsemble
from ivrasv.voice.recipe import Recipe
from ivrasv.voice.verifier import Verifier
from tests.support.networks import build_tiny_network, write_recipe
from tests.support.services import run_enrolment


@pytest.fixture
def recipe_path(tmp_path):
    network = build_tiny_network()
    (tmp_path / "tiny.onnx").write_bytes(network)
    return write_recipe(tmp_path, network, model='"tiny.onnx"')


@pytest.fixture
def small_training_run(monkeypatch):
    """Reduce the training sizes, and seed the generator of the synthetic cohort embeddings."""
    create_rng = np.random.default_rng
    monkeypatch.setattr(np.random, "default_rng", lambda seed=0: create_rng(seed))
    monkeypatch.setattr(extra_experts, "MIN_SPEAKER_COUNT", 12)
    monkeypatch.setattr(extra_experts, "WORLD_UTTERANCE_COUNT", 40)
    monkeypatch.setattr("ivrasv.training.speaker.calibration.ANSWERS_PER_ROUND", 30)


def fit_recipe(recipe_path, speakers):
    pack = LanguagePack.load()
    ensemble = ExpertEnsemble(Recipe.load(recipe_path), pack)
    trainer = background.BackgroundTrainer(
        ensemble, Segmenter(pack), ChannelSampler(), np.random.default_rng(0), no_progress
    )
    return extra_experts.fit_extra_experts(trainer, speakers, ())


def generate_voices(voice_count):
    """Yield the bundled voices at different speeds."""
    names = list_bundled_voices()
    for index in range(voice_count):
        recordings = RecordedVoice.load_bundled(names[index % len(names)]).recordings
        rate = RATE * (0.88 + 0.24 * index / voice_count)
        yield RecordedVoice(
            {unit: [resample(samples, rate) for samples in recordings[unit][:4]] for unit in "0123456789"}
        )


def make_corpus_speakers(speaker_count):
    speakers = []
    for index, voice in enumerate(generate_voices(speaker_count)):
        words = [
            WordRecording(unit, samples)
            for unit, recordings in voice.recordings.items()
            for samples in recordings[:2]
        ]
        speakers.append(CorpusSpeaker(str(index), "", words))
    return speakers


def make_answer(verifier, voice, digits):
    return verifier.segmenter.segment_audio(voice.render_text(tuple(digits)), tuple(digits))


def get_cohort_members(service):
    return service.verifiers.get_enrolment_context(None).get_cohort_snapshot().members


@pytest.mark.slow
@pytest.mark.usefixtures("small_training_run")
def test_fit_extra_experts_adds_expert_to_unchanged_bundled_cohort(recipe_path):
    fit_recipe(recipe_path, make_corpus_speakers(12))

    verifier = Verifier.load(recipe_path)
    default_verifier = Verifier.load()
    cohort = verifier.build_cohort([])
    # Equal voiceprints mean that a watchlist stays valid, and that no training speaker joined the cohort.
    assert verifier.voiceprint_version == default_verifier.voiceprint_version
    default_members = default_verifier.build_cohort([]).members
    assert [member.voiceprint for member in cohort.members] == [
        member.voiceprint for member in default_members
    ]
    assert all("large" in member.expert_models for member in cohort.members)

    target = RecordedVoice.load_bundled("john")
    impostor = RecordedVoice.load_bundled("cori")
    model = verifier.enrol(
        [make_answer(verifier, target, digits) for digits in ["01234", "56789"] * 3], cohort
    )
    target_llr = verifier.score(make_answer(verifier, target, "40719"), model, cohort).llr
    impostor_llr = verifier.score(make_answer(verifier, impostor, "40719"), model, cohort).llr
    assert target_llr > impostor_llr


@pytest.mark.slow
def test_fit_extra_experts_with_too_few_speakers_writes_nothing(recipe_path):
    with pytest.raises(InputError, match="needs 40 speakers of digits, got 3"):
        fit_recipe(recipe_path, make_corpus_speakers(3))

    assert not list(recipe_path.parent.glob("large-*"))


def test_fit_extra_experts_without_added_network_raises_input_error(tmp_path):
    (tmp_path / "plain.toml").write_text('base = "default"')

    with pytest.raises(InputError, match="must add a speaker network"):
        fit_recipe(tmp_path / "plain.toml", [])


@pytest.mark.slow
@pytest.mark.usefixtures("small_training_run")
def test_train_experts_command_without_recordings_uses_stored_enrolments(recipe_path, open_service):
    service = open_service()
    for index, voice in enumerate(generate_voices(20)):
        run_enrolment(service, str(index), voice)
    original_members = get_cohort_members(service)

    command = ["train", "experts", "--recipe", str(recipe_path), "--data", str(service.settings.data)]
    output = CliRunner().invoke(app, command, catch_exceptions=False).output

    assert "1 impostor in 1,000" in output
    assert service.admin.system.export_audit_log(None, actor="test")[-1].action == "fit-recipe"
    rebuilt_members = get_cohort_members(open_service(verification={"recipe": str(recipe_path)}))
    assert len(rebuilt_members) == len(original_members)
    assert all("large" in model.expert_models for model in rebuilt_members.values())
