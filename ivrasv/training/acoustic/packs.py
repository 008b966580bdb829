"""Trains a language pack's segmenter, from the public corpora or from a user's recordings."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from ivrasv.common.files import write_toml
from ivrasv.common.progress import ProgressTracker, no_progress
from ivrasv.datasets.augmentation import ChannelSampler
from ivrasv.datasets.recordings import Recording, read_recordings
from ivrasv.errors import InputError
from ivrasv.speech.acoustic.tdnn import MODEL_FILENAME as TDNN_FILENAME
from ivrasv.speech.audio import RATE
from ivrasv.speech.features import WINDOW_LENGTH, compute_log_mel
from ivrasv.speech.lexicon import Lexicon, read_lexicon, write_lexicon
from ivrasv.speech.pack import LEXICON_FILENAME, MANIFEST_FILENAME, PACK_FORMAT, LanguagePack, UnitSets
from ivrasv.training.acoustic.alignment import ForcedAligner, TranscribedUtterance
from ivrasv.training.acoustic.dataset import AcousticDataset
from ivrasv.training.acoustic.gmm import retrain_on_augmented_audio

ENGLISH_CORPORA = ("digits-train", "an4-train", "speechocean", "librispeech")
MAX_SENTENCES_PER_CORPUS = 900
MAX_RECORDING_SECONDS = 60
MIN_RECORDINGS_PER_UNIT = 5
MAX_UNIT_COUNT = 100

_GMM_EXAMPLES_PER_UTTERANCE = 4
_MAX_GMM_EXAMPLE_COUNT = 4000
_FRAMES_PER_PSEUDO_PHONEME = 10
_PSEUDO_PHONEME_COUNT_RANGE = (3, 6)


def train_english(
    corpora_directory: Path,
    output_directory: Path,
    extra_lists: Sequence[Path] = (),
    step_count: int = 0,
    track_progress: ProgressTracker = no_progress,
    channel: int | None = None,
) -> LanguagePack:
    """Train on the public corpora and `extra_lists`. A positive `step_count` also trains the TDNN."""
    english = LanguagePack.load("en")
    rng = np.random.default_rng(0)
    lexicon = {**read_lexicon(corpora_directory / "cmudict/cmudict.dict"), **english.lexicon}
    lexicon["a"] += (("AH",),)  # the indefinite article
    utterances = []
    for path in [*(corpora_directory / name / "recordings.csv" for name in ENGLISH_CORPORA), *extra_lists]:
        recordings = _select_recordings(read_recordings(path), lexicon, english, rng)
        utterances += _read_utterances(recordings, path.parent.name, channel, track_progress)
    pack = _create_pack(output_directory, english.unit_sets, english.lexicon)
    _train_models(
        pack, utterances, lexicon, ChannelSampler.load(corpora_directory), step_count, track_progress
    )
    return pack


def train_language(
    recordings_path: Path,
    output_directory: Path,
    lexicon_path: Path | None = None,
    channel_sampler: ChannelSampler | None = None,
    step_count: int = 0,
    track_progress: ProgressTracker = no_progress,
    channel: int | None = None,
) -> LanguagePack:
    """Train a new pack from a list of recordings. A positive `step_count` also trains the TDNN.

    The pack has the unit set `words`, of the most frequent words, and `digits` if all ten were recorded.
    """
    recordings = [recording for recording in read_recordings(recordings_path) if recording.text]
    digit_names = LanguagePack.load("en").get_words("digits")
    digits_by_name = {name: digit for digit, name in digit_names.items()}
    if not digits_by_name.keys() <= {word for recording in recordings for word in recording.text}:
        digits_by_name = {}  # Without the other English names, "six" may be a French word.
    recordings = [
        replace(recording, text=tuple(digits_by_name.get(word, word) for word in recording.text))
        for recording in recordings
    ]

    lexicon: Lexicon = {}
    if lexicon_path:
        lexicon = {
            digits_by_name.get(word, word): variants for word, variants in read_lexicon(lexicon_path).items()
        }
        for recording in recordings:
            if unknown_words := [word for word in recording.text if word not in lexicon]:
                raise recording.row.make_error(
                    f'"{unknown_words[0]}" is not in {lexicon_path}. Add its pronunciation to that file.'
                )

    word_counts = Counter(word for recording in recordings for word in recording.text)
    units = sorted(
        word for word, count in word_counts.most_common(MAX_UNIT_COUNT) if count >= MIN_RECORDINGS_PER_UNIT
    )
    if len(units) < 2:
        raise InputError(
            f"{recordings_path}: training needs at least 2 words that are each recorded "
            f"{MIN_RECORDINGS_PER_UNIT} times, got {len(units)}."
        )
    unit_sets = {"words": {unit: [digit_names[unit]] if unit in digit_names else [] for unit in units}}
    if all(word_counts[digit] >= MIN_RECORDINGS_PER_UNIT for digit in digit_names):
        unit_sets = {"digits": {digit: [name] for digit, name in digit_names.items()}, **unit_sets}

    utterances = _read_utterances(recordings, recordings_path.parent.name, channel, track_progress)
    lexicon = lexicon or _generate_lexicon(utterances)
    pack = _create_pack(output_directory, unit_sets, lexicon)
    _train_models(pack, utterances, lexicon, channel_sampler or ChannelSampler(), step_count, track_progress)
    return pack


def _select_recordings(
    recordings: list[Recording], lexicon: Lexicon, pack: LanguagePack, rng: np.random.Generator
) -> list[Recording]:
    """Return every recording in which over a third of the words are units, and a sample of the rest."""
    unit_pronunciations = {variant for variants in pack.lexicon.values() for variant in variants}
    unit_sequences: list[Recording] = []
    sentences: list[Recording] = []
    for recording in recordings:
        if recording.text and all(word in lexicon for word in recording.text):
            unit_count = sum(lexicon[word][0] in unit_pronunciations for word in recording.text)
            (unit_sequences if 3 * unit_count > len(recording.text) else sentences).append(recording)
    sampled_indices = rng.permutation(len(sentences))[:MAX_SENTENCES_PER_CORPUS]
    return unit_sequences + [sentences[index] for index in sampled_indices]


def _read_utterances(
    recordings: Sequence[Recording], corpus: str, channel: int | None, track_progress: ProgressTracker
) -> list[TranscribedUtterance]:
    utterances = []
    for recording in track_progress(recordings, f"Reading {corpus}"):
        samples = recording.read(channel)
        if not WINDOW_LENGTH <= len(samples) <= MAX_RECORDING_SECONDS * RATE:
            raise recording.row.make_error(
                f"a training recording must last {WINDOW_LENGTH / RATE:.2f} to {MAX_RECORDING_SECONDS} s, "
                f"got {len(samples) / RATE:.2f} s."
            )
        utterances.append(TranscribedUtterance(samples, recording.text, recording.speaker, corpus))
    return utterances


def _generate_lexicon(utterances: Sequence[TranscribedUtterance]) -> Lexicon:
    """Give each word unshared pseudo-phonemes, about one per 100 ms of its median duration."""
    durations_by_word: dict[str, list[float]] = {}
    for utterance in utterances:
        levels = compute_log_mel(utterance.samples).mean(1)
        speech_frame_count = np.count_nonzero(levels > (levels.max() + np.quantile(levels, 0.05)) / 2)
        for word in utterance.text:
            durations_by_word.setdefault(word, []).append(float(speech_frame_count) / len(utterance.text))
    lexicon = {}
    for word, durations in durations_by_word.items():
        estimate = round(np.median(durations) / _FRAMES_PER_PSEUDO_PHONEME) + 1
        phoneme_count = int(np.clip(estimate, *_PSEUDO_PHONEME_COUNT_RANGE))
        lexicon[word] = (tuple(f"{word}.{index}" for index in range(phoneme_count)),)
    return lexicon


def _create_pack(directory: Path, unit_sets: UnitSets, lexicon: Lexicon) -> LanguagePack:
    """Write the manifest and the lexicon of a pack that has no models yet, and load it."""
    write_toml(directory / MANIFEST_FILENAME, {"format": PACK_FORMAT, "units": unit_sets})
    unit_lexicon = {unit: lexicon[unit] for units in unit_sets.values() for unit in units}
    write_lexicon(directory / LEXICON_FILENAME, unit_lexicon)
    return LanguagePack.load(directory.resolve())


def _train_models(
    pack: LanguagePack,
    utterances: Sequence[TranscribedUtterance],
    lexicon: Lexicon,
    channel_sampler: ChannelSampler,
    step_count: int,
    track_progress: ProgressTracker,
) -> None:
    rng = np.random.default_rng(0)
    aligner = ForcedAligner(utterances, lexicon, rng)
    aligner.train_hmms(track_progress)

    unit_sets = {
        unit_set: list(dict.fromkeys(variant for unit in units for variant in pack.lexicon[unit]))
        for unit_set, units in pack.unit_sets.items()
    }
    # The unit set with the most recorded words goes first, so that it gets most of the examples.
    counts = Counter(lexicon[word][0] for utterance in utterances for word in utterance.text)
    unit_sets = dict(sorted(unit_sets.items(), key=lambda item: -sum(counts[variant] for variant in item[1])))
    dataset = AcousticDataset(
        aligner.align_utterances(track_progress), list(unit_sets.values()), channel_sampler
    )

    example_count = min(_GMM_EXAMPLES_PER_UTTERANCE * len(utterances), _MAX_GMM_EXAMPLE_COUNT)
    phoneme_hmms = retrain_on_augmented_audio(
        aligner.phoneme_hmms, dataset, example_count, rng, track_progress
    )
    phoneme_hmms.save(pack.directory)
    (pack.directory / TDNN_FILENAME).unlink(missing_ok=True)
    if step_count:
        from ivrasv.training.acoustic.tdnn import train_tdnn  # torch is an optional dependency.

        train_tdnn(
            dataset, unit_sets, phoneme_hmms.hmm.state_count, step_count, pack.directory, track_progress
        )
