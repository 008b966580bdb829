"""Runs a recipe's experts together: feature extraction, enrolment, unit ranking and score fusion."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from ivrasv.errors import InputError
from ivrasv.outcome import Reason
from ivrasv.speech.answer import Answer, Token
from ivrasv.speech.pack import LanguagePack
from ivrasv.voice.answer_features import AnswerFeatures, collect_takes
from ivrasv.voice.arrays import Array, Tree
from ivrasv.voice.cohort import MAX_COHORT_SIZE, Cohort
from ivrasv.voice.confusion_matrix import (
    Impostor,
    UnitRanking,
    UnitScoreStatistics,
    cross_validate_targets,
    score_held_out,
    score_impostors,
)
from ivrasv.voice.decision import WeightedTokenScore
from ivrasv.voice.experts.expert import Expert, Place
from ivrasv.voice.model import ExpertModel, SpeakerModel, encode_voiceprint
from ivrasv.voice.recipe import Recipe
from ivrasv.voice.registry import create_component, load_component

# The number of phones that a model keeps in addition to the enrolment's.
MAX_ADDED_CHANNELS = 2
# An added channel's takes count this many times, so that one call weighs as much as an enrolment.
_ADDED_CHANNEL_WEIGHT = 2


class ExpertEnsemble:
    """The experts of one recipe. Every method except `extract_features` needs their world models loaded."""

    def __init__(self, recipe: Recipe, pack: LanguagePack, unit_set: str = "digits") -> None:
        self.recipe = recipe
        self.pack = pack
        self.unit_set = unit_set
        self.units = pack.get_units(unit_set)
        expert_paths = Place(pack, recipe.path.parent)
        self.experts: dict[str, Expert] = {
            name: create_component(
                "experts", config.kind, f"{recipe.path}: experts.{name}", expert_paths, **config.options
            )
            for name, config in recipe.experts.items()
        }
        # The first expert that supports voiceprints computes them. The name is empty if none does.
        self.voiceprint_expert_name = next(
            (name for name, expert in self.experts.items() if expert.supports_voiceprints), ""
        )
        self._normaliser_classes = {
            name: load_component("normalisers", config.normaliser) for name, config in recipe.experts.items()
        }
        # Whether a calibration can depend on the trial's conditions, and a call's answers can be pooled.
        self.supports_conditions = any(
            normaliser_class.measures_spread for normaliser_class in self._normaliser_classes.values()
        )
        self._expert_units = {
            name: set(config.units or self.units) for name, config in recipe.experts.items()
        }
        if mismatched_units := sorted(set().union(*self._expert_units.values()) ^ set(self.units)):
            unit = mismatched_units[0]
            reason = "no expert scores the unit" if unit in self.units else "the pack has no unit"
            raise InputError(f'{recipe.path}: {reason} "{unit}". Change the experts\' `units`.')

    def extract_features(self, answer: Answer) -> AnswerFeatures:
        """Run every expert on `answer`. An answer without speech loses its tokens, and gives no takes."""
        if answer.rejection_reason is Reason.NO_SPEECH:
            answer = replace(answer, tokens=())
        takes = {}
        for name, expert in self.experts.items():
            observations = expert.observe(answer) if answer.tokens else []
            takes[name] = [
                expert.create_take(token.unit, observation)
                for token, observation in zip(answer.tokens, observations, strict=True)
                if token.unit in self._expert_units[name]
            ]
        return AnswerFeatures(answer, takes)

    def attach_model(self, model: SpeakerModel) -> SpeakerModel:
        """Return a deserialised `model` with its impostor samples converted by `Expert.create_take`."""
        expert_models = dict(model.expert_models)
        for name in expert_models.keys() & self.experts.keys():
            create_take = self.experts[name].create_take
            samples = tuple(create_take(*take) for take in expert_models[name].impostor_samples)
            expert_models[name] = replace(expert_models[name], impostor_samples=samples)
        return replace(model, expert_models=expert_models)

    def build_cohort(
        self, local_members: Sequence[SpeakerModel], bundled_members: Sequence[SpeakerModel]
    ) -> Cohort:
        """Return the cohort of the first `MAX_COHORT_SIZE` local members and all bundled members."""
        local_members = local_members[:MAX_COHORT_SIZE]
        normalisers, population_statistics, impostors = {}, {}, {}
        for name, expert in self.experts.items():
            local_models = _select_expert_models(local_members, name)
            bundled_models = _select_expert_models(bundled_members, name)
            normalisers[name] = self._normaliser_classes[name](
                expert, local_models, bundled_models, self.units
            )
            member_statistics = [
                model.score_statistics for model in (*local_models.values(), *bundled_models.values())
            ]
            population_statistics[name] = UnitScoreStatistics.pool(
                [UnitScoreStatistics.create_empty(self.units), *member_statistics]
            )
            impostors[name] = [
                Impostor(member.id, member.expert_models[name].impostor_samples, expert)
                for member in (*local_members, *bundled_members)
                if name in member.expert_models
            ]
        return Cohort(local_members, bundled_members, normalisers, population_statistics, impostors)

    def build_unranked_model(self, answers: Sequence[AnswerFeatures]) -> SpeakerModel:
        """Return a model with target statistics only. `rank_units` adds the impostor statistics."""
        expert_models = {}
        for name, expert in self.experts.items():
            if takes := collect_takes(answers, name):
                last_take_by_unit = {take.unit: take for take in takes}
                expert_models[name] = ExpertModel(
                    expert.enrol(takes),
                    tuple(last_take_by_unit.values()),
                    cross_validate_targets(expert, takes, self.units),
                )
        equal_merits = {token.unit: 1.0 for features in answers for token in features.answer.tokens}
        voiceprint = self._compute_model_voiceprint(expert_models)
        return SpeakerModel(expert_models, UnitRanking.from_merits(equal_merits), voiceprint)

    def rank_units(self, model: SpeakerModel, cohort: Cohort) -> SpeakerModel:
        """Score the cohort's impostors against `model`, and rank its units by their weighted mean merit."""
        expert_models = {}
        merit_sums = np.zeros(len(self.units))
        weight_sums = np.full(len(self.units), 1e-9)
        for name, expert_model in model.expert_models.items():
            expert = self.experts[name]
            impostors = [impostor for impostor in cohort.impostors[name] if impostor.model_id != model.id]
            target_moments = expert_model.score_statistics.target
            impostor_moments = score_impostors(
                expert, expert_model.parameters, target_moments, impostors, self.units
            )
            statistics = UnitScoreStatistics(target_moments, impostor_moments)
            expert_models[name] = replace(expert_model, score_statistics=statistics)

            weights = self.recipe.experts[name].weight * expert.ranks_units * (impostor_moments.count > 0)
            merits = statistics.compute_merits(
                cohort.population_statistics[name], self.recipe.matrix.shrinkage
            )
            merit_sums += weights * merits
            weight_sums += weights
        mean_merits = dict(zip(self.units, merit_sums / weight_sums, strict=True))
        ranking = UnitRanking.from_merits({unit: mean_merits[unit] for unit in model.ranking.units})
        return replace(model, expert_models=expert_models, ranking=ranking)

    def adapt(self, model: SpeakerModel, answers: Sequence[AnswerFeatures]) -> SpeakerModel:
        """Return `model` updated with `answers`. The ranking is unchanged."""
        expert_models = dict(model.expert_models)
        for name, expert_model in model.expert_models.items():
            if takes := collect_takes(answers, name):
                expert = self.experts[name]
                # The takes are scored before they update the parameters, so their scores are held out.
                new_statistics = score_held_out(expert, expert_model.parameters, takes, self.units)
                expert_models[name] = ExpertModel(
                    expert.adapt(expert_model.parameters, takes),
                    expert_model.impostor_samples,
                    expert_model.score_statistics + new_statistics,
                )
        voiceprint = self._compute_model_voiceprint(expert_models)
        channels = tuple(self._adapt_parameters(parameters, answers) for parameters in model.added_channels)
        return replace(model, expert_models=expert_models, voiceprint=voiceprint, added_channels=channels)

    def add_channel(self, model: SpeakerModel, answers: Sequence[AnswerFeatures]) -> SpeakerModel:
        """Return `model` with a copy of its latest parameters that is adapted to `answers`."""
        latest_parameters = model.get_channel_parameters()[-1]
        parameters = self._adapt_parameters(latest_parameters, [*answers] * _ADDED_CHANNEL_WEIGHT)
        return replace(model, added_channels=(*model.added_channels, parameters)[-MAX_ADDED_CHANNELS:])

    def compute_voiceprint(self, features: AnswerFeatures) -> bytes:
        """Return the answer's voiceprint, which is comparable with a model's, or b"" if there is none."""
        takes = features.takes.get(self.voiceprint_expert_name)
        if not takes:
            return b""
        return self._encode_voiceprint(self.experts[self.voiceprint_expert_name].enrol(takes))

    def score_tokens(
        self, answers: Sequence[AnswerFeatures], model: SpeakerModel, cohort: Cohort
    ) -> tuple[tuple[WeightedTokenScore, ...], float]:
        """Score `answers` as one utterance. Return the token scores and the log spread ratio.

        Both are averaged over the experts. The tokens' weights sum to 1. A token that has no score,
        or is dropped as an outlier, has weight 0.
        """
        tokens = [token for features in answers for token in features.answer.tokens]
        token_weights = self._compute_token_weights(tokens, model.ranking)
        score_sums = np.zeros(len(tokens))
        expert_weight_sums = np.zeros(len(tokens))
        log_ratio_sum = 0.0
        for name, expert_model in model.expert_models.items():
            if takes := collect_takes(answers, name):
                indices = np.flatnonzero([token.unit in self._expert_units[name] for token in tokens])
                take_weights = token_weights[indices] / token_weights[indices].sum()
                take_scores, log_ratio = cohort.normalisers[name].score_with_spread(
                    model.id, expert_model, takes, take_weights
                )
                expert_weights = self.recipe.experts[name].weight * np.isfinite(take_scores)
                score_sums[indices] += expert_weights * np.where(expert_weights, take_scores, 0)
                expert_weight_sums[indices] += expert_weights
                log_ratio_sum += expert_weights.sum() * log_ratio
        is_scored = expert_weight_sums > 0
        scores = np.divide(score_sums, expert_weight_sums, out=np.zeros(len(tokens)), where=is_scored)
        token_weights *= _select_inliers(scores, is_scored, self.recipe.combination.drop_outliers)
        token_weights /= token_weights.sum() or 1
        units = (token.unit for token in tokens)
        token_scores = map(WeightedTokenScore, units, scores.tolist(), token_weights.tolist(), strict=True)
        return tuple(token_scores), float(log_ratio_sum / (expert_weight_sums.sum() or 1))

    def compute_log_embedding_norm(self, answers: Sequence[AnswerFeatures], model: SpeakerModel) -> float:
        """Return the log of the product of the embedding norms of `answers` and `model`, or 0 without any.

        Speakers from a population unlike the training data share an offset, which lengthens their
        embeddings and raises their scores against each other.
        """
        name = self.voiceprint_expert_name
        if name not in model.expert_models or not (takes := collect_takes(answers, name)):
            return 0.0
        expert = self.experts[name]
        answer_norm = expert.compute_embedding_norm(expert.enrol(takes))
        return math.log(
            answer_norm * expert.compute_embedding_norm(model.expert_models[name].parameters) + 1e-9
        )

    def _adapt_parameters(self, parameters: Tree, answers: Sequence[AnswerFeatures]) -> Tree:
        """Adapt each expert's parameters. Both `parameters` and the result are keyed by expert name."""
        return {
            name: self.experts[name].adapt(expert_parameters, takes)
            if (takes := collect_takes(answers, name))
            else expert_parameters
            for name, expert_parameters in parameters.items()
        }

    def _compute_token_weights(self, tokens: Sequence[Token], ranking: UnitRanking) -> Array:
        weights = np.ones(len(tokens))
        if self.recipe.combination.length == "utterance":
            weights *= [token.end - token.start for token in tokens]
        if self.recipe.matrix.weigh:
            weights *= ranking.compute_weights([token.unit for token in tokens])
        return weights

    def _compute_model_voiceprint(self, expert_models: Mapping[str, ExpertModel]) -> bytes:
        expert_model = expert_models.get(self.voiceprint_expert_name)
        return self._encode_voiceprint(expert_model.parameters) if expert_model else b""

    def _encode_voiceprint(self, parameters: Tree) -> bytes:
        return encode_voiceprint(self.experts[self.voiceprint_expert_name].compute_voiceprint(parameters))


def fuse_token_scores(token_scores: Sequence[WeightedTokenScore]) -> float | None:
    """Return the weighted mean of the token scores, or None if no token has a score."""
    if not any(token.weight for token in token_scores):
        return None
    return sum(token.score * token.weight for token in token_scores)


def _select_expert_models(members: Sequence[SpeakerModel], expert_name: str) -> dict[str, ExpertModel]:
    """Return one expert's model of each member that has one, by speaker model id."""
    return {
        member.id: member.expert_models[expert_name]
        for member in members
        if expert_name in member.expert_models
    }


def _select_inliers(scores: Array, is_scored: Array, max_outlier_count: int) -> Array:
    """Return a mask of the scored tokens, less those furthest from the median. A majority always remains."""
    is_inlier = is_scored.copy()
    outlier_count = min(max_outlier_count, (int(is_scored.sum()) - 1) // 2)
    if outlier_count > 0:
        distances = np.where(is_scored, np.abs(scores - np.median(scores[is_scored])), -1)
        is_inlier[np.argsort(distances)[-outlier_count:]] = False
    return is_inlier
