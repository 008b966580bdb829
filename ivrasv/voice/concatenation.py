"""Concatenates recordings of isolated words into utterances that resemble a caller's answers."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ivrasv.speech.answer import Answer, Token
from ivrasv.speech.features import HOP
from ivrasv.voice.passwords import ENROLMENT_TEXT_LENGTH, MIN_PASSWORD_LENGTH


def is_full_utterance(answer: Answer) -> bool:
    """Return whether `answer` has as many tokens as the shortest password."""
    return len(answer.tokens) >= MIN_PASSWORD_LENGTH


def concatenate_isolated_words(answers: Sequence[Answer]) -> list[Answer]:
    """Return the full utterances in `answers`, followed by concatenations of the shorter ones.

    Experts estimate the channel from the mean of a whole answer (cepstral mean normalisation), and the
    mean of one word mostly represents that word. Answers without tokens are dropped.
    """
    utterances = [answer for answer in answers if is_full_utterance(answer)]
    words = [answer for answer in answers if answer.tokens and not is_full_utterance(answer)]
    # Sorting and striding spreads the repetitions of a unit over different utterances.
    words.sort(key=lambda word: word.text)
    token_count = sum(len(word.tokens) for word in words)
    utterance_count = min(len(words), max(token_count // ENROLMENT_TEXT_LENGTH, 1))
    return utterances + [
        _concatenate_answers(words[offset::utterance_count]) for offset in range(utterance_count)
    ]


def _concatenate_answers(answers: Sequence[Answer]) -> Answer:
    tokens: list[Token] = []
    segments = []
    frame_offset = 0
    for answer in answers:
        tokens += [
            Token(token.unit, token.start + frame_offset, token.end + frame_offset) for token in answer.tokens
        ]
        # Padding to a whole number of frames keeps the next answer's tokens aligned.
        segments.append(np.pad(answer.samples, (0, -len(answer.samples) % HOP)))
        frame_offset += len(segments[-1]) // HOP
    text = tuple(unit for answer in answers for unit in answer.text)
    return replace(answers[0], samples=np.concatenate(segments), text=text, tokens=tuple(tokens))
