"""Simulates callers from a corpus, by segmenting its recordings into words and concatenating those."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain, cycle, islice

import numpy as np

from ivrasv.common.progress import ProgressTracker
from ivrasv.datasets.augmentation import ChannelSampler, SimulatedChannel, join_words
from ivrasv.datasets.recordings import Recording
from ivrasv.datasets.segmentation import segment_recording
from ivrasv.speech.answer import Answer, Token
from ivrasv.speech.audio import Samples
from ivrasv.speech.features import HOP, WINDOW_OFFSET
from ivrasv.speech.segmenter import Segmenter
from ivrasv.voice.answer_features import AnswerFeatures
from ivrasv.voice.ensemble import ExpertEnsemble
from ivrasv.voice.model import SpeakerModel
from ivrasv.voice.passwords import ENROLMENT_REPETITIONS, ENROLMENT_TEXT_LENGTH, get_min_length

_WORD_MARGIN_SAMPLES = 3 * HOP  # The segmenter excludes weak onsets and endings from a token.


@dataclass(frozen=True, eq=False)
class WordRecording:
    unit: str
    samples: Samples


@dataclass(frozen=True, eq=False)
class CorpusSpeaker:
    """A speaker's isolated words. `sex` is "f", "m", or empty if it is unknown."""

    name: str
    sex: str
    words: Sequence[WordRecording]

    def group_by_unit(self) -> dict[str, list[WordRecording]]:
        words_by_unit = defaultdict(list)
        for word in self.words:
            words_by_unit[word.unit].append(word)
        return dict(words_by_unit)

    def is_opposite_sex(self, speaker: CorpusSpeaker) -> bool:
        """Return whether the sexes of both speakers are known and differ."""
        return {self.sex, speaker.sex} == {"f", "m"}


def segment_speakers(
    recordings: Sequence[Recording],
    segmenter: Segmenter,
    mode: str,
    track_progress: ProgressTracker,
    channel: int | None = None,
) -> list[CorpusSpeaker]:
    """Extract the words of the recordings that consist mostly of units and pass the text check."""
    units_by_spelling = {unit: unit for unit in segmenter.units} | dict(segmenter.vocabulary.spellings)
    usable_recordings = []
    for recording in recordings:
        text = tuple(units_by_spelling[word] for word in recording.text if word in units_by_spelling)
        if 2 * len(text) > len(recording.text):
            usable_recordings.append(replace(recording, text=text))
    sexes = {recording.speaker: recording.sex for recording in usable_recordings if recording.sex}
    words_by_speaker: dict[str, list[WordRecording]] = defaultdict(list)
    for recording in track_progress(usable_recordings, "Extracting words"):
        answer = segment_recording(segmenter, recording, mode, channel)
        if answer.text_score >= 0:
            words_by_speaker[recording.speaker] += extract_words(answer)
    return [CorpusSpeaker(name, sexes.get(name, ""), words) for name, words in words_by_speaker.items()]


def extract_words(answer: Answer) -> list[WordRecording]:
    """Return each token's audio, with a margin that extends at most halfway to the adjacent token."""
    starts = np.array([token.start for token in answer.tokens]) * HOP + WINDOW_OFFSET
    ends = np.array([token.end for token in answer.tokens]) * HOP + WINDOW_OFFSET
    limits = np.r_[0, (ends[:-1] + starts[1:]) // 2, len(answer.samples)]
    starts = np.maximum(starts - _WORD_MARGIN_SAMPLES, limits[:-1])
    ends = np.minimum(ends + _WORD_MARGIN_SAMPLES, limits[1:])
    return [
        WordRecording(token.unit, answer.samples[start:end].copy())
        for token, start, end in zip(answer.tokens, starts, ends, strict=True)
    ]


def simulate_answer(
    words: Sequence[WordRecording],
    channel: SimulatedChannel,
    segmenter: Segmenter,
    mode: str,
    rng: np.random.Generator,
) -> Answer:
    """Concatenate `words`, apply `channel`, and segment the audio. Mode `man` uses the known boundaries."""
    speech, sample_spans = join_words([word.samples for word in words], rng)
    samples = channel.apply(speech, rng)
    text = tuple(word.unit for word in words)
    if mode != "man":
        return segmenter.segment_audio(samples, text, mode)
    frame_spans = (np.array(sample_spans) - WINDOW_OFFSET) // HOP
    tokens = [Token(unit, *span) for unit, span in zip(text, frame_spans.tolist(), strict=True)]
    return segmenter.apply_labels(samples, text, tokens)


def shuffle_into_sequences(
    words: Sequence[WordRecording], length: int, rng: np.random.Generator
) -> list[list[WordRecording]]:
    """Shuffle `words`, and partition them into sequences of about `length` words."""
    sequence_count = max(round(len(words) / length), 1)
    index_groups = np.array_split(rng.permutation(len(words)), sequence_count)
    return [[words[index] for index in indices.tolist()] for indices in index_groups]


def split_repetitions(speaker: CorpusSpeaker) -> tuple[list[WordRecording], list[WordRecording]]:
    """Return disjoint enrolment and test words, with as many units as possible in both lists."""
    enrolment_words: list[WordRecording] = []
    test_words: list[WordRecording] = []
    for index, repetitions in enumerate(sorted(speaker.group_by_unit().values(), key=len)):
        if len(repetitions) > 1:
            enrolment_count = min(ENROLMENT_REPETITIONS, (len(repetitions) + 1) // 2)
        else:
            enrolment_count = int(index % 3 != 2)  # Every third unit with one recording is a test word.
        enrolment_words += repetitions[:enrolment_count]
        test_words += repetitions[enrolment_count:]
    return enrolment_words, test_words


@dataclass(frozen=True)
class CallSimulator:
    """Simulates enrolments and passwords, and extracts their features."""

    ensemble: ExpertEnsemble
    segmenter: Segmenter
    channel_sampler: ChannelSampler
    rng: np.random.Generator
    track_progress: ProgressTracker

    def simulate_password(
        self, words: Sequence[WordRecording], channel: SimulatedChannel, mode: str = ""
    ) -> AnswerFeatures:
        """Simulate a password of minimum length, repeating a unit only if `words` has too few units.

        `mode` defaults to the recipe's segmentation mode for tests.
        """
        mode = mode or self.ensemble.recipe.segmentation.test
        shuffled_words = [words[index] for index in self.rng.permutation(len(words)).tolist()]
        distinct_words = {word.unit: word for word in shuffled_words}.values()
        password_length = get_min_length(self.ensemble.units)
        password = list(islice(chain(distinct_words, cycle(shuffled_words)), password_length))
        return self.ensemble.extract_features(
            simulate_answer(password, channel, self.segmenter, mode, self.rng)
        )

    def simulate_enrolment(self, words: Sequence[WordRecording], channel: SimulatedChannel) -> SpeakerModel:
        """Return the unranked model from the first `ENROLMENT_REPETITIONS` recordings of each unit."""
        words_by_unit = CorpusSpeaker("", "", words).group_by_unit()
        enrolment_words = [
            word for repetitions in words_by_unit.values() for word in repetitions[:ENROLMENT_REPETITIONS]
        ]
        mode = self.ensemble.recipe.segmentation.enrolment
        features = [
            self.ensemble.extract_features(simulate_answer(sequence, channel, self.segmenter, mode, self.rng))
            for sequence in shuffle_into_sequences(enrolment_words, ENROLMENT_TEXT_LENGTH, self.rng)
        ]
        return self.ensemble.build_unranked_model(features)
