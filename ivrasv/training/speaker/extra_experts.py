"""Fits the experts that a recipe adds to `default`, and reuses the pack's background for the others."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from ivrasv.common.files import check_writable, prepare_output
from ivrasv.errors import InputError
from ivrasv.training.speaker.background import BackgroundTrainer, split_speakers
from ivrasv.training.speaker.calibration import CalibrationTrainer
from ivrasv.training.speaker.simulation import CorpusSpeaker
from ivrasv.voice.arrays import Array
from ivrasv.voice.background import TRAINING_HINT, Background, find_background_path, get_output_path
from ivrasv.voice.calibration import Calibration, write_calibrations
from ivrasv.voice.confusion_matrix import UnitScoreStatistics
from ivrasv.voice.ensemble import ExpertEnsemble
from ivrasv.voice.experts.expert import Take, group_by_unit
from ivrasv.voice.model import ExpertModel, SpeakerModel
from ivrasv.voice.recipe import BUNDLED_RECIPES_DIRECTORY, Recipe
from ivrasv.voice.verifier import Verifier

# Half of the speakers calibrate, and the threshold is estimated from the pairs among those.
MIN_SPEAKER_COUNT = 40
WORLD_UTTERANCE_COUNT = 1500


def fit_extra_experts(
    trainer: BackgroundTrainer, speakers: Sequence[CorpusSpeaker], held_out_speakers: Collection[str]
) -> Calibration:
    """Write the recipe's background and calibration. Neither contains a model of any of `speakers`."""
    ensemble = trainer.ensemble
    recipe = ensemble.recipe
    if recipe.path.parent == BUNDLED_RECIPES_DIRECTORY:
        raise InputError(f"{recipe.path}: a bundled recipe is read-only. Fit a recipe file that extends it.")
    output_path = get_output_path(recipe, ensemble.pack.directory, ensemble.unit_set)
    check_writable(output_path)
    bundled_path = find_background_path(Recipe.load("default"), ensemble.pack.directory, ensemble.unit_set)
    bundled_background = Background.read(bundled_path)
    extra_ensemble = _build_extra_ensemble(ensemble, bundled_background)
    if len(speakers) < MIN_SPEAKER_COUNT:
        raise InputError(
            f"Fitting experts needs {MIN_SPEAKER_COUNT} speakers of {ensemble.unit_set}, got {len(speakers)}."
        )

    world_speakers, calibration_speakers = split_speakers(speakers, held_out_speakers)
    if len(world_speakers) < MIN_SPEAKER_COUNT // 2:
        world_speakers, calibration_speakers = split_speakers(speakers, ())
    extra_trainer = replace(trainer, ensemble=extra_ensemble)
    extra_background = extra_trainer.train_background(world_speakers, WORLD_UTTERANCE_COUNT)
    background = _merge_backgrounds(bundled_background, extra_background, ensemble)

    verifier = Verifier(ensemble, background, None)
    calibration = CalibrationTrainer(trainer, verifier).fit_calibration([calibration_speakers])
    if 2 * sum(not speaker.sex for speaker in calibration_speakers) > len(calibration_speakers):
        # Without sex labels, half of the impostor trials are cross-sex, which halves the apparent FAR.
        calibration = calibration.add_margin(2)
    write_calibrations(output_path.with_suffix(".json"), {verifier.calibration_key: calibration})
    with prepare_output(output_path):
        output_path.write_bytes(background.content)
    return calibration


def _build_extra_ensemble(ensemble: ExpertEnsemble, bundled_background: Background) -> ExpertEnsemble:
    """Return an ensemble of only the experts that `bundled_background` has no world model for."""
    extra_experts = {
        name: expert
        for name, expert in ensemble.experts.items()
        if bundled_background.signatures.get(name) != expert.signature
    }
    if not extra_experts or not all(expert.supports_voiceprints for expert in extra_experts.values()):
        raise InputError(
            f"{ensemble.recipe.path}: the recipe must add a speaker network to `default`, "
            f"and change no other expert. {TRAINING_HINT}"
        )
    expert_configs = {
        name: config.model_copy(update={"units": None})
        for name, config in ensemble.recipe.experts.items()
        if name in extra_experts
    }
    recipe = ensemble.recipe.model_copy(update={"experts": expert_configs})
    return ExpertEnsemble(recipe, ensemble.pack, ensemble.unit_set)


def _merge_backgrounds(bundled: Background, extra: Background, ensemble: ExpertEnsemble) -> Background:
    """Return `bundled` with the world models of `extra`, and synthetic embeddings for its cohort members.

    The background file is unencrypted and outlives an erasure, so it must not contain a customer's model.
    """
    merged = Background(bundled.signatures | extra.signatures, bundled.worlds | extra.worlds, [])
    merged.load_world_models(ensemble)
    # The generator is unseeded, because known mixing weights could be solved for the original embeddings.
    rng = np.random.default_rng()
    members = []
    for member in bundled.members:
        mixing_weights = rng.normal(0, len(extra.members) ** -0.5, len(extra.members))
        expert_models = {
            name: model for name, model in member.expert_models.items() if name in ensemble.experts
        }
        for name in extra.signatures:
            tokens = _synthesize_tokens(extra.members, name, mixing_weights)
            parameters = ensemble.experts[name].enrol(tokens)
            expert_models[name] = ExpertModel(
                parameters, tokens, UnitScoreStatistics.create_empty(ensemble.units)
            )
        members.append(replace(member, expert_models=expert_models))
    cohort = ensemble.build_cohort([], members)
    return replace(merged, members=[ensemble.rank_units(member, cohort) for member in members])


def _synthesize_tokens(
    members: Sequence[SpeakerModel], expert_name: str, mixing_weights: Array
) -> tuple[Take, ...]:
    """Return one token per unit for a speaker drawn from a Gaussian with the members' mean and covariance.

    `mixing_weights` has shape (members,) and variance 1 / members.
    """
    tokens_by_member = [member.expert_models[expert_name].impostor_samples for member in members]
    observations_by_unit = group_by_unit(token for tokens in tokens_by_member for token in tokens)
    unit_means = {unit: np.mean(observations, axis=0) for unit, observations in observations_by_unit.items()}
    member_offsets = [
        np.mean([observation - unit_means[unit] for unit, observation in tokens], axis=0)
        for tokens in tokens_by_member
    ]
    speaker_offset = mixing_weights @ member_offsets
    speaker_offset[0] = 0  # Element 0 is the token's pooling weight, which stays at the mean.
    return tuple(Take(unit, (mean + speaker_offset).astype(np.float32)) for unit, mean in unit_means.items())
