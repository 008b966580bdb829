"""The result of one check."""

from dataclasses import dataclass
from typing import Literal

type CheckStatus = Literal["ok", "warn", "fail"]


@dataclass(frozen=True, slots=True)
class CheckResult:
    """The field names are the JSON keys that `ivrasv doctor` prints."""

    check: str
    status: CheckStatus
    message: str
    """Unless the status is "ok", the message ends with a remedy."""
