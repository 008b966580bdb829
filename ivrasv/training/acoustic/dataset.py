"""Generates simulated telephone answers, with frame-level labels, from force-aligned recordings."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import soxr
from numpy.typing import NDArray

from ivrasv.datasets.augmentation import ChannelSampler, compute_active_level
from ivrasv.speech.acoustic.gmm import NOISE_STATE_COUNT, STATES_PER_PHONEME
from ivrasv.speech.acoustic.tdnn import FIRST_UNIT_COLUMN, STATES_PER_PRONUNCIATION
from ivrasv.speech.audio import RATE, Samples
from ivrasv.speech.features import HOP, WINDOW_OFFSET
from ivrasv.speech.grammar import FILLER, SILENCE
from ivrasv.speech.lexicon import Pronunciation
from ivrasv.training.acoustic.alignment import AlignedWord, Alignment

type Labels = NDArray[np.int32]

# The columns of `LabelledAudio.labels`.
PHONEME_COLUMN = 0
UNIT_COLUMN = 1

# In running speech, a shorter "to" or "for" is reduced and does not sound like "two" or "four".
_MIN_WORD_FRAMES = 16
_MIN_ISOLATED_WORD_FRAMES = 24
_MIN_ENDING_FRAMES = 20
_MAX_MARGIN_FRAMES = 8
_MIN_EXCERPT_FRAMES = 300
_RARE_UNIT_CLIP_COUNT = 300
_HESITATIONS = [("AH", "M"), ("AH",), ("ER",), ("M",), ("EH", "M")]
_ACTIVE_LEVEL = 0.05

# The composition of an answer.
_SPEED_RANGE = (0.87, 1.15)
_EXCERPT_PROBABILITIES = (0.0, 0.8)  # One is chosen per answer, with the following weights.
_EXCERPT_PROBABILITY_WEIGHTS = (0.75, 0.25)
_PRIMARY_UNIT_SET_PROBABILITY = 0.7
_UNIT_SEQUENCE_PROBABILITY = 0.55
_FILLER_PROBABILITY = 0.1
_NOISE_BURST_PROBABILITY = 0.1

# Its timing.
_MAX_PAUSE_FRAMES = (0, 8, 40)  # One is chosen per answer, with the following weights.
_MAX_PAUSE_WEIGHTS = (0.35, 0.4, 0.25)
_LEADING_SILENCE_PROBABILITY = 0.85
_MAX_LEADING_SILENCE_FRAMES = 45
_SHORT_PAUSE_PROBABILITY = 0.9
_LONG_PAUSE_RANGE_FRAMES = (20, 70)
_TRIM_PROBABILITY = 0.3

# Its distortions.
_NOISE_GATE_PROBABILITY = 0.55
_CLIPPING_PROBABILITY = 0.15
_SILENCE_SUPPRESSION_PROBABILITY = 0.12


@dataclass(frozen=True, eq=False)
class LabelledAudio:
    """Audio with two labels per frame.

    Attributes:
        samples: Shape (frames * HOP,).
        labels: Shape (frames, 2). `PHONEME_COLUMN` is the phoneme HMM state. `UNIT_COLUMN` is the unit state,
            numbered like the TDNN's outputs, but over the pronunciations of all unit sets.
    """

    samples: Samples
    labels: Labels

    def __len__(self) -> int:
        return len(self.labels)

    def slice_frames(self, start: int, end: int) -> LabelledAudio:
        start = max(start, 0)
        return LabelledAudio(self.samples[start * HOP : end * HOP], self.labels[start:end])

    def with_unit_states(self, unit_states: Labels) -> LabelledAudio:
        labels = self.labels.copy()
        labels[:, UNIT_COLUMN] = unit_states
        return LabelledAudio(self.samples, labels)


class _CorpusSampler:
    """Samples clips, weighting a corpus by the square root of its size so that rare accents have effect."""

    def __init__(self) -> None:
        self._clips_by_corpus: dict[str, list[tuple[LabelledAudio, str]]] = defaultdict(list)

    def __len__(self) -> int:
        return sum(map(len, self._clips_by_corpus.values()))

    def add_clip(self, clip: LabelledAudio, corpus: str, speaker: str = "") -> None:
        self._clips_by_corpus[corpus].append((clip, speaker))

    def sample_clip(self, rng: np.random.Generator) -> tuple[LabelledAudio, str]:
        """Return a random clip and its speaker."""
        corpora = list(self._clips_by_corpus.values())
        cumulative_weights = np.cumsum([len(clips) ** 0.5 for clips in corpora])
        clips = corpora[int(np.searchsorted(cumulative_weights, rng.random() * cumulative_weights[-1]))]
        return clips[rng.integers(len(clips))]


class AcousticDataset:
    """An unbounded source of training examples. Most of them use the first of `unit_sets`."""

    def __init__(
        self,
        alignments: Sequence[Alignment],
        unit_sets: Sequence[Sequence[Pronunciation]],
        channel_sampler: ChannelSampler,
    ) -> None:
        self.pronunciations = list(
            dict.fromkeys(pronunciation for unit_set in unit_sets for pronunciation in unit_set)
        )
        self._channel_sampler = channel_sampler
        self._unit_clips = {pronunciation: _CorpusSampler() for pronunciation in self.pronunciations}
        self._primary_clips_by_speaker: dict[str, list[LabelledAudio]] = defaultdict(list)
        self._unit_sequences = _CorpusSampler()
        self._sentences = _CorpusSampler()
        self._fillers = _CorpusSampler()
        clips = [self._add_utterance(alignment, set(unit_sets[0])) for alignment in alignments]
        self._extract_word_endings(alignments, clips)
        self._unit_sets = [
            [pronunciation for pronunciation in unit_set if self._unit_clips[pronunciation]]
            for unit_set in unit_sets
        ]

    def sample_example(self, frame_count: int, rng: np.random.Generator) -> tuple[Samples, Labels]:
        """Return an answer at a random speed over a random channel, and its labels (frame_count, 2)."""
        speed = rng.uniform(*_SPEED_RANGE)
        clip = _concatenate_clips(self._generate_clips(rng), int(frame_count * speed) + 4, rng)
        samples = np.pad(_apply_microphone_distortion(clip.samples, rng), WINDOW_OFFSET)
        samples = soxr.resample(samples, RATE * speed, RATE, "LQ")[: frame_count * HOP + 2 * WINDOW_OFFSET]
        samples = self._channel_sampler.sample_mixed(rng).apply(samples, rng)
        labels = clip.labels[((np.arange(frame_count) + 0.5) * speed).astype(int)]
        if rng.random() < _SILENCE_SUPPRESSION_PROBABILITY:
            samples = _apply_silence_suppression(samples, labels, rng)
        return samples, labels

    def _add_utterance(self, alignment: Alignment, primary_units: set[Pronunciation]) -> LabelledAudio:
        """Label an utterance, add it and its words to the samplers, and return it."""
        utterance = alignment.utterance
        phoneme_states = alignment.states
        unit_count = sum(word.pronunciation in self._unit_clips for word in alignment.words)
        is_unit_sequence = unit_count > len(alignment.words) / 3
        words = [
            word for word in alignment.words if is_unit_sequence or word.end - word.start >= _MIN_WORD_FRAMES
        ]

        unit_states = np.where(phoneme_states == SILENCE, SILENCE, FILLER).astype(np.int32)
        for word in words:
            if word.pronunciation in self._unit_clips:
                unit_states[word.start : word.end] = self._compute_unit_states(word, phoneme_states)
        samples = utterance.samples[WINDOW_OFFSET:][: len(phoneme_states) * HOP]
        gain = np.float32(_ACTIVE_LEVEL / compute_active_level(samples))
        clip = LabelledAudio(samples * gain, np.column_stack((phoneme_states, unit_states)))

        for word in words:
            if word.pronunciation not in self._unit_clips:
                self._fillers.add_clip(clip.slice_frames(word.start, word.end), "words")
            elif is_unit_sequence or word.end - word.start >= _MIN_ISOLATED_WORD_FRAMES:
                word_clip = _slice_with_margins(clip, word)
                self._unit_clips[word.pronunciation].add_clip(word_clip, utterance.corpus, utterance.speaker)
                if word.pronunciation in primary_units:
                    self._primary_clips_by_speaker[utterance.speaker].append(word_clip)
        if len(alignment.words) > 1:
            sampler = self._unit_sequences if is_unit_sequence else self._sentences
            sampler.add_clip(clip, utterance.corpus)
        return clip

    def _compute_unit_states(self, word: AlignedWord, phoneme_states: Labels) -> Labels:
        """Return the unit state of each frame of `word`, spaced evenly over its phoneme states."""
        boundaries = np.flatnonzero(np.diff(phoneme_states[word.start : word.end], prepend=-1, append=-1))
        frame_centres = np.arange(boundaries[-1]) + 0.5
        offsets = np.interp(
            frame_centres, boundaries, np.linspace(0, STATES_PER_PRONUNCIATION, len(boundaries))
        )
        first_state = FIRST_UNIT_COLUMN + STATES_PER_PRONUNCIATION * self.pronunciations.index(
            word.pronunciation
        )
        return first_state + offsets.astype(np.int32)

    def _extract_word_endings(self, alignments: Sequence[Alignment], clips: Sequence[LabelledAudio]) -> None:
        """Obtain hesitations and rare units from the endings of other words, such as "oh" from "go"."""
        rare_units = [
            pronunciation
            for pronunciation, sampler in self._unit_clips.items()
            if len(sampler) < _RARE_UNIT_CLIP_COUNT
        ]
        for alignment, clip in zip(alignments, clips, strict=True):
            for word in alignment.words:
                if word.pronunciation in self._unit_clips:
                    continue
                for suffix in (*rare_units, *_HESITATIONS):
                    if word.pronunciation[-len(suffix) :] == suffix:
                        self._add_word_ending(clip, word, suffix)

    def _add_word_ending(self, clip: LabelledAudio, word: AlignedWord, suffix: Pronunciation) -> None:
        phoneme_states = clip.labels[:, PHONEME_COLUMN]
        state_starts = np.flatnonzero(np.diff(phoneme_states[word.start : word.end], prepend=-1))
        ending_offset = int(state_starts[-STATES_PER_PHONEME * len(suffix)])
        ending = AlignedWord(suffix, word.start + ending_offset, word.end)
        if ending.end - ending.start < _MIN_ENDING_FRAMES:
            return
        ending_clip = clip.slice_frames(ending.start, ending.end)
        if suffix in self._unit_clips:
            unit_states = self._compute_unit_states(ending, phoneme_states)
            self._unit_clips[suffix].add_clip(ending_clip.with_unit_states(unit_states), "endings")
        else:
            self._fillers.add_clip(ending_clip, "hesitations")

    def _generate_clips(self, rng: np.random.Generator) -> Iterator[LabelledAudio]:
        """Yield clips indefinitely: mostly random units, with utterance excerpts, fillers and noise."""
        excerpt_probability = rng.choice(_EXCERPT_PROBABILITIES, p=_EXCERPT_PROBABILITY_WEIGHTS)
        use_primary = rng.random() < _PRIMARY_UNIT_SET_PROBABILITY
        unit_set_index = 0 if use_primary else rng.integers(len(self._unit_sets))
        unit_set = self._unit_sets[unit_set_index]
        while True:
            utterances = (
                self._unit_sequences if rng.random() < _UNIT_SEQUENCE_PROBABILITY else self._sentences
            )
            if utterances and rng.random() < excerpt_probability:
                yield _sample_excerpt(utterances.sample_clip(rng)[0], rng)
            elif self._fillers and rng.random() < _FILLER_PROBABILITY:
                yield self._fillers.sample_clip(rng)[0]
            elif rng.random() < _NOISE_BURST_PROBABILITY:
                yield _generate_noise_burst(rng)
            else:
                clip, speaker = self._unit_clips[unit_set[rng.integers(len(unit_set))]].sample_clip(rng)
                yield clip
                # Up to two more units follow from the same speaker.
                speaker_clips = self._primary_clips_by_speaker.get(speaker, [])
                if unit_set_index == 0 and len(speaker_clips) > 2:
                    for index in rng.integers(len(speaker_clips), size=rng.integers(3)):
                        yield speaker_clips[index]


def _sample_excerpt(clip: LabelledAudio, rng: np.random.Generator) -> LabelledAudio:
    """Return `clip` from a random frame that is not inside a unit."""
    latest_start = rng.integers(max(len(clip) - _MIN_EXCERPT_FRAMES, 1))
    non_unit_frames = np.flatnonzero(clip.labels[: latest_start + 1, UNIT_COLUMN] <= FILLER)
    return clip.slice_frames(int(non_unit_frames[-1]) if len(non_unit_frames) else 0, len(clip))


def _slice_with_margins(clip: LabelledAudio, word: AlignedWord) -> LabelledAudio:
    """Return `word` with up to `_MAX_MARGIN_FRAMES` of the recorded silence on each side."""
    is_silent = clip.labels[:, PHONEME_COLUMN] < NOISE_STATE_COUNT
    leading_frames = int(np.cumprod(is_silent[: word.start][::-1][:_MAX_MARGIN_FRAMES]).sum())
    trailing_frames = int(np.cumprod(is_silent[word.end :][:_MAX_MARGIN_FRAMES]).sum())
    return clip.slice_frames(word.start - leading_frames, word.end + trailing_frames)


def _apply_microphone_distortion(samples: Samples, rng: np.random.Generator) -> Samples:
    """Simulate a mobile phone's noise gate, which attenuates the /s/ of "six", and soft clipping."""
    frames = samples.reshape(-1, HOP)
    if rng.random() < _NOISE_GATE_PROBABILITY:
        power = np.convolve(np.square(frames).mean(1), [0.25, 0.5, 0.25], "same")
        relative_power = np.clip(power / np.quantile(power + 1e-12, 0.85), 1e-3, 1)
        # A positive exponent expands the dynamic range, and a negative one compresses it.
        frame_gains = relative_power ** rng.uniform(-0.15, 0.5)
        frame_positions = np.arange(len(samples)) / HOP - 0.5
        samples = samples * np.interp(frame_positions, np.arange(len(frames)), frame_gains).astype(np.float32)
    if rng.random() < _CLIPPING_PROBABILITY:
        samples = np.tanh(samples * rng.uniform(5, 30))
    return samples.astype(np.float32)


