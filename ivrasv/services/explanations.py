"""Explains the outcome of a call to help-desk staff, in the dashboard and the CLI."""

import math
from collections import defaultdict
from collections.abc import Sequence
from datetime import UTC, datetime

from ivrasv.outcome import Reason, Result
from ivrasv.services.schemas import AccountView, CallView, Status

_REASON_TEXTS = {
    Reason.OK: "the voice matched the one enrolled",
    Reason.WRONG_VOICE: "the voice did not match the one enrolled",
    Reason.WRONG_WORDS: "the caller did not say the words that were asked",
    Reason.UNCLEAR_WORDS: "the words were not clear enough to be checked",
    Reason.UNSURE: "the voice was still in doubt after the last password",
    Reason.NO_SPEECH: "no speech was heard",
    Reason.TOO_QUIET: "the caller was too quiet to be judged",
    Reason.TOO_NOISY: "the line was too noisy for the voice to be judged",
    Reason.REPLAY: "an answer reused audio from an earlier call",
    Reason.WATCHLIST: "the voice is on the watchlist",
    Reason.NOT_ENROLLED: "there was no such account, or it had no voice enrolled",
    Reason.LOCKED: "the account was locked after too many failed passwords",
    Reason.SUSPENDED: "the account was suspended",
    Reason.OPTED_OUT: "the person has opted out of voice checks",
    Reason.EXPIRED: "the voice went unused for too long, and was erased",
    Reason.VOICE_SKIPPED: "the account is set to skip the voice check",
    Reason.HUNG_UP: "the caller hung up before the end",
    Reason.NO_ACCOUNT: "the caller keyed in no account",
    Reason.ASKED_FOR_PERSON: "the caller pressed 0 for a person",
    Reason.TOO_MANY_TRIES: "this caller had tried too many accounts or codes within an hour",
    Reason.BAD_CODE: "the enrolment code was missing, wrong, used or expired",
    Reason.NO_CONSENT: "the caller did not agree to the notice",
    Reason.ALREADY_ENROLLED: "the account already had a voice, and replacing it was not asked for",
    Reason.MIXED_VOICES: "the answers did not all sound like one person",
    Reason.SHADOW: "shadow mode is on, which withholds every verdict",
    Reason.BAD_SECRET: "the dialplan did not prove that it may enrol",
    Reason.BAD_TICKET: "the call's ticket was unknown, used or expired",
    Reason.TIMED_OUT: "the call passed its length limit, or its audio stopped",
    Reason.NO_MEDIA: "no audio arrived from the caller, or it stopped",
    Reason.BAD_MEDIA: "the audio was not in the format that the daemon expects",
    Reason.UNAVAILABLE: "the daemon was stopping, or its store was too slow",
    Reason.INTERNAL_ERROR: "the daemon had a fault, which its log has under this call's id",
}
_RESULT_TEXTS = {
    Result.ACCEPT: "Accepted",
    Result.REJECT: "Refused",
    Result.INCONCLUSIVE: "No verdict",
    Result.ENROLLED: "Enrolled",
    Result.NOT_ENROLLED: "Not enrolled",
    Result.ERROR: "Failed",
}
_SCORE_BASED_REASONS = {Reason.OK, Reason.WRONG_VOICE, Reason.UNSURE}
_NARROW_MARGIN = 0.1
# A call with one of these reasons has it from its last answer alone.
_LAST_ANSWER_REASONS = {
    Reason.WRONG_WORDS,
    Reason.UNCLEAR_WORDS,
    Reason.NO_SPEECH,
    Reason.TOO_QUIET,
    Reason.TOO_NOISY,
}
_INTERRUPTION_REASONS = {Reason.HUNG_UP, Reason.ASKED_FOR_PERSON, Reason.TIMED_OUT, Reason.NO_MEDIA}
_ANSWER_TEXTS = _REASON_TEXTS | {Reason.UNSURE: "the voice was in doubt"}
_MISSING_VOICE_TEXTS = {False: "there was no such account", True: "the account had no voice enrolled"}
_DURATION_UNITS = (("day", 86400), ("hour", 3600), ("minute", 60))


def summarise_outcome(result: Result, reason: Reason) -> str:
    """Return one sentence that states the result and its reason."""
    if result is Result.ENROLLED:
        return f"{_RESULT_TEXTS[result]}: the caller agreed, and their voice was stored."
    return f"{_RESULT_TEXTS[result]}: {_REASON_TEXTS[reason]}."


def explain_call(call: CallView) -> str:
    """Return the outcome's cause, any verdict that shadow mode withheld, and the score if it decided."""
    result, reason = call.shadow or (call.result, call.reason)
    sentences = [summarise_outcome(call.result, call.reason), "Otherwise:"] if call.shadow else []
    sentences.append(_explain_verdict(call, result, reason))
    if reason in _SCORE_BASED_REASONS and call.score is not None and call.threshold is not None:
        # Rounding must not make a score just below the threshold look equal to it.
        precision = 1 if abs(call.score - call.threshold) > _NARROW_MARGIN else 3
        sentences.append(f"It scored {call.score:.{precision}f}, and needed {call.threshold:.{precision}f}.")
    return " ".join(sentences)


def explain_lock(account: AccountView) -> str:
    """Return a sentence that says how long the account stays locked, or "" if it is not locked."""
    if account.status is Status.VOICE_OFF:
        return "The account has failed too many passwords in 30 days, and is locked until it is unlocked."
    if account.locked_until is None:
        return ""
    remaining_seconds = (account.locked_until - datetime.now(UTC)).total_seconds()
    return f"The account is locked for another {_format_duration(remaining_seconds)}, unless it is unlocked."


def _explain_verdict(call: CallView, result: Result, reason: Reason) -> str:
    if reason is Reason.NOT_ENROLLED and call.account_existed is not None:
        return f"{_RESULT_TEXTS[result]}: {_MISSING_VOICE_TEXTS[call.account_existed]}."
    answer_reasons = [answer.reason for answer in call.answers]
    if reason in _LAST_ANSWER_REASONS and len(set(answer_reasons)) > 1:
        return f"{_RESULT_TEXTS[result]}: {_describe_answers(answer_reasons)}."
    if reason in _INTERRUPTION_REASONS and answer_reasons:
        return f"{summarise_outcome(result, reason)} Before that, {_describe_answers(answer_reasons)}."
    return summarise_outcome(result, reason)


def _describe_answers(answer_reasons: Sequence[Reason]) -> str:
    """Return a clause for each distinct reason, such as "no speech was heard (answers 1 and 2)"."""
    numbers_by_reason: defaultdict[Reason, list[str]] = defaultdict(list)
    for number, reason in enumerate(answer_reasons, 1):
        numbers_by_reason[reason].append(str(number))
    return ", and ".join(
        f"{_ANSWER_TEXTS[reason]} (answer{'s' if len(numbers) > 1 else ''} {' and '.join(numbers)})"
        for reason, numbers in numbers_by_reason.items()
    )


def _format_duration(seconds: float) -> str:
    """Format a duration in the largest unit of which it has at least two, rounded up."""
    for unit_name, unit_seconds in _DURATION_UNITS:
        if seconds >= 2 * unit_seconds:
            return f"{math.ceil(seconds / unit_seconds)} {unit_name}s"
    return f"{math.ceil(seconds)} seconds" if seconds > 1 else "second"
