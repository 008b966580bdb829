"""Trains a recipe's background (world models and bundled cohort) and fits its calibration."""

from collections.abc import Collection, Sequence

from ivrasv.common.files import check_writable, prepare_output
from ivrasv.errors import InputError
from ivrasv.training.speaker.calibration import CalibrationTrainer
from ivrasv.training.speaker.simulation import (
    CallSimulator,
    CorpusSpeaker,
)
from ivrasv.voice.background import Background, find_background_path, get_output_path
from ivrasv.voice.calibration import Calibration, read_calibrations, write_calibrations
from ivrasv.voice.confusion_matrix import MAX_IMPOSTORS
from ivrasv.voice.verifier import Verifier

MIN_SPEAKER_COUNT = 12
MIN_WORDS_PER_SPEAKER = 5
WORLD_UTTERANCE_COUNT = 4000
MIN_UTTERANCES_PER_SPEAKER = 5
MAX_UTTERANCES_PER_SPEAKER = 60
MIN_HELD_OUT_SPEAKER_COUNT = 16
MAX_CALIBRATION_SPEAKER_COUNT = 120


class BackgroundTrainer(CallSimulator):
    def train_background(
        self, speakers: Sequence[CorpusSpeaker], utterance_count: int = WORLD_UTTERANCE_COUNT
    ) -> Background:
        """Train the world models on about `utterance_count` answers, each over a new channel.

        The speakers with the most units and words become the bundled cohort.
        """
        ensemble = self.ensemble
        speakers = sorted(speakers, key=lambda speaker: (-len(speaker.group_by_unit()), -len(speaker.words)))
        speakers = speakers[: utterance_count // MIN_UTTERANCES_PER_SPEAKER]
        if missing_units := set(ensemble.units).difference(
            *(speaker.group_by_unit() for speaker in speakers)
        ):
            raise InputError(
                f'No background speaker says "{min(missing_units)}". Add recordings of that unit.'
            )

        utterances_per_speaker = min(
            max(utterance_count // len(speakers), MIN_UTTERANCES_PER_SPEAKER), MAX_UTTERANCES_PER_SPEAKER
        )
        mode = ensemble.recipe.segmentation.world
        # Only the token features are retained, since the audio would dominate memory use.
        features_by_speaker = [
            [
                self.simulate_password(speaker.words, self.channel_sampler.sample_mixed(self.rng), mode).takes
                for _ in range(utterances_per_speaker)
            ]
            for speaker in self.track_progress(speakers, "Extracting world features")
        ]
        world_models = {}
        for name, expert in ensemble.experts.items():
            tokens_by_speaker = [
                [token for answer in answers for token in answer[name]] for answers in features_by_speaker
            ]
            world_models[name] = expert.learn([tokens for tokens in tokens_by_speaker if tokens])
            expert.load(world_models[name])

        members = [
            self.simulate_enrolment(speaker.words, self.channel_sampler.sample_clean(self.rng))
            for speaker in speakers[:MAX_IMPOSTORS]
        ]
        cohort = ensemble.build_cohort([], members)
        signatures = {name: expert.signature for name, expert in ensemble.experts.items()}
        return Background(
            signatures, world_models, [ensemble.rank_units(member, cohort) for member in members]
        )


def split_speakers(
    speakers: Sequence[CorpusSpeaker], held_out_speakers: Collection[str]
) -> tuple[list[CorpusSpeaker], list[CorpusSpeaker]]:
    """Return disjoint background and calibration speakers.

    Calibration uses `held_out_speakers`, on whom the network was not trained, if there are enough of them.
    """
    speakers = [speaker for speaker in speakers if len(speaker.words) >= MIN_WORDS_PER_SPEAKER]
    speakers.sort(key=lambda speaker: -len(speaker.words))
    if len(speakers) < MIN_SPEAKER_COUNT:
        raise InputError(
            f"A background needs {MIN_SPEAKER_COUNT} speakers with {MIN_WORDS_PER_SPEAKER} words each "
            f"that pass the text check, got {len(speakers)}."
        )
    calibration_speakers = [speaker for speaker in speakers if speaker.name in held_out_speakers]
    if len(calibration_speakers) < MIN_HELD_OUT_SPEAKER_COUNT:
        calibration_speakers = speakers[1::2]
    calibration_speakers = calibration_speakers[:MAX_CALIBRATION_SPEAKER_COUNT]
    return [speaker for speaker in speakers if speaker not in calibration_speakers], calibration_speakers


def fit_background(
    trainer: BackgroundTrainer,
    speakers: Sequence[CorpusSpeaker],
    held_out_speakers: Collection[str],
    keep_background: bool = False,
    extra_populations: Sequence[Sequence[CorpusSpeaker]] = (),
) -> Calibration:
    """Write the recipe's background and calibration, and return the calibration.

    With `keep_background`, the existing background is reused and its other calibrations are retained.
    `extra_populations` are used for the calibration alone.
    """
    ensemble = trainer.ensemble
    world_speakers, calibration_speakers = split_speakers(speakers, held_out_speakers)
    output_path = get_output_path(ensemble.recipe, ensemble.pack.directory, ensemble.unit_set)
    check_writable(output_path)
    existing_path = find_background_path(ensemble.recipe, ensemble.pack.directory, ensemble.unit_set)
    background = (
        Background.read(existing_path) if keep_background else trainer.train_background(world_speakers)
    )
    verifier = Verifier(ensemble, background, None)
    calibration = CalibrationTrainer(trainer, verifier).fit_calibration(
        [calibration_speakers, *extra_populations]
    )

    calibrations = {}
    if keep_background and existing_path.with_suffix(".json").exists():
        calibrations = read_calibrations(existing_path.with_suffix(".json"))
    write_calibrations(
        output_path.with_suffix(".json"), calibrations | {verifier.calibration_key: calibration}
    )
    with prepare_output(output_path):
        output_path.write_bytes(background.content)
    return calibration
