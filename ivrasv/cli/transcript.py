"""Prints the transcript of a simulated call, for `ivrasv call` and `ivrasv demo`."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ivrasv.dialog.prompts import PromptSet
    from ivrasv.softphone.caller import CallTranscript, TranscriptEntry


def print_transcript_entry(entry: TranscriptEntry, prompt_set: PromptSet) -> None:
    party, description = {
        "sentence": ("ivrasv", prompt_set.texts.get(entry.content)),
        "text": ("ivrasv", entry.content),
        "keys": ("caller", f"presses {entry.content}"),
        "answer": ("caller", f"speaks for {entry.content}"),
    }[entry.kind]
    print(f"  {entry.seconds:5.1f} s  {party}  {description}", flush=True)


def print_call_outcome(transcript: CallTranscript) -> None:
    outcome = transcript.outcome
    if outcome is None:
        description = "ended, with no result: the daemon reports it only to its own PBX."
    else:
        score_suffix = "" if outcome.score is None else f", score {outcome.score:.1f}"
        description = f"result  {outcome.result} ({outcome.reason}){score_suffix}"
    print(f"  {transcript.seconds:5.1f} s  {description}", flush=True)
