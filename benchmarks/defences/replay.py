"""Measures how often the replay check detects spliced and transformed recordings."""

import math
import subprocess
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from benchmarks.defences.context import (
    PASSWORD_LENGTH,
    BenchmarkContext,
    CallerRecordings,
    TableRows,
    format_rate,
    split_recordings,
)
from ivrasv.speech.answer import Answer
from ivrasv.speech.audio import RATE, Samples, resample
from ivrasv.synthesis.all_pass import AllPassFilter
from ivrasv.training.speaker.simulation import CorpusSpeaker, WordRecording, extract_words
from ivrasv.voice.replay import compute_fingerprint, is_replay

type WordTransform = Callable[[list[WordRecording], np.random.Generator], list[WordRecording]]
type DetectionsByKind = dict[str, list[bool]]

MIN_REPLAYS_PER_KIND = 200
GENUINE_PASS_COUNT = 4
MODULATION_HZ = 3


def measure_replay_detection(
    context: BenchmarkContext, corpora: dict[str, list[CorpusSpeaker]], real_callers: list[CallerRecordings]
) -> TableRows:
    columns = {name: _test_corpus(context, speakers) for name, speakers in corpora.items()}
    if real_callers:
        columns["`real-calls`"] = _test_real_callers(context, real_callers)
    yield "Rejected as a replay", *columns
    for kind in GENUINE, *TRANSFORMS, ROOM_RECORDING:
        yield kind, *(format_rate(detections[kind]) for detections in columns.values())


