"""Generates trials from a corpus. Each speaker is a member of one deployment, and an impostor at another."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from ivrasv.common.progress import ProgressTracker
from ivrasv.datasets.recordings import Recording, group_by_speaker
from ivrasv.datasets.segmentation import segment_recording
from ivrasv.errors import InputError
from ivrasv.evaluation.trials import IMPOSTOR, OTHER_SEX, TARGET, Trial, Trials
from ivrasv.outcome import Reason
from ivrasv.speech.answer import Answer
from ivrasv.voice.cohort import Cohort
from ivrasv.voice.concatenation import concatenate_isolated_words
from ivrasv.voice.confusion_matrix import UnitRanking
from ivrasv.voice.model import SpeakerModel
from ivrasv.voice.passwords import ENROLMENT_REPETITIONS, MIN_PASSWORD_LENGTH, get_min_length
from ivrasv.voice.verifier import Verifier

# The number of test answers generated for a speaker whose recordings are isolated words.
CONCATENATED_ANSWER_COUNT = 12
# The limit on members that an impostor's answer claims, which keeps the cost linear in the corpus size.
MAX_IMPOSTOR_CLAIMS = 40

type _Deployment = tuple[dict[str, SpeakerModel], Cohort]


@dataclass
class EnrolmentResults:
    rankings: dict[str, UnitRanking] = field(default_factory=dict)
    # The most common rejection reason of each speaker who failed to enrol.
    failures: dict[str, str] = field(default_factory=dict)
    # The speakers whose listed texts have too few units. They do not count as failures.
    too_little_speech: list[str] = field(default_factory=list)


class CorpusEvaluator:
    """Enrols and scores through the same verifier methods as the daemon, and records enrolment results."""

    def __init__(self, verifier: Verifier, channel: int | None, track_progress: ProgressTracker) -> None:
        self.enrolment_results = EnrolmentResults()
        self._verifier = verifier
        self._channel = channel
        self._track_progress = track_progress
        self._password_length = min(get_min_length(verifier.units), len(verifier.units))
        self._rng = np.random.default_rng(0)

    def run(self, recordings: Sequence[Recording]) -> Trials:
        """Split each speaker's recordings into enrolment and test sets, and return the scored trials."""
        sexes = get_speaker_sexes(recordings)
        splits = {
            speaker: _split_recordings(speaker_recordings)
            for speaker, speaker_recordings in group_by_speaker(recordings).items()
        }
        models = self.build_unranked_models({speaker: split[0] for speaker, split in splits.items()})
        # Alternating over this order balances the sexes between the two deployments.
        speakers = sorted(models, key=lambda speaker: (sexes.get(speaker, ""), speaker))
        deployments = [
            self.rank_as_cohort({speaker: models[speaker] for speaker in speakers[offset::2]})
            for offset in (0, 1)
        ]
        trials: list[Trial] = []
        for speaker in self._track_progress(list(splits), "Scoring"):
            enrolment_recordings, test_recordings = splits[speaker]
            if speaker in models:
                answers = self._iter_test_answers(test_recordings, models[speaker].ranking.units)
            else:
                answers = self._iter_test_answers(
                    enrolment_recordings + test_recordings, self._verifier.units
                )
            for answer in answers:
                trials += self._score_answer(speaker, answer, deployments, sexes)
        if not {TARGET, IMPOSTOR} <= {trial.kind for trial in trials}:
            raise InputError(
                f"{recordings[0].row.path}: gives no target trials or no impostor trials. It needs two "
                "speakers of one sex, each with two or more valid recordings of the same "
                f"{self._password_length} units."
            )
        return Trials.from_trials(trials)

    def build_unranked_models(
        self, speaker_recordings: dict[str, list[Recording]]
    ) -> dict[str, SpeakerModel]:
        """Return a model of each speaker who has enough valid units.

        A live call would prompt again for an invalid recording. Here it is omitted.
        """
        mode = self._verifier.recipe.segmentation.enrolment
        models = {}
        for speaker in self._track_progress(list(speaker_recordings), "Enrolling"):
            recordings = speaker_recordings[speaker]
            if len({unit for recording in recordings for unit in recording.text}) < self._password_length:
                self.enrolment_results.too_little_speech.append(speaker)
                continue
            answers = self._segment_recordings(recordings, mode)
            valid_answers = [answer for answer in answers if not answer.rejection_reason]
            if len({unit for answer in valid_answers for unit in answer.text}) >= self._password_length:
                models[speaker] = self._verifier.build_unranked_model(valid_answers)
            else:
                reasons = Counter(
                    str(answer.rejection_reason) for answer in answers if answer.rejection_reason
                )
                self.enrolment_results.failures[speaker] = reasons.most_common(1)[0][0]
        return models

    def rank_as_cohort(self, unranked_models: dict[str, SpeakerModel]) -> _Deployment:
        """Rank the models as one deployment, and record their rankings."""
        models, cohort = self._verifier.rank_as_cohort(unranked_models)
        self.enrolment_results.rankings |= {speaker: model.ranking for speaker, model in models.items()}
        return models, cohort

    def _segment_recordings(self, recordings: Sequence[Recording], mode: str) -> list[Answer]:
        segmenter = self._verifier.segmenter
        return [segment_recording(segmenter, recording, mode, self._channel) for recording in recordings]

    def _iter_test_answers(self, recordings: Sequence[Recording], units: Sequence[str]) -> Iterator[Answer]:
        """Yield the full utterances as recorded, and then passwords concatenated from isolated words."""
        mode = self._verifier.recipe.segmentation.test
        usable_recordings = [recording for recording in recordings if set(recording.text) <= set(units)]
        words_by_text = defaultdict(list)
        for answer in self._segment_recordings(usable_recordings, mode):
            if len(answer.text) >= MIN_PASSWORD_LENGTH:
                yield answer
            elif answer.tokens:
                words_by_text[answer.text].append(answer)
        word_groups = list(words_by_text.values())
        if len(word_groups) < self._password_length:
            return
        for _ in range(CONCATENATED_ANSWER_COUNT):
            group_indices = self._rng.permutation(len(word_groups))[: self._password_length]
            selected_groups = [word_groups[index] for index in group_indices]
            words = [group[self._rng.integers(len(group))] for group in selected_groups]
            answer = concatenate_isolated_words(words)[0]
            if mode != "man":
                answer = self._verifier.segmenter.segment_audio(answer.samples, answer.text, mode)
            yield answer

    def _score_answer(
        self, caller: str, answer: Answer, deployments: Sequence[_Deployment], sexes: dict[str, str]
    ) -> Iterator[Trial]:
        """Yield a target trial in the caller's deployment, and impostor trials in the other."""
        features = self._verifier.extract_features(answer)
        for models, cohort in deployments:
            claimed_speakers = [caller] if caller in models else self._sample_claims(models, answer)
            for claimed in claimed_speakers:
                answer_score = self._verifier.score(features, models[claimed], cohort)
                decision = self._verifier.decide([answer_score], is_last=True)
                is_cross_sex = {sexes.get(claimed), sexes.get(caller)} == {"f", "m"}
                yield Trial(
                    score=-math.inf if answer_score.llr is None else answer_score.llr,
                    kind=TARGET if claimed == caller else OTHER_SEX if is_cross_sex else IMPOSTOR,
                    claimed=claimed,
                    caller=caller,
                    sex=sexes.get(claimed, ""),
                    decision=decision.result,
                    reason=decision.reason,
                )

    def _sample_claims(self, models: dict[str, SpeakerModel], answer: Answer) -> list[str]:
        """Return a random sample of the members, less those who did not enrol the answer's units."""
        # Trials of silence would bias the false-accept rate downward.
        if answer.rejection_reason is Reason.NO_SPEECH:
            return []
        speakers = list(models)
        indices = self._rng.choice(len(speakers), min(MAX_IMPOSTOR_CLAIMS, len(speakers)), replace=False)
        sampled_speakers = [speakers[index] for index in indices]
        return [
            speaker for speaker in sampled_speakers if set(answer.text) <= set(models[speaker].ranking.units)
        ]


