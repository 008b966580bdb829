"""The interface and the file format of acoustic models."""

import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from ivrasv.errors import InputError
from ivrasv.speech.audio import Samples
from ivrasv.speech.features import Frames
from ivrasv.speech.grammar import HmmTopology

MODEL_FORMAT = 1


@dataclass(frozen=True)
class TextCheckThresholds:
    """The maximum costs of a correct answer, on the scale of a model's log scores.

    Attributes:
        score_gap: The free loop's path score minus the text's.
        omission_gap: The same, if the free loop's path has fewer units than the text.
        token_cost: A token's mean cost per step, relative to the best state of each step.
    """

    score_gap: float
    omission_gap: float
    token_cost: float


class StreamingScorer(Protocol):
    """Scores one utterance incrementally. The scores lag the audio by the model's look-ahead."""

    def feed(self, samples: Samples) -> Frames:
        """Return the scores of the steps that `samples` completes."""

    def finish(self, samples: Samples) -> Frames:
        """Return the scores of the whole utterance. `samples` is all the audio fed. This is the last call."""


class AcousticModel(Protocol):
    """Computes log scores with shape (steps, columns), normalised so that each step's maximum is 0."""

    stride: int  # frames per step
    lookahead: int  # frames
    topology: HmmTopology
    thresholds: TextCheckThresholds

    def create_scorer(self) -> StreamingScorer: ...

    def compute_scores(self, samples: Samples) -> Frames: ...


def save_arrays(path: Path, arrays: Mapping[str, Any]) -> None:
    np.savez_compressed(path, format=MODEL_FORMAT, **arrays)


def load_arrays(path: Path) -> dict[str, NDArray[Any]]:
    try:
        with np.load(path) as archive:
            arrays = dict(archive)
    except OSError, ValueError, EOFError, zipfile.BadZipFile:
        raise InputError(f"{path}: is missing or damaged. Create it with `ivrasv train`.") from None
    if arrays.get("format") != MODEL_FORMAT:
        raise InputError(f"{path}: is not in format {MODEL_FORMAT}. A higher format needs a later ivrasv.")
    return arrays
