"""Recognises the caller IDs that identify no caller."""

import re

# Carriers send these words, spelled on the telephone keypad, in place of a withheld number.
_PLACEHOLDER_WORDS = ("anonymous", "blocked", "private", "restricted", "unavailable", "unknown", "withheld")
_KEYPAD = str.maketrans("abcdefghijklmnopqrstuvwxyz", "22233344455566677778889999")
_KEYPAD_PLACEHOLDERS = "|".join(word.translate(_KEYPAD) for word in _PLACEHOLDER_WORDS)
# It matches the digits of a caller ID: none, only zeros, a placeholder, or one digit that fills a number.
_ANONYMOUS_DIGITS = re.compile(rf"0*|(?:00|011)?1?(?:{_KEYPAD_PLACEHOLDERS})|\d{{0,3}}(\d)\1{{8,}}")


def is_withheld(caller_id: str) -> bool:
    """Return whether `caller_id` has no number, or is a carrier's placeholder for a withheld number."""
    user_part = re.split("[@;]", caller_id)[0]
    return _ANONYMOUS_DIGITS.fullmatch("".join(filter(str.isdigit, user_part))) is not None
