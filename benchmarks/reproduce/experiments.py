"""Assigns the corpora's speakers to the world models and the test sets, and runs each experiment."""

import tempfile
from dataclasses import replace
from pathlib import Path

from benchmarks.reproduce.corpora import load_speakers, read_corpus, train_pack
from benchmarks.reproduce.ranking import (
    BEST,
    ENROLMENT,
    FIXED,
    ORACLE,
    POPULATION,
    SAMPLED,
    UNIFORM,
    RankingExperiment,
    RankingResults,
)
from benchmarks.reproduce.segmentation import SegmentationResults, run_segmentation_experiment
from benchmarks.reproduce.setup import WORLD_UTTERANCE_COUNT, ExperimentSetup, WorldModelSetup
from ivrasv.datasets.augmentation import ChannelSampler
from ivrasv.speech.pack import LanguagePack
from ivrasv.training.speaker.background import MIN_UTTERANCES_PER_SPEAKER

PAPER_STRATEGIES = [(UNIFORM, ENROLMENT), (FIXED, ENROLMENT), (BEST, ENROLMENT)]
PRODUCT_STRATEGIES = [*PAPER_STRATEGIES, (SAMPLED, ENROLMENT)]
ALL_STRATEGIES = [*PRODUCT_STRATEGIES, (BEST, POPULATION), (BEST, ORACLE), (SAMPLED, ORACLE)]
# By unit set: the password length, the number of channels per member and condition, and the strategies.
ARABIC_EXPERIMENTS = {
    "words": [(3, 60, ALL_STRATEGIES), (4, 40, [(UNIFORM, ENROLMENT), (SAMPLED, ENROLMENT)])],
    "digits": [(5, 30, PRODUCT_STRATEGIES)],
}


def run_english_experiments(corpora_directory: Path) -> tuple[SegmentationResults, RankingResults]:
    """Run the segmentation experiment, and the ranking experiment on three-digit passwords."""
    training_corpus = read_corpus(corpora_directory / "digits-train")
    by_recording_count = sorted(training_corpus.items(), key=lambda item: -len(item[1]))
    world_speakers = load_speakers(
        dict(by_recording_count[: WORLD_UTTERANCE_COUNT // MIN_UTTERANCES_PER_SPEAKER])
    )
    training_sampler = ChannelSampler.load(corpora_directory)
    worlds = {
        mode: WorldModelSetup.fit(LanguagePack.load(), "digits", world_speakers, training_sampler, mode)
        for mode in ("txt", "nwd", "man")
    }
    test_speakers = load_speakers(read_corpus(corpora_directory / "digits-dev"))
    setup = ExperimentSetup(test_speakers, ChannelSampler.load(corpora_directory / "surroundings-dev"))
    segmentation_results = run_segmentation_experiment(setup, worlds)
    experiment = RankingExperiment(setup, worlds["txt"], password_length=3, channel_count=16)
    return segmentation_results, experiment.run(PAPER_STRATEGIES)


def run_arabic_experiments(corpora_directory: Path) -> dict[tuple[str, int], RankingResults]:
    """Return the results by unit set and password length. Every third speaker is used only for training."""
    corpus = read_corpus(corpora_directory / "arabic-words")
    training_recordings = [recording for recordings in list(corpus.values())[::3] for recording in recordings]
    training_sampler = ChannelSampler.load(corpora_directory)
    test_sampler = ChannelSampler.load(corpora_directory / "surroundings-dev")
    all_speakers = load_speakers(corpus)
    results = {}
    with tempfile.TemporaryDirectory() as directory:
        pack = train_pack(training_recordings[::3], Path(directory), training_sampler)
        for unit_set, experiments in ARABIC_EXPERIMENTS.items():
            units = pack.get_units(unit_set)
            speakers = [
                replace(speaker, words=[word for word in speaker.words if word.unit in units])
                for speaker in all_speakers
            ]
            world_speakers = speakers[::3]
            world = WorldModelSetup.fit(pack, unit_set, world_speakers, training_sampler)
            setup = ExperimentSetup(
                [speaker for speaker in speakers if speaker not in world_speakers], test_sampler
            )
            for password_length, channel_count, strategies in experiments:
                experiment = RankingExperiment(setup, world, password_length, channel_count)
                results[unit_set, password_length] = experiment.run(strategies)
    return results
