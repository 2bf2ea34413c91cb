"""docs/architecture.md names only files that exist, and draws the order that is enforced."""

import re
import runpy

from support.pages import ROOT, text_of

TEXT = text_of("architecture.md")


def test_every_path_exists():
    paths = re.findall(r"`((?:[\w.]+/)+(?:\w+\.py)?)`", TEXT)
    assert len(paths) > 50
    assert [
        x for x in paths if not (ROOT / x).exists() and not (ROOT / "relalg" / x).exists()
    ] == []


def test_the_diagram_has_the_order_of_imports():
    rows = re.search(r"\n(    clients .*?)\n    floors", TEXT, re.DOTALL)[1].splitlines()
    drawn = [name for row in reversed(rows) for name in row[18:].split() if name != "|"]
    drawn = [name.removesuffix(".py").replace("__init__", "") for name in drawn]
    assert tuple(drawn) == runpy.run_path(str(ROOT / ".ci" / "floors.py"))["ORDER"][3:-1]
