"""Verifiers with synthetic speakers enrolled. Results are cached, because segmentation is slow."""

from functools import cache

import numpy as np

from ivrasv.common.progress import no_progress
from ivrasv.datasets.augmentation import ChannelSampler
from ivrasv.speech.pack import LanguagePack
from ivrasv.speech.segmenter import Segmenter
from ivrasv.training.speaker.background import BackgroundTrainer
from ivrasv.voice.calibration import Calibration
from ivrasv.voice.ensemble import ExpertEnsemble
from ivrasv.voice.recipe import Recipe
from ivrasv.voice.verifier import Verifier
from tests.support.speakers import ENROLMENT_TEXTS, make_speaker, make_speakers, make_utterance

# Leaves scores unchanged, and accepts a score of 1 or more.
IDENTITY_CALIBRATION = Calibration(slope=1, offset=0, impostor_mean=-1, tail_start=1, tail_scale=1e-6)


@cache
def load_default_verifier():
    return Verifier.load()


@cache
def load_segmenter(acoustic):
    return Segmenter(LanguagePack.load(), "digits", acoustic)


@cache
def make_answer(name, text="52907", repetition=3, speed=100, acoustic="neural"):
    samples, _ = make_utterance(make_speaker(name, speed), text, repetition)
    return load_segmenter(acoustic).segment_audio(samples, text)


def make_enrolment(name, speed=100, acoustic="neural"):
    return [
        make_answer(name, text, index // 2, speed, acoustic) for index, text in enumerate(ENROLMENT_TEXTS)
    ]


@cache
def build_default_model(name, speed=100):
    """Return an unranked model from the default recipe."""
    return load_default_verifier().build_unranked_model(make_enrolment(name, speed))


class VerifierHarness:
    """A verifier for `recipe` with `overrides`, and one enrolled speaker: john.

    Without `background`, a small one is trained.
    """

    def __init__(self, background=None, /, recipe="paper", **overrides):
        ensemble = ExpertEnsemble(Recipe.load(recipe, **overrides), LanguagePack.load())
        if background is None:
            rng = np.random.default_rng(0)
            trainer = BackgroundTrainer(
                ensemble, load_segmenter("gaussian"), ChannelSampler(), rng, no_progress
            )
            speakers = [make_speaker("rms", 90), *make_speakers(112)[1:]]
            background = trainer.train_background(speakers, utterance_count=20)
        self.background = background
        self.verifier = Verifier(ensemble, background, IDENTITY_CALIBRATION)
        self.cohort = self.verifier.build_cohort([])
        self.enrolment = make_enrolment("john", acoustic="gaussian")
        self.model = self.verifier.enrol(self.enrolment, self.cohort)

    def make_answer(self, name="john", text="52907", repetition=3):
        return make_answer(name, text, repetition, acoustic="gaussian")

    def score_answer(self, answer=None):
        """Score `answer`, by default one of john's, against john's model."""
        return self.verifier.score(answer or self.make_answer(), self.model, self.cohort)

    def compute_token_scores(self):
        return np.array([token.score for token in self.score_answer().tokens])

    def is_target_scored_highest(self):
        impostor_llrs = [self.score_answer(self.make_answer(name)).llr for name in ("rms", "cori")]
        return self.score_answer().llr > max(impostor_llrs)
