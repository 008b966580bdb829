"""Escapes untrusted text, so that a terminal or a spreadsheet displays it and does not interpret it."""

import re

# The start of a cell: of the whole text, or after a delimiter at which another CSV dialect would split it.
# Quoting does not prevent that split, because the other dialect sees the quotation mark inside a cell.
_CELL_START = r"(?:\A|(?<=[,;|\t\r\n]))"
# Spreadsheets skip leading spaces and quotation marks, and some accept the full-width operators.
# Existing apostrophes are included, so that escaping is reversible.
_FORMULA_START = r"""(?=['" ]*[=+\-@\uff1d\uff0b\uff0d\uff20\t\r])"""
_UNESCAPED_FORMULA = re.compile(_CELL_START + _FORMULA_START)
_ESCAPED_FORMULA = re.compile(_CELL_START + "'" + _FORMULA_START)
_NUMBER = re.compile(r"[+-]?([0-9]+(\.[0-9]*)?([eE][+-]?[0-9]+)?|inf)")
# C0 and C1 controls, line separators, bidirectional overrides and surrogates.
_CONTROL_CHARACTER = re.compile(r"[\0-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_CSV_WHITESPACE = "\t\r\n"


def escape_control_characters(text: str, *, keep: str = "") -> str:
    """Return `text` with each control character, except those in `keep`, as its Python escape sequence."""
    return _CONTROL_CHARACTER.sub(lambda match: match[0] if match[0] in keep else repr(match[0])[1:-1], text)


def escape_csv_cell(text: str) -> str:
    """Return `text` with an apostrophe before each possible formula, and its control characters escaped.

    A plain number is unchanged.
    """
    if _NUMBER.fullmatch(text):
        return text
    return _UNESCAPED_FORMULA.sub("'", escape_control_characters(text, keep=_CSV_WHITESPACE))


def unescape_csv_cell(text: str) -> str:
    """Remove the apostrophes that `escape_csv_cell` inserts."""
    return _ESCAPED_FORMULA.sub("", text)
