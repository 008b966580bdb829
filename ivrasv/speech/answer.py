"""The result of segmenting one utterance."""

from dataclasses import dataclass

from ivrasv.outcome import Reason
from ivrasv.speech.audio import Samples
from ivrasv.speech.features import Frames, compute_mfcc
from ivrasv.speech.vocabulary import UnitSequence


@dataclass(frozen=True, slots=True)
class Token:
    """One spoken instance of a unit. `start` and `end` are frame indices, and `end` is exclusive."""

    unit: str
    start: int
    end: int


@dataclass(frozen=True, slots=True, weakref_slot=True, eq=False, repr=False)
class Answer:
    """A segmented utterance. It has no generated repr, which could write the password to a log.

    Attributes:
        samples: The audio, at 8 kHz.
        text: The prompted units.
        tokens: One token per unit, even if the answer is rejected. Empty if the audio is too short.
        level_db: The speech level, in dBFS.
        snr_db: The signal-to-noise ratio.
        text_score: How well the audio matches `text`. It is at most 1, and fails the text check below 0.
        rejection_reason: None, no-speech, too-quiet, too-noisy, unclear-words or wrong-words.
        worst_unit: The unit whose token has the lowest acoustic score.
    """

    samples: Samples
    text: UnitSequence
    tokens: tuple[Token, ...]
    level_db: float
    snr_db: float
    text_score: float
    rejection_reason: Reason | None
    worst_unit: str | None = None

    @property
    def cepstra(self) -> Frames:
        """The MFCCs with shape (frames, 39), without CMN. Not cached, because calls retain their answers."""
        return compute_mfcc(self.samples)
