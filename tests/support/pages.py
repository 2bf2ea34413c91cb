"""The manual's pages, their code blocks, and the scripts that those make.

A page's Python blocks run one after another as a script. One that starts with `from __future__`
begins a new script. A `text` block straight after a Python block is what that block causes: mypy's
errors, if any, and then the exception. File names and line numbers in it are not compared.
"""

import contextlib
import re
import textwrap
from dataclasses import dataclass, field
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
PAGES = {"README.md": ROOT / "README.md"} | {
    path.relative_to(ROOT / "docs").as_posix(): path for path in sorted(ROOT.glob("docs/**/*.md"))
}
# These need more than Python, and have tests of their own, which take blocks in these languages.
ELSEWHERE = {
    "bridges.md": ("tests/bridges/test_page.py", {"python"}),
    "mpi.md": ("tests/distributed/test_mpi_page.py", {"python"}),
    "export.md": ("tests/export/test_embedding.py", {"python", "c", "sh"}),
}
# Its blocks are excerpts of a package, which has its own tests.
QUOTING = "library-authors.md"

_FENCED = re.compile(r"^```(.*)\n((?s:.*?))^```$", re.MULTILINE)
_MYPY = re.compile(r"^\S+\.py:\d+: error: (.*)\n", re.MULTILINE)


@dataclass
class Block:
    language: str
    text: str
    outcome: str = ""  # the `text` block that follows


@dataclass
class Script:
    page: str
    name: str
    blocks: list[Block] = field(default_factory=list)

    def plain(self):
        return "\n".join(block.text for block in self.blocks)

    def guarded(self):
        """The text, with each block that should fail inside `raising`."""
        return "\n".join(map(_guarded, self.blocks))

    def mypy_errors(self):
        """What mypy should say, with the lines of `plain` that the block takes up."""
        found, start = [], 1
        for block in self.blocks:
            lines = range(start, start + block.text.count("\n") + 1)
            found += [(lines, message) for message in _MYPY.findall(block.outcome)]
            start = lines.stop
        return found


def text_of(page):
    return PAGES[page].read_text(encoding="utf-8")


def prose(text):
    return _FENCED.sub("", text)


def blocks(page):
    text, found, end = text_of(page), [], 0
    for match in _FENCED.finditer(text):
        follows = found and found[-1].language == "python" and not text[end : match.start()].strip()
        if match[1] == "text" and follows and not found[-1].outcome:
            found[-1].outcome = match[2]
        else:
            found.append(Block(match[1], match[2]))
        end = match.end()
    return found


def scripts():
    found = []
    for page in (page for page in PAGES if page not in {*ELSEWHERE, QUOTING}):
        own, stem = [], re.sub(r"\W", "_", page.removesuffix(".md").lower())
        for block in (block for block in blocks(page) if block.language == "python"):
            if not own or block.text.startswith("from __future__"):
                own.append(Script(page, f"page_{stem}_{len(own)}"))
            own[-1].blocks.append(block)
        found += own
    return found


def without_places(text):
    return re.sub(r"\S+\.py:\d+ *", "FILE ", text).strip()


@contextlib.contextmanager
def raising(expected):
    with pytest.raises(Exception) as caught:  # noqa: PT011 (its class is compared below)
        yield
    said = f"{caught.typename}: {caught.value}"
    assert without_places(said) == without_places(expected), said


def _guarded(block):
    if not block.outcome:
        return block.text
    future, body = re.fullmatch(r"(from __future__.*\n)?((?s:.*))", block.text).groups("")
    guard = f"from support.pages import raising\nwith raising({_MYPY.sub('', block.outcome)!r}):\n"
    return future + guard + textwrap.indent(body, "    ")
