import re
import tomllib
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from ivrasv.errors import InputError
from ivrasv.outcome import Result
from ivrasv.speech.hmm import Hmm
from ivrasv.voice.decision import AnswerScore
from ivrasv.voice.experts.features import compute_cmn_features
from ivrasv.voice.model import SpeakerModel
from ivrasv.voice.recipe import Recipe
from tests.support.paths import REPOSITORY_ROOT
from tests.support.verifiers import VerifierHarness

ML_TRAINING = {"training": "ml"}


def override_words_expert(**table):
    return {"experts": {"words": table}}


def get_client_parameters(harness, unit="7"):
    return harness.model.expert_models["words"].parameters[unit]


def get_token_weights(harness):
    return np.array([token.weight for token in harness.score_answer().tokens])


def test_paper_score_is_total_llr_per_frame(paper):
    answer = paper.make_answer()
    total_llr = 0
    for unit, frames in paper.verifier.extract_features(answer).takes["words"]:
        world_hmm = Hmm.from_arrays(paper.background.worlds["words"][unit])
        client_hmm = replace(world_hmm, means=get_client_parameters(paper, unit)["means"].astype(float))
        total_llr += client_hmm.score(frames) - world_hmm.score(frames)
    frame_count = sum(token.end - token.start for token in answer.tokens)
    assert paper.score_answer().llr == pytest.approx(total_llr / frame_count, abs=1e-3)
    assert paper.is_target_scored_highest()


def test_token_length_normalisation_gives_unweighted_mean(paper, make_paper_variant):
    harness = make_paper_variant(combination={"length": "token"})
    assert harness.score_answer().llr == pytest.approx(paper.compute_token_scores().mean())


@pytest.mark.parametrize(("features", "feature_count"), [("plain", 39), ("static", 12)])
def test_features_option_selects_front_end(features, feature_count):
    options = {"features": features, "gaussians": 1, "states_a_phoneme": 1}
    harness = VerifierHarness(**override_words_expert(options=options))
    assert get_client_parameters(harness)["means"].shape == (5, 1, feature_count)
    assert harness.is_target_scored_highest()


def test_cmn_removes_channel_offset(paper):
    answer = paper.make_answer()
    filtered = SimpleNamespace(tokens=answer.tokens, cepstra=answer.cepstra + np.float32([3] * 13 + [0] * 26))
    np.testing.assert_allclose(compute_cmn_features(filtered), compute_cmn_features(answer), atol=1e-3)
    attenuated = replace(answer, samples=answer.samples / 2)
    assert paper.score_answer(attenuated).llr == pytest.approx(paper.score_answer().llr, abs=0.01)


def test_background_for_other_features_is_rejected(make_paper_variant):
    with pytest.raises(InputError, match='not fitted for the expert "words"'):
        make_paper_variant(**override_words_expert(options={"features": "plain"}))


def test_higher_relevance_keeps_means_nearer_to_world(paper, make_paper_variant):
    world_means = paper.background.worlds["words"]["7"]["means"]
    harness = make_paper_variant(**override_words_expert(options={"relevance": 600}))
    offset = np.abs(get_client_parameters(harness)["means"] - world_means).mean()
    default_offset = np.abs(get_client_parameters(paper)["means"] - world_means).mean()
    assert offset < default_offset / 5


def test_ml_client_variances_respect_world_floor(paper, make_paper_variant):
    harness = make_paper_variant(**override_words_expert(options=ML_TRAINING))
    world_variances = paper.background.worlds["words"]["7"]["variances"].mean(axis=(0, 1))
    assert "variances" not in get_client_parameters(paper)
    assert (get_client_parameters(harness)["variances"] / world_variances).min() == pytest.approx(
        0.6, rel=1e-4
    )
    assert harness.is_target_scored_highest()


def test_ml_client_variances_respect_absolute_floor(make_paper_variant):
    options = ML_TRAINING | {"world_variance_floor": 0, "variance_floor": 0.5}
    harness = make_paper_variant(**override_words_expert(options=options))
    assert get_client_parameters(harness)["variances"].min() == 0.5


def test_probability_floor_bounds_all_probabilities(make_paper_variant):
    harness = make_paper_variant(**override_words_expert(options=ML_TRAINING | {"probability_floor": 0.4}))
    for arrays in harness.model.expert_models["words"].parameters.values():
        assert arrays["weights"].min() >= 0.4 / 1.8 - 1e-6
        assert 0.4 - 1e-6 <= arrays["stay"].min() <= arrays["stay"].max() <= 0.6 + 1e-6


