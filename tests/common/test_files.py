import pytest

from ivrasv.common.files import atomic_write, check_writable, deep_merge, read_toml, write_toml
from ivrasv.errors import InputError


def test_check_writable_leaves_directory_unchanged(write_file, tmp_path):
    check_writable(write_file("kept"))
    check_writable(tmp_path / "new.csv")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["kept"]


def test_check_writable_unusable_path_is_rejected(write_file, tmp_path):
    write_file("content")
    for path in tmp_path, tmp_path / "list.csv/out.csv":
        with pytest.raises(InputError, match="can't be written"):
            check_writable(path)


def test_atomic_write_replaces_file_with_owner_only_mode(write_file):
    path = write_file("old")
    with atomic_write(path) as temporary_path:
        temporary_path.write_text("new")
    assert (path.read_text(), path.stat().st_mode & 0o777) == ("new", 0o600)


def test_atomic_write_failure_keeps_only_original_file(write_file, tmp_path):
    with pytest.raises(RuntimeError), atomic_write(write_file("old")) as temporary_path:
        temporary_path.write_text("new")
        raise RuntimeError
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_deep_merge_nested_tables_are_merged_by_key():
    merged = deep_merge({"table": {"a": 1, "b": 2}, "list": [1]}, {"table": {"b": 3}, "list": [2]})
    assert merged == {"table": {"a": 1, "b": 3}, "list": [2]}


def test_toml_document_round_trips(tmp_path):
    document = {"format": 1, "units": {"digits": {"0": ["zéro", 'a "quoted" word']}}}
    write_toml(tmp_path / "new/pack.toml", document)
    assert read_toml(tmp_path / "new/pack.toml") == document
