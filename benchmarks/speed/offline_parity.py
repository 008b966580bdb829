"""Checks that decisions under load equal offline decisions, with adaptation and the cohort frozen."""

from collections.abc import Sequence

import numpy as np

from ivrasv.kernels import g711
from ivrasv.loadtest.speakers import SimulatedSpeaker
from ivrasv.outcome import Reason, Result
from ivrasv.services.service import VerificationService
from ivrasv.softphone.voice import RecordedVoice
from ivrasv.speech.audio import RATE, Samples
from ivrasv.speech.vocabulary import UnitSequence
from ivrasv.store.audio_blob import decode_utterances
from ivrasv.store.calls import CallFilter, CallRecord, load_call_audio, query_calls

FROZEN_MODEL_SETTINGS = {"verification.adapt": False, "privacy.keep_audio_days": 1}


class RecordingSpeaker(SimulatedSpeaker):
    """A speaker that retains the µ-law audio of each answer that it sends."""

    def __init__(self, voices: Sequence[RecordedVoice], index: int) -> None:
        super().__init__(voices, index)
        self.sent_audio: dict[UnitSequence, bytes] = {}

    def render_text(self, text: UnitSequence) -> Samples:
        samples = super().render_text(text)
        self.sent_audio[text] = g711.encode_ulaw(samples)
        return samples


def compare_with_offline(service: VerificationService, speakers: Sequence[RecordingSpeaker]) -> str:
    """Rescore each call from the audio that the daemon stored, and from the audio that its caller sent."""
    speakers_by_account = {speaker.account: speaker for speaker in speakers}
    answer_count = stored_match_count = sent_match_count = 0
    max_score_difference = 0.0
    with service.store.read_transaction() as transaction:
        records = list(filter(_is_independent_of_history, query_calls(transaction, CallFilter(), limit=None)))
    for record in records:
        assert record.details.account
        answers = record.details.answers
        live_accepts = [answer.result is Result.ACCEPT for answer in answers]
        answer_count += len(answers)

        encoded_audio = speakers_by_account[record.details.account].sent_audio
        sent_audio = [np.pad(g711.decode_ulaw(encoded_audio[answer.text]), RATE // 2) for answer in answers]
        accepts, _ = _score_offline(service, record, sent_audio)
        sent_match_count += sum(np.equal(accepts, live_accepts))

        with service.store.read_transaction() as transaction:
            audio_blob = load_call_audio(transaction, record.id)
        assert audio_blob
        utterances = decode_utterances(audio_blob)
        accepts, llrs = _score_offline(service, record, [utterance.samples for utterance in utterances])
        stored_match_count += sum(np.equal(accepts, live_accepts))
        for llr, answer in zip(llrs, answers, strict=True):
            max_score_difference = max(max_score_difference, abs((llr or 0) - (answer.score or 0)))
    return (
        f"Of {answer_count} answers, {stored_match_count} have the same decision from the daemon's audio, "
        f"with scores within {max_score_difference:.1g}, and {sent_match_count} from the caller's audio"
    )


def _is_independent_of_history(record: CallRecord) -> bool:
    """Exclude lockouts and replays, which depend on earlier calls and so cannot occur offline."""
    reasons = {answer.reason for answer in record.details.answers}
    return bool(reasons) and not reasons & {Reason.LOCKED, Reason.REPLAY}


def _score_offline(
    service: VerificationService, record: CallRecord, audio: Sequence[Samples]
) -> tuple[list[bool], list[float | None]]:
    """Return, for each answer, whether the call is accepted after it, and its LLR."""
    context = service.verifiers.get_enrolment_context(None)
    verifier = context.verifier
    assert record.details.account
    model = service.load_candidate(record.details.account, context).speaker_model
    assert model
    scores, accepts = [], []
    for samples, answer_record in zip(audio, record.details.answers, strict=True):
        answer = verifier.segmenter.segment_audio(samples, answer_record.text)
        scores.append(verifier.score(answer, model, context.get_cohort_snapshot().cohort))
        accepts.append(verifier.decide(scores, is_last=False).result is Result.ACCEPT)
    return accepts, [score.llr for score in scores]
