from functools import partial

import numpy as np
import pytest

from tests.support.verifiers import VerifierHarness, load_default_verifier

SILENCE_SAMPLES = 2400


@pytest.fixture(scope="session")
def verifier():
    return load_default_verifier()


@pytest.fixture(scope="session")
def render_answer(verifier):
    """A function that returns an answer of `digits`, made from the next recordings of a `RecordedVoice`."""

    def render_answer(voice, digits):
        text = tuple(digits)
        return verifier.segmenter.segment_audio(np.pad(voice.render_text(text), SILENCE_SAMPLES), text)

    return render_answer


@pytest.fixture(scope="session")
def paper():
    """A harness for the unmodified `paper` recipe."""
    return VerifierHarness()


@pytest.fixture(scope="session")
def make_paper_variant(paper):
    """A function from recipe overrides to a harness that reuses the background of `paper`."""
    return partial(VerifierHarness, paper.background)
