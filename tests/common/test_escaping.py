import csv
import io
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ivrasv.common.csv_io import format_csv
from ivrasv.common.escaping import escape_control_characters, escape_csv_cell, unescape_csv_cell

CSV_TEXTS = st.text("=+-@;,|\t\n\"' a1", max_size=12)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("=1+1", "'=1+1"),
        ("a;=1+1", "a;'=1+1"),
        ('a; "@SUM(1)', "a;' \"@SUM(1)"),
        ("a\n-b", "a\n'-b"),
        ("\uff1d1", "'\uff1d1"),
        ("a\x1b[2J", "a\\x1b[2J"),
        ("+442079460123", "+442079460123"),
        ("-1.5e-3", "-1.5e-3"),
        ("call=1 mode=first", "call=1 mode=first"),
    ],
)
def test_escape_csv_cell_returns_plain_text(text, expected):
    assert escape_csv_cell(text) == expected


@given(CSV_TEXTS)
def test_unescape_csv_cell_reverses_escape(text):
    assert unescape_csv_cell(escape_csv_cell(text)) == text


@given(st.lists(CSV_TEXTS, min_size=1, max_size=3), st.sampled_from(",;\t|"))
def test_csv_read_with_any_delimiter_contains_no_formula(row, delimiter):
    for cells in csv.reader(io.StringIO(format_csv([row])), delimiter=delimiter):
        for cell in cells:
            assert not re.match(r"\s*(?![+-]\d)[=+\-@]", cell)


@pytest.mark.parametrize("character", ["\x1b", "\x07", "\r", "\n", "\x7f", "\x9b", "\u202e", "\udc80"])
def test_escape_control_characters_returns_printable_text(character):
    escaped = escape_control_characters(f"é{character}é")
    assert escaped.isprintable()
    assert escaped[0] == escaped[-1] == "é"
