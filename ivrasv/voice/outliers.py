"""Detects the answers in an enrolment that a different speaker gave."""

from collections.abc import Sequence
from itertools import compress
from statistics import median

import numpy as np

from ivrasv.speech.answer import Answer
from ivrasv.voice.answer_features import AnswerFeatures, get_answer
from ivrasv.voice.arrays import Array
from ivrasv.voice.cohort import Cohort
from ivrasv.voice.concatenation import is_full_utterance
from ivrasv.voice.model import decode_voiceprints
from ivrasv.voice.verifier import Verifier

# An answer is an outlier if its median cosine with the other answers is below this fraction of the median
# nearest-neighbour cosine.
_MIN_COSINE_FRACTION = 0.5
# In a recipe without voiceprints, it is an outlier if its median LLR against other answers is below this.
_MIN_MEDIAN_LLR = -1.0
# The approximate number of other answers that each answer is scored against.
_REFERENCE_COUNT = 5


def find_speaker_outliers(
    verifier: Verifier, answers: Sequence[Answer | AnswerFeatures], cohort: Cohort
) -> list[int]:
    """Return the indices of the `answers` whose speaker differs from that of the others.

    Answers are compared in pairs, because one model of all the others could mix two speakers and match
    both. Isolated words are not checked.
    """
    indices = [index for index, answer in enumerate(answers) if is_full_utterance(get_answer(answer))]
    utterances = [verifier.extract_features(answers[index]) for index in indices]
    voiceprints = [verifier.compute_voiceprint(features) for features in utterances]
    if len(voiceprints) > 1 and all(voiceprints):
        is_outlier = _detect_by_voiceprints(voiceprints)
    else:
        is_outlier = _detect_by_llrs(verifier, utterances, cohort)
    return list(compress(indices, is_outlier))


def _detect_by_voiceprints(voiceprints: Sequence[bytes]) -> Array:
    """The answers set the scale themselves. LLRs are unsuitable: they are low by design in a small cohort."""
    vectors = decode_voiceprints(voiceprints)
    cosines = vectors @ vectors.T
    np.fill_diagonal(cosines, np.nan)
    threshold = _MIN_COSINE_FRACTION * np.median(np.nanmax(cosines, axis=1))
    return np.asarray(np.nanmedian(cosines, axis=1) < threshold)


def _detect_by_llrs(verifier: Verifier, utterances: Sequence[AnswerFeatures], cohort: Cohort) -> Array:
    models = [verifier.build_unranked_model([features], concatenate=False) for features in utterances]
    median_llrs = []
    for index, features in enumerate(utterances):
        other_models = models[index + 1 :] + models[:index]
        reference_models = other_models[:: max(len(other_models) // _REFERENCE_COUNT, 1)]
        llrs = [verifier.score(features, model, cohort).llr for model in reference_models]
        median_llrs.append(median([llr for llr in llrs if llr is not None] or [0]))
    return np.array(median_llrs) < _MIN_MEDIAN_LLR
