"""Adds the answers of a verification to its call record."""

import time

from ivrasv.outcome import Result
from ivrasv.services.candidates import Candidate
from ivrasv.services.outcome_rules import Verdict
from ivrasv.speech.answer import Answer
from ivrasv.speech.features import frame_to_seconds
from ivrasv.store import accounts
from ivrasv.store.audio_blob import StoredUtterance, encode_utterances
from ivrasv.store.calls import AnswerRecord, CallRecord, TokenScore, VoicePrint
from ivrasv.voice.decision import AnswerScore, Decision


class CallRecordBuilder:
    """Updates `record` in place. The session decides whether its audio and voiceprints are stored."""

    def __init__(self, record: CallRecord) -> None:
        self._record = record
        self._utterances: list[StoredUtterance] = []
        self._may_store_voiceprints = True

    def add_answer(self, answer: Answer, candidate: Candidate, decision: Decision, verdict: Verdict) -> None:
        """Record an answer and the verdict so far. Scores against a decoy model are omitted."""
        record = self._record
        lookup = candidate.lookup
        # The call's score is the one that decided it, not that of a password issued after a rejection.
        if not any(earlier_answer.result is Result.REJECT for earlier_answer in record.details.answers):
            if accounts.is_account_id(lookup.account_id):
                record.details.account = lookup.account_id
            if lookup.stored_model and not candidate.block_reason:
                record.score = decision.llr
                record.threshold = decision.threshold
                record.model_id = lookup.stored_model.id
        if len(answer.samples):
            self._utterances.append(StoredUtterance(answer.text, answer.samples))
        answer_score = candidate.scores[-1]
        record.details.answers.append(
            AnswerRecord(
                text=answer.text,
                score=None if candidate.block_reason else answer_score.llr,
                result=verdict.result,
                reason=verdict.reason,
                level_db=answer.level_db,
                snr_db=answer.snr_db,
                tokens=[] if candidate.block_reason else _build_token_scores(answer, answer_score),
                at=round(time.time(), 2),
            )
        )

    def add_voiceprint(self, voiceprint: VoicePrint, watchlist_entry_id: str | None) -> None:
        details = self._record.details
        details.watchlist_entry = details.watchlist_entry or watchlist_entry_id
        if self._may_store_voiceprints:
            details.prints.append(voiceprint)

    def discard_voiceprints(self) -> None:
        """Remove the voiceprints of earlier answers, and ignore those of later ones."""
        self._may_store_voiceprints = False
        self._record.details.prints.clear()

    def encode_audio(self) -> bytes | None:
        """Return the audio of all answers, or None if there is none."""
        return encode_utterances(self._utterances) if self._utterances else None


def _build_token_scores(answer: Answer, answer_score: AnswerScore) -> list[TokenScore]:
    return [
        TokenScore(
            unit=token_score.unit,
            score=token_score.score,
            weight=token_score.weight,
            start=frame_to_seconds(token.start),
            end=frame_to_seconds(token.end),
        )
        for token_score, token in zip(answer_score.tokens, answer.tokens, strict=False)
    ]
