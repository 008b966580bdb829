"""Formatting of errors for the command line."""

from ivrasv.common.escaping import escape_control_characters
from ivrasv.errors import IvrasvError

# The parameters whose remedy is not just the flag of the same name.
_HINTS = {
    "data": "Use --data or --config.",
    "erasures": "Use --erasures, or --no-erasures if no copy of it remains.",
    "http": "Correct the value of --http.",
    "sip": "Correct the value of --sip.",
}


def format_error(error: IvrasvError) -> str:
    """Return the message of `error`, followed by the flag that remedies it, if there is one."""
    # A message may quote a file name, a cell or a peer's response.
    message = escape_control_characters(str(error), keep="\n")
    if error.parameter is None:
        return message
    flag = "--" + error.parameter.replace("_", "-")
    return f"{message} {_HINTS.get(error.parameter, f'Use {flag}.')}"
