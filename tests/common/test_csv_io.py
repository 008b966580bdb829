import csv
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ivrasv.common import csv_io
from ivrasv.common.csv_io import CsvRow, format_csv, has_column, read_csv, write_csv
from ivrasv.errors import InputError


def test_write_csv_escapes_formulas_but_not_numbers(tmp_path):
    write_csv(tmp_path / "t.csv", "abcd", [["=1+1", "-1.5", -2, None]])
    assert (tmp_path / "t.csv").read_text() == "a,b,c,d\n'=1+1,-1.5,-2,\n"


@given(st.lists(st.text('ab =+-@,;"é1', min_size=1).map(str.strip).filter(bool), min_size=1, max_size=5))
def test_csv_cells_round_trip(tmp_path_factory, cells):
    path = tmp_path_factory.getbasetemp() / "cells.csv"
    write_csv(path, ["x", "y"], [[cell, cell] for cell in cells])
    assert [row["y"] for row in read_csv(path, ["x", "y"])] == cells


def test_row_error_keeps_parameter_of_cause(tmp_path):
    error = CsvRow(tmp_path, 14, {}).make_error(InputError("has 2 channels.", parameter="channel"))
    assert (str(error), error.parameter) == (f"{tmp_path}, line 14: has 2 channels.", "channel")


@given(st.text("a =+@,;|\t\"'", min_size=1), st.sampled_from(",;|\t"))
def test_written_csv_has_no_formula_cell_in_any_dialect(text, delimiter):
    [cells] = csv.reader([format_csv([["x", f"a{delimiter}=1+1", text]])], delimiter=delimiter)
    assert not [cell for cell in cells if cell.lstrip(" ").startswith(("=", "+", "@"))]


def test_read_csv_from_endless_device_fails():
    with pytest.raises(InputError, match="is not UTF-8 text"):
        read_csv(Path("/dev/zero"), ["a"])
    with pytest.raises(InputError, match="is not UTF-8 text"):
        has_column(Path("/dev/zero"), "a")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b\n1,2,3\n", "line 2: has more cells"),
        ("a,b," + ",".join(map(str, range(25_000))) + "\n", "line 1: has 25,002 columns"),
        ("a,b\n" + "," * (1 << 20) + "\n", "line 2: is over 1,048,576 characters"),
        ("a,b\n" + ('"' + "x" * 999 + '\n",') * 1100, "line 2: is not CSV: the row is over"),
    ],
    ids=["cells", "columns", "line", "row"],
)
def test_read_csv_stops_at_first_bad_row(tmp_path, text, message):
    # Reading as far as the final byte, which is not UTF-8, would give another message.
    (tmp_path / "t.csv").write_bytes((text + "1,2\n" * 100_000).encode() + b"\xff")
    with pytest.raises(InputError, match=message):
        read_csv(tmp_path / "t.csv", ["a", "b"])


def test_read_csv_ignores_any_number_of_empty_columns(tmp_path):
    (tmp_path / "t.csv").write_text("".join(f"{row}{',' * 16_382}\n" for row in ("a,b", "1,2")))
    assert [row["b"] for row in read_csv(tmp_path / "t.csv", ["a", "b"])] == ["2"]


def test_read_csv_limits_row_count(tmp_path, monkeypatch):
    monkeypatch.setattr(csv_io, "MAX_ROWS_IN_MEMORY", 2)
    (tmp_path / "t.csv").write_text("a\n1\n2\n3\n")
    with pytest.raises(InputError, match="has over 2 rows"):
        read_csv(tmp_path / "t.csv", ["a"])
