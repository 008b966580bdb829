"""Parses the manual's Markdown, so that tests can run the commands that it shows."""

import re
import textwrap

from tests.support.paths import REPOSITORY_ROOT

DOCS_DIRECTORY = REPOSITORY_ROOT / "docs"
PAGE_PATHS = sorted(
    [*REPOSITORY_ROOT.glob("*.md"), *DOCS_DIRECTORY.glob("*.md"), *REPOSITORY_ROOT.glob("ivrasv/**/*.md")]
)

_CODE_BLOCK = re.compile(r"^ *```(\w*)\n(.*?)^ *```\n", re.DOTALL | re.MULTILINE)
_HEADING = re.compile(r"^#+ (.*)$", re.MULTILINE)


def read_prose(page):
    """Return the text of `page` without its code blocks."""
    return _CODE_BLOCK.sub("", (DOCS_DIRECTORY / page).read_text())


def read_anchors(page):
    return set(_find_anchors(read_prose(page)))


def read_code_blocks(location, language="sh"):
    """Return the code blocks of a page or, if `location` is `page#anchor`, those under that heading."""
    page, _, requested_anchor = str(location).partition("#")
    parts = _CODE_BLOCK.split((DOCS_DIRECTORY / page).read_text())
    current_anchor = None
    blocks = []
    for preceding_text, block_language, code in zip(parts[::3], parts[1::3], parts[2::3], strict=False):
        if anchors := _find_anchors(preceding_text):
            current_anchor = anchors[-1]
        if block_language == language and requested_anchor in ("", current_anchor):
            blocks.append(textwrap.dedent(code))
    assert blocks or not requested_anchor, f"{location} has no {language} block"
    return blocks


def read_shell_script(location):
    return "".join(read_code_blocks(location))


def _find_anchors(text):
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in _HEADING.findall(text)]
