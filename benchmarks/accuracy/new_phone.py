"""Measures whole calls on a third day, before and after one confirmed call from a second day."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import permutations
from pathlib import Path

from benchmarks.accuracy.sets import FeatureCache, enrol_fold, score_call
from ivrasv.common.limits import MAX_PASSWORDS
from ivrasv.datasets.recordings import Recording, read_recordings
from ivrasv.evaluation.trials import IMPOSTOR, TARGET, Trial, Trials
from ivrasv.voice.answer_features import AnswerFeatures
from ivrasv.voice.verifier import Verifier

BEFORE, AFTER, CONFIRMATIONS = "Before", "After one confirmed call", "Confirmations"
PASSWORD_LENGTH = 5


def measure_new_phone(folds: Sequence[Path], corpus_directory: Path) -> dict[str, Trials]:
    """Return the trials of the members who called on three days. `folds` are in order of enrolment day.

    In the trials of CONFIRMATIONS, an accept means that the call's voice could be learned.
    """
    verifier = Verifier.load()
    cache = FeatureCache(verifier)
    sessions: dict[tuple[str, str], list[Recording]] = defaultdict(list)
    for recording in read_recordings(corpus_directory / "recordings.csv"):
        if len(recording.text) == PASSWORD_LENGTH:
            sessions[recording.speaker, recording.row["day"]].append(recording)
    sexes = {speaker: recordings[0].sex for (speaker, _), recordings in sessions.items()}
    days = sorted({day for _, day in sessions})

    def generate_calls(speaker: str, day: str, units: Sequence[str]) -> Iterator[list[AnswerFeatures]]:
        """Yield each run of consecutive answers that use only the enrolled `units`."""
        recordings = sessions.get((speaker, day), [])
        answers = [
            cache.get_features(recording) for recording in recordings if set(recording.text) <= set(units)
        ]
        for start in range(len(answers) if len(answers) >= MAX_PASSWORDS else 0):
            yield (answers * 2)[start : start + MAX_PASSWORDS]

    trials = defaultdict(list)
    for fold, enrolment_day in zip(folds, days, strict=True):
        models, cohort = enrol_fold(fold, verifier, cache)
        for member, model in models.items():
            units = model.ranking.units
            impostor_calls = [
                (IMPOSTOR, call)
                for speaker, day in sessions
                if speaker not in models and sexes[speaker] == sexes[member]
                for call in generate_calls(speaker, day, units)
            ]
            for second_day, third_day in permutations(day for day in days if day != enrolment_day):
                second_day_calls = list(generate_calls(member, second_day, units))
                target_calls = [(TARGET, call) for call in generate_calls(member, third_day, units)]
                if not second_day_calls or not target_calls:
                    continue
                updated_model = verifier.add_channel(model, second_day_calls[0], cohort)
                for kind, call in *target_calls, *impostor_calls:
                    trial = Trial(0, kind, member)
                    trials[BEFORE].append(score_call(verifier, call, model, cohort, trial))
                    trials[AFTER].append(score_call(verifier, call, updated_model, cohort, trial))
                    decision = "reject" if verifier.is_other_speaker(call, model, cohort) else "accept"
                    trials[CONFIRMATIONS].append(trial._replace(decision=decision))
    return {label: Trials.from_trials(label_trials) for label, label_trials in trials.items()}