def _apply_silence_suppression(samples: Samples, labels: Labels, rng: np.random.Generator) -> Samples:
    """Mute or attenuate the pauses, as discontinuous transmission (DTX) does."""
    hangover_frames = rng.integers(12)
    is_speech = labels[:, UNIT_COLUMN] != SILENCE
    is_transmitted = np.convolve(is_speech, np.ones(2 * hangover_frames + 1), "same") > 0
    pause_gain = rng.choice([0, 0, 0.03, 0.2])
    frame_gains = np.where(is_transmitted, 1, pause_gain).astype(np.float32)
    return samples * np.pad(frame_gains.repeat(HOP), WINDOW_OFFSET, "edge")


def _generate_noise_burst(rng: np.random.Generator) -> LabelledAudio:
    """Return coloured noise with an abrupt onset and exponential decay, like a click, breath or cough."""
    frame_count = int(rng.integers(3, 40))
    spectrum = np.fft.rfft(rng.standard_normal(frame_count * HOP))
    log_gains = np.interp(np.linspace(0, 9, len(spectrum)), np.arange(10), rng.normal(0, 1, 10))
    envelope = np.exp(-np.linspace(0, rng.uniform(1, 6), frame_count * HOP))
    noise = np.fft.irfft(spectrum * np.exp(log_gains)) * envelope
    noise *= 10 ** rng.uniform(-2.3, -0.9) / noise.std()
    return LabelledAudio(noise.astype(np.float32), np.full((frame_count, 2), SILENCE, np.int32))


