"""Generates a constant number of concurrent SIP calls."""

import asyncio
import time
from collections.abc import Callable, Iterator, Sequence

from ivrasv.dialog.prompts import PROMPTS_DIRECTORY, PromptSet
from ivrasv.errors import CallError
from ivrasv.loadtest.speakers import SimulatedSpeaker
from ivrasv.outcome import Result
from ivrasv.softphone.caller import CallTranscript, SimulatedCaller, build_dtmf_responses
from ivrasv.softphone.client import SipClient
from ivrasv.softphone.prompt_detector import PromptTemplates
from ivrasv.speech.pack import LanguagePack

CALLS_PER_ENROLMENT = 10
RAMP_SECONDS = 15
_REDIAL_DELAY_SECONDS = 5


class TrafficGenerator:
    """Runs one call loop per speaker, which dials again as soon as its call ends.

    Every tenth call of a loop enrols the next of `unenrolled_speakers`, while there is one, with a code from
    `issue_code`. That speaker then places the loop's verification calls.
    """

    def __init__(
        self,
        speakers: Sequence[SimulatedSpeaker],
        unenrolled_speakers: Iterator[SimulatedSpeaker],
        issue_code: Callable[[SimulatedSpeaker], str],
    ) -> None:
        self.transcripts: list[CallTranscript] = []
        self.call_errors: list[str] = []
        self._speakers = speakers
        self._unenrolled_speakers = unenrolled_speakers
        self._issue_code = issue_code
        self._templates = PromptTemplates(PromptSet.load(LanguagePack.load().directory / PROMPTS_DIRECTORY))

    async def run(self, client: SipClient, duration_seconds: float) -> None:
        """Start calls for `duration_seconds`, and return when the last call has ended."""
        deadline = time.monotonic() + duration_seconds
        start_interval_seconds = min(RAMP_SECONDS, duration_seconds / 2) / len(self._speakers)
        async with asyncio.TaskGroup() as group:
            for loop_index in range(len(self._speakers)):
                start_delay_seconds = loop_index * start_interval_seconds
                group.create_task(self._run_call_loop(client, loop_index, start_delay_seconds, deadline))

    async def _run_call_loop(
        self, client: SipClient, loop_index: int, start_delay_seconds: float, deadline: float
    ) -> None:
        enrolled_speaker = self._speakers[loop_index]
        # Each loop starts at a different count, which spreads the enrolments over time.
        call_count = loop_index
        await asyncio.sleep(start_delay_seconds)
        while time.monotonic() < deadline:
            call_count += 1
            speaker = enrolled_speaker
            number = speaker.account
            dtmf_responses = None
            if call_count % CALLS_PER_ENROLMENT == 0 and (
                new_speaker := next(self._unenrolled_speakers, None)
            ):
                speaker = new_speaker
                number = "enrol"
                code = await asyncio.to_thread(self._issue_code, speaker)
                dtmf_responses = build_dtmf_responses(speaker.account, code)
            caller = SimulatedCaller(self._templates, speaker.render_text, dtmf_responses)
            try:
                transcript = await client.place_call(number, caller, caller_id=speaker.account)
            except CallError as error:
                self.call_errors.append(str(error))
                await asyncio.sleep(_REDIAL_DELAY_SECONDS)
            else:
                self.transcripts.append(transcript)
                if transcript.outcome and transcript.outcome.result is Result.ENROLLED:
                    enrolled_speaker = speaker
