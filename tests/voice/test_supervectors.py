import pickle
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ivrasv.errors import InputError
from ivrasv.voice.ensemble import ExpertEnsemble
from ivrasv.voice.recipe import Recipe
from tests.support.verifiers import build_default_model, make_answer, make_enrolment


@pytest.fixture(scope="module")
def expert(verifier):
    return verifier.ensemble.experts["words"]


@pytest.fixture(scope="module")
def takes_by_speaker(verifier):
    return {
        name: [
            take
            for answer in make_enrolment(name)
            for take in verifier.extract_features(answer).takes["words"]
        ]
        for name in ("john", "rms")
    }


@given(split_index=st.integers(1, 29))
@settings(max_examples=5)
def test_incremental_adaptation_equals_batch_enrolment(expert, takes_by_speaker, split_index):
    takes = takes_by_speaker["john"]
    incremental_parameters = expert.adapt(expert.enrol(takes[:split_index]), takes[split_index:])
    for unit, expected in expert.enrol(takes).items():
        assert incremental_parameters[unit]["count"] == expected["count"]
        np.testing.assert_allclose(incremental_parameters[unit]["mean"], expected["mean"], atol=0.01)


def test_answer_has_cosine_one_with_its_own_model(expert, takes_by_speaker):
    takes = takes_by_speaker["john"][:5]
    weights = np.array([0.1, 0.1, 0.2, 0.3, 0.3])
    index = expert.build_cohort_index([], "0123456789")
    cosines = index.compute_cosines(expert.enrol(takes), np.flatnonzero, takes, weights)
    assert cosines.tokens @ cosines.token_weights == pytest.approx([1], abs=1e-3)


def test_each_token_scores_highest_against_its_speaker(verifier, expert, takes_by_speaker):
    scorer = expert.scorer([expert.enrol(takes_by_speaker[name]) for name in ("john", "rms")])
    target_scores, impostor_scores = scorer(verifier.extract_features(make_answer("john")).takes["words"])
    assert (target_scores > impostor_scores).all()


def test_score_is_finite_when_member_lacks_units(verifier):
    partial_model = verifier.build_unranked_model([make_answer("rms", "13468", 0)])
    models, cohort = verifier.rank_as_cohort({"john": build_default_model("john"), "rms": partial_model})
    assert np.isfinite(
        [verifier.score(make_answer("john"), model, cohort).llr for model in models.values()]
    ).all()


def test_loaded_member_supervectors_are_reused_across_cohorts(verifier, expert):
    member = verifier.load_model(build_default_model("rms").to_bytes())
    model = build_default_model("john")
    expected_ranking = verifier.rank_units(model, verifier.build_cohort([member])).ranking
    with patch.object(expert, "compute_supervector", side_effect=AssertionError):
        assert verifier.rank_units(model, verifier.build_cohort([member])).ranking == expected_ranking


def test_pickled_take_gives_same_supervector(expert, takes_by_speaker):
    take = takes_by_speaker["john"][0]
    restored_take = pickle.loads(pickle.dumps(take))
    assert np.array_equal(expert.get_supervector(restored_take), expert.get_supervector(take))


def test_neighbours_normaliser_rejects_expert_without_vectors(verifier):
    recipe = Recipe.load("paper", experts={"words": {"normaliser": "neighbours"}})
    with pytest.raises(InputError, match="needs an expert that produces vectors"):
        ExpertEnsemble(recipe, verifier.pack).build_cohort([], [])