def test_momentum_changes_client_means(make_paper_variant):
    baseline, with_momentum = (
        make_paper_variant(**override_words_expert(options=ML_TRAINING | {"momentum": momentum}))
        for momentum in (0, 0.5)
    )
    baseline_means = get_client_parameters(baseline)["means"]
    assert not np.allclose(baseline_means, get_client_parameters(with_momentum)["means"], atol=0.01)
    assert with_momentum.is_target_scored_highest()


def test_token_score_is_weighted_mean_of_its_experts():
    second_expert = {"kind": "word-hmm", "units": [2, 9, 7], "weight": 3, "options": {"features": "static"}}
    harness = VerifierHarness(experts={"words": {"units": list("013456789")}, "second": second_expert})
    takes = harness.verifier.extract_features(harness.make_answer()).takes
    assert ["".join(take.unit for take in takes[name]) for name in ("words", "second")] == ["5907", "297"]

    def score_by_unit(name):
        scorer = harness.verifier.ensemble.experts[name].scorer(
            [harness.model.expert_models[name].parameters]
        )
        return dict(zip([take.unit for take in takes[name]], scorer(takes[name])[0], strict=True))

    first, second = score_by_unit("words"), score_by_unit("second")
    expected = [
        first["5"],
        second["2"],
        (first["9"] + 3 * second["9"]) / 4,
        first["0"],
        (first["7"] + 3 * second["7"]) / 4,
    ]
    assert harness.compute_token_scores() == pytest.approx(expected)


def test_network_expert_works_without_hmms():
    harness = VerifierHarness(experts={"words": {"weight": 0}, "network": {"kind": "network"}})
    assert list(harness.model.expert_models) == ["network"]
    assert harness.is_target_scored_highest()


@pytest.mark.parametrize(("caller", "outlier_speaker"), [("john", "cori"), ("cori", "john")])
def test_low_or_high_outlier_token_is_dropped(make_paper_variant, caller, outlier_speaker):
    harness = make_paper_variant(combination={"drop_outliers": 1})
    features = harness.verifier.extract_features(harness.make_answer(caller))
    takes = list(features.takes["words"])
    takes[2] = harness.verifier.extract_features(harness.make_answer(outlier_speaker)).takes["words"][2]
    answer_score = harness.score_answer(replace(features, takes={"words": takes}))
    assert [token.weight > 0 for token in answer_score.tokens] == [True, True, False, True, True]


def test_outlier_removal_keeps_majority_of_tokens(make_paper_variant):
    assert (get_token_weights(make_paper_variant(combination={"drop_outliers": 3})) > 0).sum() == 3


def test_z_norm_equals_speaker_dependent_threshold(paper, make_paper_variant):
    harness = make_paper_variant(**override_words_expert(normaliser="speaker"))
    impostor = harness.model.expert_models["words"].score_statistics.impostor
    raw_scores = impostor.mean + harness.score_answer().llr * impostor.compute_std()
    assert get_token_weights(paper) @ raw_scores[[5, 2, 9, 0, 7]] == pytest.approx(paper.score_answer().llr)


def test_cohort_normaliser_penalises_answer_matching_other_member(make_paper_variant):
    harness = make_paper_variant(**override_words_expert(normaliser="cohort"))
    verifier, answer = harness.verifier, harness.make_answer("cori")
    member = verifier.enrol(
        [harness.make_answer("cori", text, 0) for text in ("01234", "56789")], harness.cohort
    )
    cohort = verifier.build_cohort([member, harness.model])
    assert verifier.score(answer, harness.model, cohort).llr < harness.score_answer(answer).llr


def test_cohort_normaliser_excludes_claimed_speaker(make_paper_variant):
    harness = make_paper_variant(**override_words_expert(normaliser="cohort"))
    cohort = harness.verifier.build_cohort([harness.model])
    llr = harness.verifier.score(harness.make_answer(), harness.model, cohort).llr
    assert llr == pytest.approx(harness.score_answer().llr, abs=1e-3)


@pytest.mark.parametrize(
    ("decision", "expected_results"),
    [
        ({}, [Result.REJECT, Result.INCONCLUSIVE, Result.ACCEPT]),
        ({"options": {"hopeless": -9}}, [Result.INCONCLUSIVE, Result.INCONCLUSIVE, Result.ACCEPT]),
        (
            {"maker": "threshold", "options": {"threshold": 0.4}},
            [Result.REJECT, Result.ACCEPT, Result.ACCEPT],
        ),
    ],
)
def test_decision_table_selects_decider(make_paper_variant, decision, expected_results):
    verifier = make_paper_variant(decision=decision).verifier
    results = [verifier.decide([AnswerScore(llr, None)], is_last=True).result for llr in (-5, 0.5, 2)]
    assert results == expected_results


