"""An answer's speaker-independent features, and their serialised form, which contains no audio."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from ivrasv.speech.answer import Answer, Token
from ivrasv.voice.arrays import Tree, decode_text, encode_text
from ivrasv.voice.experts.expert import Expert, Take


@dataclass(frozen=True, eq=False, repr=False)
class AnswerFeatures:
    """An answer with its extracted features, which do not depend on the claimed speaker."""

    answer: Answer
    takes: dict[str, list[Take]]  # By expert name, for the tokens whose units that expert scores.

    def to_tree(self) -> Tree:
        answer = self.answer
        return {
            "units": {f"{index:03}": encode_text(token.unit) for index, token in enumerate(answer.tokens)},
            "spans": np.array([(token.start, token.end) for token in answer.tokens]),
            "quality": np.array([answer.level_db, answer.snr_db, answer.text_score]),
            "takes": {
                name: {f"{index:03}": {take.unit: take.observation} for index, take in enumerate(takes)}
                for name, takes in self.takes.items()
            },
        }

    @classmethod
    def from_tree(cls, tree: Tree, experts: Mapping[str, Expert]) -> Self:
        """Restore the features of a valid answer. Its `samples` are empty."""
        text = tuple(map(decode_text, tree["units"].values()))
        tokens = tuple(Token(unit, *span) for unit, span in zip(text, tree["spans"].tolist(), strict=True))
        level_db, snr_db, text_score = tree["quality"].tolist()
        answer = Answer(np.zeros(0, np.float32), text, tokens, level_db, snr_db, text_score, None)
        takes = {
            name: [expert.create_take(*take.popitem()) for take in tree["takes"].get(name, {}).values()]
            for name, expert in experts.items()
        }
        return cls(answer, takes)


def get_answer(answer: Answer | AnswerFeatures) -> Answer:
    return answer.answer if isinstance(answer, AnswerFeatures) else answer


def collect_takes(answers: Sequence[AnswerFeatures], expert_name: str) -> list[Take]:
    return [take for features in answers for take in features.takes[expert_name]]
