"""Adds the speaker network, backgrounds and calibrations to a language pack that has a segmenter."""

import shutil
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ivrasv.common.progress import ProgressTracker
from ivrasv.datasets.augmentation import ChannelSampler
from ivrasv.datasets.recordings import Recording
from ivrasv.speech.pack import LanguagePack
from ivrasv.speech.segmenter import Segmenter
from ivrasv.training.speaker.background import BackgroundTrainer, fit_background
from ivrasv.training.speaker.data_selection import select_held_out_speakers
from ivrasv.training.speaker.simulation import segment_speakers
from ivrasv.voice.calibration import Calibration
from ivrasv.voice.ensemble import ExpertEnsemble
from ivrasv.voice.experts.bundled import NETWORK_FILE_NAME
from ivrasv.voice.recipe import Recipe

DEFAULT_RECIPE_NAMES = ("default", "paper", "paper-sucm")


def fit_recipes(
    recipe_names: Sequence[str | Path],
    pack: LanguagePack,
    unit_set: str,
    recordings: Sequence[Recording],
    channel_sampler: ChannelSampler,
    track_progress: ProgressTracker,
    keep_background: bool = False,
    channel: int | None = None,
    calibration_corpora: Sequence[Sequence[Recording]] = (),
) -> list[Calibration]:
    """Fit each recipe, and return the calibrations in the same order.

    If several recipes name the same background, the first trains it and the others are only calibrated.
    Each of `calibration_corpora` is a further population of speakers, which only the calibration uses.
    """
    held_out_speakers = select_held_out_speakers(recordings)
    speakers_by_mode = {}
    trained_backgrounds = set()
    calibrations = []
    for recipe in map(Recipe.load, recipe_names):
        segmenter = Segmenter(pack, unit_set, recipe.segmentation.acoustic)
        # Words come from forced alignment or from labels. The recipe's modes apply to the joined words.
        mode = "man" if recipe.segmentation.world == "man" else "txt"
        if mode not in speakers_by_mode:
            speakers_by_mode[mode] = [
                segment_speakers(corpus, Segmenter(pack, unit_set), mode, track_progress, channel)
                for corpus in (recordings, *calibration_corpora)
            ]
        speakers, *extra_populations = speakers_by_mode[mode]
        ensemble = ExpertEnsemble(recipe, pack, unit_set)
        trainer = BackgroundTrainer(
            ensemble, segmenter, channel_sampler, np.random.default_rng(0), track_progress
        )
        reuse_background = keep_background or recipe.background in trained_backgrounds
        calibrations.append(
            fit_background(trainer, speakers, held_out_speakers, reuse_background, extra_populations)
        )
        trained_backgrounds.add(recipe.background)
    return calibrations


def complete_pack(
    pack: LanguagePack,
    unit_sets: Sequence[str],
    recordings: Sequence[Recording],
    channel_sampler: ChannelSampler,
    recipe_names: Sequence[str],
    track_progress: ProgressTracker,
    channel: int | None = None,
) -> None:
    """Fit `recipe_names` for `unit_sets`. An empty sequence selects the default recipes, or all unit sets.

    The speaker network is language-independent, so a pack that has none receives the bundled one.
    """
    network_path = pack.directory / NETWORK_FILE_NAME
    if not network_path.exists():
        shutil.copyfile(LanguagePack.load().directory / NETWORK_FILE_NAME, network_path)
    recipe_names = recipe_names or DEFAULT_RECIPE_NAMES
    for unit_set in unit_sets or pack.unit_sets:
        fit_recipes(
            recipe_names, pack, unit_set, recordings, channel_sampler, track_progress, channel=channel
        )