def test_matrix_weigh_scales_token_weights_by_merit(paper, make_paper_variant):
    harness = make_paper_variant(matrix={"weigh": True})
    expected = get_token_weights(paper) * harness.model.ranking.compute_weights("52907")
    assert get_token_weights(harness) == pytest.approx(expected / expected.sum())


def test_matrix_choose_leaves_scores_unchanged(paper, make_paper_variant):
    assert make_paper_variant(matrix={"choose": True}).score_answer().llr == paper.score_answer().llr


@pytest.mark.parametrize(("option", "max_set_count"), [("choose", 35), ("weigh", 252)])
def test_only_matrix_choose_restricts_password_sets(paper, make_paper_variant, option, max_set_count):
    verifier = make_paper_variant(matrix={option: True}).verifier
    ranking = replace(paper.model.ranking, merits=tuple(range(10, 0, -1)))
    unit_sets = {frozenset(verifier.generate_password(ranking, [])) for _ in range(300)}
    assert max_set_count / 4 < len(unit_sets) <= max_set_count


def test_paper_sucm_equals_paper_with_matrix_enabled():
    expected = Recipe.load("paper", matrix={"choose": True, "weigh": True})
    assert Recipe.load("paper-sucm").model_dump() == expected.model_dump()


@pytest.mark.parametrize("options", [{}, ML_TRAINING])
def test_deserialised_model_behaves_like_original(make_paper_variant, options):
    harness = make_paper_variant(**override_words_expert(options=options))
    original_llr = harness.score_answer().llr
    harness.model = SpeakerModel.from_bytes(harness.model.to_bytes())
    assert harness.score_answer().llr == original_llr
    harness.model = harness.verifier.adapt(harness.model, [harness.make_answer()], harness.cohort)
    assert harness.score_answer().llr > original_llr


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (override_words_expert(kind="wordhmm"), '"wordhmm" is not one of the experts'),
        (override_words_expert(normaliser="z"), '"z" is not one of the normalisers'),
        (override_words_expert(options={"features": "plp"}), '"plp" is not one of the features'),
        (
            override_words_expert(options={"gaussian": 2}),
            "experts.words.options.gaussian: is not a known key",
        ),
        (override_words_expert(options={"momentum": 1}), "momentum: Input should be less than 1"),
        (override_words_expert(units=[1, 2]), 'no expert scores the unit "0"'),
        (override_words_expert(weight=0), "needs an expert"),
        ({"decision": {"maker": "threshold"}}, "decision.options.threshold"),
        ({"segmentation": {"test": "auto"}}, "segmentation.test"),
    ],
)
def test_invalid_recipe_error_names_cause(make_paper_variant, overrides, message):
    with pytest.raises(InputError, match=message):
        make_paper_variant(**overrides)


def test_documented_example_recipe_separates_speakers():
    page = (REPOSITORY_ROOT / "docs/recipes.md").read_text()
    tables = tomllib.loads(re.search(r"```toml\n(.*?)```", page, re.DOTALL)[1])
    harness = VerifierHarness(recipe=tables.pop("base"), **tables)
    assert list(harness.model.expert_models) == ["words", "static"]
    assert harness.is_target_scored_highest()


def test_incremental_map_adaptation_equals_batch_enrolment(paper):
    incremental_model = paper.verifier.adapt(paper.model, [paper.make_answer()], paper.cohort)
    batch_model = paper.verifier.enrol([*paper.enrolment, paper.make_answer()], paper.cohort)
    incremental_means, batch_means = (
        model.expert_models["words"].parameters["7"]["means"].astype(float)
        for model in (incremental_model, batch_model)
    )
    assert incremental_means == pytest.approx(batch_means, rel=0.01, abs=0.02)


def test_ml_client_adapts_with_its_own_alignment(make_paper_variant):
    harness = make_paper_variant(**override_words_expert(options=ML_TRAINING))
    verifier, parameters = harness.verifier, harness.model.expert_models["words"].parameters
    takes = [
        take for answer in harness.enrolment for take in verifier.extract_features(answer).takes["words"]
    ]
    adapted_parameters = verifier.ensemble.experts["words"].adapt(parameters, takes)
    assert adapted_parameters["7"]["counts"] == pytest.approx(2 * parameters["7"]["counts"], rel=1e-3)