def get_speaker_sexes(recordings: Sequence[Recording]) -> dict[str, str]:
    """Return the sex of each speaker for whom it is listed. Conflicting rows are an error."""
    sexes: dict[str, str] = {}
    for recording in recordings:
        if recording.sex and sexes.setdefault(recording.speaker, recording.sex) != recording.sex:
            raise recording.row.make_error(
                f'the sex of "{recording.speaker}" is "{recording.sex}", but '
                f'"{sexes[recording.speaker]}" on an earlier line.'
            )
    return sexes


def _split_recordings(recordings: Sequence[Recording]) -> tuple[list[Recording], list[Recording]]:
    """Return one speaker's enrolment and test recordings.

    The first recordings enrol, until each unit has `ENROLMENT_REPETITIONS` or half of its repetitions.
    About a third of the recordings, or more, remain for testing.
    """
    # A file that is listed twice must not be in both sets.
    recordings = list({recording.audio: recording for recording in recordings}.values())
    unit_counts = Counter(unit for recording in recordings for unit in recording.text)
    missing_counts = Counter(
        {unit: min(ENROLMENT_REPETITIONS, count // 2) for unit, count in unit_counts.items()}
    )
    enrolment_recordings: list[Recording] = []
    test_recordings: list[Recording] = []
    for recording in recordings:
        has_capacity = 3 * len(enrolment_recordings) < 2 * len(recordings) - 1
        if has_capacity and any(missing_counts[unit] > 0 for unit in recording.text):
            enrolment_recordings.append(recording)
            missing_counts.subtract(recording.text)
        else:
            test_recordings.append(recording)
    return enrolment_recordings, test_recordings
