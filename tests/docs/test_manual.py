"""The manual is consistent with itself and with the code."""

import json
import re
import shlex
import tomllib

import pytest

from ivrasv.daemon.settings import Settings, iter_settings
from ivrasv.dialog.prompts import PromptId
from ivrasv.outcome import Reason, Result
from ivrasv.services.schemas import Status
from tests.docs.references import GENERATED_SECTIONS, iter_commands, render_page
from tests.support.manual import DOCS_DIRECTORY, PAGE_PATHS, read_anchors, read_code_blocks, read_prose
from tests.support.paths import REPOSITORY_ROOT

COMMANDS = dict(iter_commands())
# The changelog names commands and settings that no longer exist.
CURRENT_PAGE_PATHS = [path for path in PAGE_PATHS if path.name != "CHANGELOG.md"]


def iter_links(page_path):
    """Yield the target path and the anchor of each relative link."""
    for target in re.findall(r"\]\((?!https?:)([^)]+)\)", read_prose(page_path)):
        path, _, anchor = target.partition("#")
        yield (page_path.parent / path).resolve() if path else page_path, anchor


def read_code_spans(page):
    return [" ".join(span.split()) for span in re.findall(r"`([^`]+)`", read_prose(page))]


def test_every_link_target_exists():
    broken_links = [
        f"{page_path.name}: {target.name}#{anchor}"
        for page_path in PAGE_PATHS
        for target, anchor in iter_links(page_path)
        if not target.exists() or (anchor and anchor not in read_anchors(target))
    ]
    assert broken_links == []


def test_readme_links_to_every_page():
    linked_paths = {target for target, _ in iter_links(REPOSITORY_ROOT / "README.md")}
    assert set(DOCS_DIRECTORY.glob("*.md")) - linked_paths == set()


@pytest.mark.parametrize("page", GENERATED_SECTIONS)
def test_generated_section_is_current(page):
    assert (DOCS_DIRECTORY / page).read_text() == render_page(page), "run: make references"


@pytest.mark.parametrize("page_path", CURRENT_PAGE_PATHS, ids=lambda path: path.name)
def test_documented_commands_use_existing_options(page_path):
    code = "".join(read_code_blocks(page_path)).replace("\\\n", "")
    command_lines = re.findall(r"(?:^|\$\(|bin/)ivrasv ((?:\$\(.*?\)|[^\n|)&;#])+)", code, re.MULTILINE)
    command_lines += [
        span.removeprefix("ivrasv ") for span in read_code_spans(page_path) if re.match("ivrasv [a-z]", span)
    ]
    for line in command_lines:
        words = shlex.split(re.sub(r"\$\(.*?\)", "X", line))
        command = COMMANDS.get(words[0]) or COMMANDS.get(" ".join(words[:2]))
        if command is None:  # It must be the name of a command group.
            assert len(words) == 1, line
            assert any(name.startswith(f"{words[0]} ") for name in COMMANDS), line
            continue
        options = {name for parameter in command.params for name in parameter.opts + parameter.secondary_opts}
        assert {word for word in words if word.startswith("--")} <= options | {"--help"}, line


def test_documented_settings_exist():
    known_keys = {".".join(key[: depth + 1]) for key, _ in iter_settings() for depth in range(len(key))}
    key_pattern = re.compile(rf"({'|'.join(Settings.model_fields)})(\.[a-z_]+)+")
    documented_keys = {
        match[0]
        for path in CURRENT_PAGE_PATHS
        for span in read_code_spans(path)
        if (match := key_pattern.match(span))
    }
    assert {
        key for key in documented_keys - known_keys if not re.search(r"\.(md|csv|py|json)$", key)
    } == set()


@pytest.mark.parametrize("page", ["api.md", "asterisk.md", "languages.md", "settings.md", "telephony.md"])
def test_settings_examples_are_valid(page):
    examples = [tomllib.loads(code.replace("…", "A" * 44)) for code in read_code_blocks(page, "toml")]
    assert examples
    for example in examples:
        Settings.model_validate(example)


@pytest.mark.parametrize(
    ("enum", "page", "column"),
    [(Result, "calls.md", "Result"), (Reason, "calls.md", "Reason"), (Status, "accounts.md", "Status")],
)
def test_enum_table_lists_exactly_enum_values(enum, page, column):
    table = read_prose(page).partition(f"| {column} | Meaning |")[2].partition("\n\n")[0]
    first_column = "".join(re.findall(r"^\|[^|]*", table, re.MULTILINE))
    assert set(re.findall("`(.*?)`", first_column)) == set(enum)


def test_languages_page_lists_every_prompt():
    assert set(PromptId) - set(read_code_spans("languages.md")) == set()


def test_api_page_lists_exactly_served_routes():
    def get_path_segments(paths):
        return {segment for path in paths for segment in re.findall(r"/([a-z][a-z.-]*)", path)} - {"v1"}

    served_paths = json.loads((DOCS_DIRECTORY / "openapi.json").read_text())["paths"]
    documented_paths = [span for span in read_code_spans("api.md") if re.match(r"([A-Z]+ )?/", span)]
    assert get_path_segments(documented_paths) == get_path_segments(served_paths)
