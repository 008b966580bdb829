"""Utterance verification: checks that an answer contains the prompted text.

Forced alignment finds a path through any audio, so its score is compared with that of a free unit loop.
"""

from dataclasses import dataclass

import numpy as np

from ivrasv.common.limits import MAX_PASSWORD_LENGTH
from ivrasv.speech.acoustic.base import AcousticModel
from ivrasv.speech.features import FRAME_RATE, Frames
from ivrasv.speech.grammar import BestPath, UnitSpan, build_sequence_grammar

# This allows a cough, an "um" and a "sorry", but not a long recording that merely contains the password.
MAX_FILLER_SECONDS = 3.0
MIN_WORD_SECONDS = 0.2
# A text score above this is final: the endpointer ends the answer at once, and it is not rechecked.
CONFIDENT_TEXT_SCORE = 0.7
# A text score of at most this is `wrong-words`, and any other negative one is `unclear-words`.
WRONG_TEXT_SCORE = -0.5
# A text score below this is also final, because the speaker's templates rarely raise it to 0.
MIN_RECHECKED_TEXT_SCORE = -1.5
# A failing score gap up to this multiple of its threshold may be caused by background speech.
_MAX_RESCORED_GAP = 2


@dataclass(frozen=True)
class TextCheckResult:
    """The alignment of a text, and three costs. Each cost is scaled so that its threshold is 1.

    Attributes:
        spans: One span per unit of the text.
        has_omission: Whether the loop path has fewer units than the text.
        score_gap: The loop path's score minus the text path's.
        token_costs: Each token's mean cost per step, relative to the best state.
        filler_cost: The duration of the fillers in the text path.
    """

    spans: list[UnitSpan]
    has_omission: bool
    score_gap: float
    token_costs: list[float]
    filler_cost: float

    @property
    def score(self) -> float:
        """1 for a perfect match, and negative if any threshold is exceeded."""
        return 1 - max(self.score_gap, self.filler_cost, *self.token_costs)

    @property
    def worst_unit(self) -> str | None:
        if not self.token_costs:
            return None
        return self.spans[self.token_costs.index(max(self.token_costs))].unit


def check_text(
    model: AcousticModel, unit_count: int, text_path: BestPath, loop_path: BestPath, scores: Frames
) -> TextCheckResult:
    """Compare `text_path`, the alignment of a text of `unit_count` units, with the free `loop_path`.

    `scores` has shape (steps, columns).
    """
    if not text_path.exists:
        return TextCheckResult([], has_omission=True, score_gap=np.inf, token_costs=[], filler_cost=0.0)
    thresholds = model.thresholds
    spans = text_path.spans[-unit_count:]  # Earlier spans belong to a false start.
    step_scores = scores[np.arange(len(scores)), text_path.get_columns()].tolist()
    token_costs = [
        -sum(step_scores[span.start : span.end]) / (span.end - span.start) / thresholds.token_cost
        for span in spans
    ]

    # An omitted unit can be aligned to a pause at less cost than a wrong unit, so it has a lower threshold.
    recognised_count = len(loop_path.spans)
    filler_may_be_unit = _get_filler_seconds(model, loop_path) >= MIN_WORD_SECONDS
    has_omission = recognised_count + filler_may_be_unit < unit_count
    gap_threshold = thresholds.omission_gap if has_omission else thresholds.score_gap
    score_gap = (loop_path.score - text_path.score) / gap_threshold

    has_insertions = recognised_count > unit_count and len(text_path.spans) == unit_count
    if has_insertions and 1 < score_gap <= _MAX_RESCORED_GAP and unit_count <= MAX_PASSWORD_LENGTH:
        # Background speech inserts faint units, which lower the score of every text of this length equally.
        # A comparison with the best such text cancels them, but still detects a wrong unit.
        any_units = [list(model.topology.chains)] * unit_count
        fixed_length_path = build_sequence_grammar(model.topology, any_units).decode(scores)
        score_gap = (fixed_length_path.score - text_path.score) / thresholds.score_gap

    filler_cost = _get_filler_seconds(model, text_path) / MAX_FILLER_SECONDS
    return TextCheckResult(spans, has_omission, score_gap, token_costs, filler_cost)


def _get_filler_seconds(model: AcousticModel, path: BestPath) -> float:
    return path.filler_steps * model.stride / FRAME_RATE