def _test_corpus(context: BenchmarkContext, speakers: list[CorpusSpeaker]) -> DetectionsByKind:
    detections: DetectionsByKind = defaultdict(list)
    sampler = context.channel_sampler
    splits = [split_recordings(speaker, 2, lambda count: count - max(count // 3, 1)) for speaker in speakers]
    splits = [
        (stored_words, new_words) for stored_words, new_words in splits if len(new_words) >= PASSWORD_LENGTH
    ]
    for stored_words, new_words in splits:
        for channel in sampler.sample_clean(context.rng), sampler.sample_degraded(context.rng):
            stored_answers = context.simulate_answers(stored_words, channel)
            genuine_answers = [
                answer
                for _ in range(GENUINE_PASS_COUNT)
                for answer in context.simulate_answers(new_words, channel)
            ]
            _record_detections(stored_answers, {GENUINE: genuine_answers}, detections)
            for _ in range(math.ceil(MIN_REPLAYS_PER_KIND / (2 * len(splits)))):
                replays = _generate_replays(context, stored_answers)
                replays[ROOM_RECORDING] = [context.simulate_password(stored_words)]
                _record_detections(stored_answers, replays, detections)
    return detections


def _test_real_callers(context: BenchmarkContext, callers: list[CallerRecordings]) -> DetectionsByKind:
    detections: DetectionsByKind = defaultdict(list)
    for caller in callers:
        answers = caller.enrolment_answers + caller.test_answers
        fingerprints = [compute_fingerprint(answer) for answer in answers]
        for index, answer in enumerate(answers):
            detections[GENUINE].append(is_replay(answer, fingerprints[:index] + fingerprints[index + 1 :]))
        for _ in range(math.ceil(MIN_REPLAYS_PER_KIND / len(callers))):
            _record_detections(answers, _generate_replays(context, answers), detections)
    return detections


def _record_detections(
    stored_answers: list[Answer], answers_by_kind: dict[str, list[Answer]], detections: DetectionsByKind
) -> None:
    """Run the replay check, skipping answers that an earlier check rejects."""
    fingerprints = [compute_fingerprint(answer) for answer in stored_answers]
    for kind, answers in answers_by_kind.items():
        detections[kind] += [
            is_replay(answer, fingerprints) for answer in answers if not answer.rejection_reason
        ]


def _generate_replays(context: BenchmarkContext, stored_answers: list[Answer]) -> dict[str, list[Answer]]:
    """Splice one password from `stored_answers`, and return it under each of `TRANSFORMS`."""
    stored_words = [word for answer in stored_answers if answer.tokens for word in extract_words(answer)]
    words = context.sample_password_words(stored_words)
    return {
        kind: [context.simulate_password(transform(words, context.rng))]
        for kind, transform in TRANSFORMS.items()
    }


def _make_transform(
    effect: Callable[[Samples, float], Samples], min_change: float, max_change: float
) -> WordTransform:
    """Return a transform that applies `effect` to all words with one random factor, above or below 1."""

    def transform_words(words: list[WordRecording], rng: np.random.Generator) -> list[WordRecording]:
        factor = 1 + rng.choice([-1, 1]) * rng.uniform(min_change, max_change)
        return [replace(word, samples=effect(word.samples, factor)) for word in words]

    return transform_words


def _apply_per_word(transform: WordTransform) -> WordTransform:
    return lambda words, rng: [transformed for word in words for transformed in transform([word], rng)]


def _chain_transforms(first: WordTransform, second: WordTransform) -> WordTransform:
    return lambda words, rng: second(first(words, rng), rng)


def _change_speed(samples: Samples, factor: float) -> Samples:
    return resample(samples, RATE * factor)


def _change_pitch(samples: Samples, factor: float) -> Samples:
    return _run_sox(samples, "pitch", 1200 * np.log2(factor))


def _change_tempo(samples: Samples, factor: float) -> Samples:
    return _run_sox(samples, "tempo", "-s", factor)


def _apply_sinusoidal_warp(samples: Samples, factor: float) -> Samples:
    """Modulate the speed at `MODULATION_HZ`, with a peak of `factor`."""
    indices = np.arange(len(samples))
    positions = np.cumsum(1 + (factor - 1) * np.sin(2 * np.pi * MODULATION_HZ * indices / RATE))
    return np.interp(positions, indices, samples).astype(np.float32)


def _apply_random_warp(samples: Samples, factor: float) -> Samples:
    """Interpolate between about ten random speeds per second, each within `abs(factor - 1)` of 1."""
    rng = np.random.default_rng(len(samples))
    indices = np.arange(len(samples))
    knots = np.cumsum(np.r_[0, rng.uniform(0.05, 0.15, 40)]) * RATE
    speeds = np.interp(indices, knots, 1 + (factor - 1) * rng.uniform(-1, 1, len(knots)))
    return np.interp(np.cumsum(speeds), indices, samples).astype(np.float32)


def _apply_all_pass(words: list[WordRecording], rng: np.random.Generator) -> list[WordRecording]:
    all_pass_filter = AllPassFilter(4 * RATE, rng)
    return [replace(word, samples=all_pass_filter(word.samples)) for word in words]


def _run_sox(samples: Samples, *effect: object) -> Samples:
    stream_options = ["-t", "f32", "-r", str(RATE), "-c", "1", "-"]
    command = ["sox", "-R", *stream_options, *stream_options, *map(str, effect)]
    process = subprocess.run(command, input=samples.tobytes(), capture_output=True, check=True)
    return np.frombuffer(process.stdout, np.float32)


GENUINE = "Genuine answers"
ROOM_RECORDING = "Spliced from a recording in the room"
TRANSFORMS: dict[str, WordTransform] = {
    "Spliced": lambda words, rng: words,
    "Spliced, 1 to 6% faster or slower": _make_transform(_change_speed, 0.01, 0.06),
    "Spliced, 6 to 12% faster or slower": _make_transform(_change_speed, 0.06, 0.12),
    "Spliced, each digit at its own speed, by 1 to 12%": _apply_per_word(
        _make_transform(_change_speed, 0.01, 0.12)
    ),
    "Spliced, pitch alone changed by 1 to 6%": _make_transform(_change_pitch, 0.01, 0.06),
    "Spliced, tempo alone changed by 1 to 6%": _make_transform(_change_tempo, 0.01, 0.06),
    "Spliced, speed modulated by 1 to 4%": _make_transform(_apply_sinusoidal_warp, 0.01, 0.04),
    "Spliced, speed modulated at random by 1 to 4%": _make_transform(_apply_random_warp, 0.01, 0.04),
    "Spliced, 1 to 12% faster or slower and modulated by 1 to 4%": _chain_transforms(
        _make_transform(_change_speed, 0.01, 0.12), _make_transform(_apply_sinusoidal_warp, 0.01, 0.04)
    ),
    "Spliced, each frequency delayed by up to 20 ms": _apply_all_pass,
}
