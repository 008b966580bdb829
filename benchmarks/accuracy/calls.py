"""Simulates whole calls of up to three passwords, from populations that calibration did not use."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ivrasv.common.limits import MAX_PASSWORDS
from ivrasv.common.progress import no_progress
from ivrasv.datasets.augmentation import ChannelSampler, SimulatedChannel
from ivrasv.datasets.recordings import Recording, read_recordings
from ivrasv.evaluation.trials import IMPOSTOR, TARGET, Trial, Trials
from ivrasv.outcome import Reason, Result
from ivrasv.speech.audio import RATE
from ivrasv.training.speaker.data_selection import remove_silence
from ivrasv.training.speaker.simulation import (
    CorpusSpeaker,
    WordRecording,
    segment_speakers,
    shuffle_into_sequences,
    simulate_answer,
    split_repetitions,
)
from ivrasv.voice.answer_features import AnswerFeatures
from ivrasv.voice.cohort import Cohort
from ivrasv.voice.model import SpeakerModel
from ivrasv.voice.verifier import Verifier

POPULATIONS = ("digits-dev", "an4-train", "speechocean", "arabic-words", "fsdd")
POPULATIONS_WITHOUT_ENGLISH_DIGITS = ("speechocean", "arabic-words")
SAME_PHONE, OTHER_PHONE = "same phone", "other phone"
MAX_SPEAKER_COUNT = 60
CALLS_PER_CONDITION = 240
PASSWORD_LENGTH = 5

_PSEUDO_WORD_SAMPLES = RATE * 45 // 100
_MAX_PSEUDO_WORD_COUNT = 60
_MIN_WORD_SAMPLES = RATE // 8


class CallTrials(NamedTuple):
    first_password: Trials
    whole_call: Trials


@dataclass
class SimulatedCall:
    """A call whose answers are generated on demand, and shared by all the claims that it makes."""

    verifier: Verifier
    words: Sequence[WordRecording]
    channel: SimulatedChannel
    mode: str
    rng: np.random.Generator
    answers: list[AnswerFeatures] = field(default_factory=list)

    def verify_claim(self, model: SpeakerModel, cohort: Cohort) -> list[Result]:
        """Return the result after each password."""
        scores = []
        results: list[Result] = []
        while len(results) < MAX_PASSWORDS and set(results) <= {Result.INCONCLUSIVE}:
            if len(self.answers) == len(results):
                self.answers.append(self._simulate_password())
            score = self.verifier.score(self.answers[len(results)], model, cohort, scores)
            if score.rejection_reason is Reason.NOT_ENROLLED:
                # Few of these speakers have every digit, and a live call prompts only enrolled ones.
                score = replace(score, rejection_reason=None)
            scores.append(score)
            results.append(self.verifier.decide(scores, is_last=len(scores) == MAX_PASSWORDS).result)
        return results

    def _simulate_password(self) -> AnswerFeatures:
        indices = np.resize(self.rng.permutation(len(self.words)), PASSWORD_LENGTH)
        words = [self.words[index] for index in indices.tolist()]
        answer = simulate_answer(words, self.channel, self.verifier.segmenter, self.mode, self.rng)
        return self.verifier.extract_features(answer)


def measure_calls(corpora_directory: Path, population: str) -> dict[str, CallTrials]:
    """Return the decisions for each channel condition."""
    verifier = Verifier.load()
    sampler = ChannelSampler.load(corpora_directory / "surroundings-dev")
    rng = np.random.default_rng(0)
    recordings = read_recordings(corpora_directory / population / "recordings.csv")
    if population in POPULATIONS_WITHOUT_ENGLISH_DIGITS:
        speakers, mode = _extract_pseudo_digits(verifier, recordings, population), "man"
    else:
        speakers, mode = segment_speakers(recordings, verifier.segmenter, "txt", no_progress), "txt"
    speakers = sorted(speakers, key=lambda speaker: -len(speaker.words))[:MAX_SPEAKER_COUNT]

    handset = sampler.sample_clean(rng).handset
    call_numbers = range(CALLS_PER_CONDITION // len(speakers))
    unranked_models, calls = {}, {}
    for speaker in speakers:
        enrolment_words, test_words = split_repetitions(speaker)
        channel = sampler.sample_clean(rng, handset)
        answers = [
            simulate_answer(words, channel, verifier.segmenter, mode, rng)
            for words in shuffle_into_sequences(enrolment_words, PASSWORD_LENGTH, rng)
        ]
        unranked_models[speaker] = verifier.build_unranked_model(answers, concatenate=False)
        calls[speaker, SAME_PHONE] = [
            SimulatedCall(verifier, test_words, sampler.sample_clean(rng, handset), mode, rng)
            for _ in call_numbers
        ]
        calls[speaker, OTHER_PHONE] = [
            SimulatedCall(verifier, test_words, sampler.sample_degraded(rng), mode, rng) for _ in call_numbers
        ]
    return _verify_calls(verifier, unranked_models, calls)


def _verify_calls(
    verifier: Verifier,
    unranked_models: dict[CorpusSpeaker, SpeakerModel],
    calls: dict[tuple[CorpusSpeaker, str], list[SimulatedCall]],
) -> dict[str, CallTrials]:
    """Enrol each half of the speakers in turn. The other half claim every same-sex account."""
    speakers = list(unranked_models)
    first_trials: dict[str, list[Trial]] = {SAME_PHONE: [], OTHER_PHONE: []}
    final_trials: dict[str, list[Trial]] = {SAME_PHONE: [], OTHER_PHONE: []}
    for members in speakers[::2], speakers[1::2]:
        models, cohort = verifier.rank_as_cohort({member: unranked_models[member] for member in members})
        for (caller, condition), caller_calls in calls.items():
            if caller in models:
                claimed_speakers = [caller]
            else:
                claimed_speakers = [member for member in members if not member.is_opposite_sex(caller)]
            for member in claimed_speakers:
                trial = Trial(0, TARGET if member is caller else IMPOSTOR, member.name, caller.name)
                for call in caller_calls:
                    results = call.verify_claim(models[member], cohort)
                    first_trials[condition].append(trial._replace(decision=results[0]))
                    final_trials[condition].append(trial._replace(decision=results[-1]))
    return {
        condition: CallTrials(Trials.from_trials(trials), Trials.from_trials(final_trials[condition]))
        for condition, trials in first_trials.items()
    }


def _extract_pseudo_digits(
    verifier: Verifier, recordings: Sequence[Recording], population: str
) -> list[CorpusSpeaker]:
    """Label other speech as English digits. It must be scored in mode `man`, without the text check."""
    units_by_word = {word: unit for unit, word in verifier.pack.get_words().items()}
    units_by_word |= {unit: unit for unit in verifier.units}
    words_by_speaker: dict[tuple[str, str], list[WordRecording]] = {}
    for recording in recordings:
        words = words_by_speaker.setdefault((recording.speaker, recording.sex), [])
        if population == "speechocean" and len(words) < _MAX_PSEUDO_WORD_COUNT:
            speech = remove_silence(recording.read())
            for start in range(0, len(speech) - _PSEUDO_WORD_SAMPLES, _PSEUDO_WORD_SAMPLES):
                unit = verifier.units[len(words) % len(verifier.units)]
                words.append(WordRecording(unit, speech[start : start + _PSEUDO_WORD_SAMPLES]))
        elif population == "arabic-words" and recording.text[0] in units_by_word:
            words.append(WordRecording(units_by_word[recording.text[0]], remove_silence(recording.read())))
    return [
        CorpusSpeaker(name, sex, [word for word in words if len(word.samples) > _MIN_WORD_SAMPLES])
        for (name, sex), words in words_by_speaker.items()
    ]