def _trim_clip(
    clip: LabelledAudio, speech_frames: NDArray[np.intp], rng: np.random.Generator
) -> LabelledAudio:
    """Remove the silence and a few frames of speech from each end, to imitate coarticulation."""
    start = speech_frames[0] + rng.integers(2)
    end = speech_frames[-1] + 1 - rng.integers(min(6, len(speech_frames) // 6 + 1))
    return clip.slice_frames(start, end)


def _concatenate_clips(
    clips: Iterator[LabelledAudio], frame_count: int, rng: np.random.Generator
) -> LabelledAudio:
    """Fill `frame_count` frames from `clips`, with random gains and with no, short or long pauses."""
    samples = np.zeros(frame_count * HOP, np.float32)
    labels = np.full((frame_count, 2), SILENCE, np.int32)
    max_pause_frames = rng.choice(_MAX_PAUSE_FRAMES, p=_MAX_PAUSE_WEIGHTS)
    offset = (
        int(rng.integers(_MAX_LEADING_SILENCE_FRAMES)) if rng.random() < _LEADING_SILENCE_PROBABILITY else 0
    )
    while offset < frame_count:
        clip = next(clips)
        speech_frames = np.flatnonzero(clip.labels[:, UNIT_COLUMN] != SILENCE)
        if len(speech_frames) and (not max_pause_frames or rng.random() < _TRIM_PROBABILITY):
            clip = _trim_clip(clip, speech_frames, rng)
        clip = clip.slice_frames(0, frame_count - offset)
        fade_in = np.minimum(np.arange(len(clip.samples), dtype=np.float32) / HOP, 1)
        gain = np.float32(10 ** rng.normal(0, 0.15))
        samples[offset * HOP :][: len(clip.samples)] += clip.samples * fade_in * fade_in[::-1] * gain
        labels[offset:][: len(clip)] = clip.labels
        if rng.random() < _SHORT_PAUSE_PROBABILITY:
            pause_frames = rng.integers(-1, max_pause_frames + 1)  # -1 overlaps the clips by a frame.
        else:
            pause_frames = rng.integers(*_LONG_PAUSE_RANGE_FRAMES)
        offset += len(clip) + int(pause_frames)
    return LabelledAudio(samples, labels)
