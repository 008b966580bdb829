import json

from ivrasv.outcome import Outcome, Reason, Result
from ivrasv.softphone.caller import CallTranscript, TranscriptEntry


def test_transcript_as_json_has_public_keys():
    transcript = CallTranscript(
        [TranscriptEntry(0.5, "text", "1 2")], Outcome(Result.ACCEPT, Reason.OK, "1001", 7.5), 9.0, 0.25
    )
    assert json.loads(json.dumps(transcript.to_dict())) == {
        "remarks": [{"seconds": 0.5, "kind": "text", "content": "1 2"}],
        "outcome": {"result": "accept", "reason": "ok", "account": "1001", "score": 7.5},
        "seconds": 9.0,
        "verdict_wait": 0.25,
    }
