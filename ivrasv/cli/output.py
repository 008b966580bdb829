"""Prints the results of commands as text or as JSON, and writes those that are private to files."""

import json
import os
import stat
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ivrasv.common.escaping import escape_control_characters
from ivrasv.errors import InputError

if TYPE_CHECKING:
    from pydantic import BaseModel

_EMPTY_VALUE = "-"
_COLUMN_GAP = "  "
_PRIVATE_FILE_MODE = 0o600


def print_record(record: BaseModel, as_json: bool) -> None:
    if as_json:
        print(record.model_dump_json(indent=2, ensure_ascii=True))
    else:
        print_fields(dict(record))


def print_fields(fields: Mapping[str, Any]) -> None:
    """Print names and values in two columns, with each item of a list on its own line."""
    name_width = max(map(len, fields))
    for name, value in fields.items():
        first_item, *remaining_items = value if isinstance(value, list) and value else [value]
        print(name.ljust(name_width), _format_value(first_item), sep=_COLUMN_GAP)
        for item in remaining_items:
            print(" " * name_width, _format_value(item), sep=_COLUMN_GAP)


def print_table(records: Sequence[BaseModel], columns: Sequence[str], as_json: bool) -> None:
    """Print the fields `columns` of `records` as a table, or all of their fields as JSON."""
    if as_json:
        print(json.dumps([record.model_dump(mode="json") for record in records], indent=2))
        return
    rows = [list(columns)]
    rows += [[_format_value(getattr(record, column)) for column in columns] for record in records]
    column_widths = [max(map(len, cells)) for cells in zip(*rows, strict=True)]
    for row in rows:
        print(_COLUMN_GAP.join(map(str.ljust, row, column_widths, strict=True)).rstrip())


def print_message(message: str, as_json: bool, **json_fields: Any) -> None:
    """Print `message` or, if `as_json` is set, `json_fields`."""
    print(json.dumps(json_fields) if as_json else escape_control_characters(message, keep="\n"))


def write_private_file(path: Path, text: str, *, overwrite: bool) -> None:
    """Write `text` to a file with mode 0600. An existing `path` is an error unless `overwrite` is set."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        flags = os.O_WRONLY | os.O_CREAT | (0 if overwrite else os.O_EXCL)
        with os.fdopen(os.open(path, flags, _PRIVATE_FILE_MODE), "w", encoding="utf-8", newline="") as file:
            # An existing file keeps its mode when it is opened. A pipe or a device is left as it is.
            if stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                os.fchmod(file.fileno(), _PRIVATE_FILE_MODE)
                file.truncate(0)
            file.write(text)
    except OSError as error:
        raise InputError(f"{path}: can't be written: {error.strerror}.") from None


def _format_value(value: Any) -> str:
    from pydantic import BaseModel

    match value:
        case None | "":
            return _EMPTY_VALUE
        case bool():
            return "yes" if value else "no"
        case float():
            return f"{value:.2f}"
        case datetime():
            return f"{value:%Y-%m-%d %H:%M:%S}Z"
        case list() | tuple():
            return " ".join(map(_format_value, value)) or _EMPTY_VALUE
        case BaseModel() | dict():
            fields = ", ".join(f"{name}: {_format_value(field)}" for name, field in dict(value).items())
            return f"({fields})"
        case _:
            # Callers control some of this text, and a terminal would interpret its escape sequences.
            return escape_control_characters(str(value))
