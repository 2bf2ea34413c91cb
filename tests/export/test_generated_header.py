"""The C runtime takes its constants, messages and orders from Python, and repeats none."""

from __future__ import annotations

import ast
import re
import shutil
import string
from pathlib import Path

import numpy as np
import pytest

from relalg import (
    DataError,
    Field,
    Int32,
    Relation,
    Row,
    SpatialHash,
    Store,
    emit,
    export,
    join,
    row_id,
)
from relalg.export import _generated
from relalg.primitives import grouping
from relalg.spatial import log
from relalg.staging import messages
from relalg.staging.ir.builder import Builder

ROOT = Path(__file__).parents[2]
SOURCES = sorted((ROOT / "relalg/export/runtime").glob("*.[ch]"))
RUNTIME = "\n".join(re.sub(r"(?s)/\*.*?\*/", "", path.read_text()) for path in SOURCES)
MESSAGES = {name: text for name, text in vars(messages).items() if name.isupper()}


class Beads(Relation):
    cell: Field[Beads, Int32]


class Touches(Relation):
    left: Field[Touches, Row[Beads]]
    right: Field[Touches, Row[Beads]]


@join
def touch(a: Row[Beads], b: Row[Beads]) -> None:
    if a.cell == b.cell and row_id(a) < row_id(b):
        made = emit(Touches)
        made.left, made.right = a, b


def phrases(text):
    """Each run of three words."""
    words = re.findall(r"[a-z']+", re.sub(r"%[\w.]*", "", text.lower()))
    return {" ".join(words[i : i + 3]) for i in range(len(words) - 2)}


def texts_in_c():
    joined = re.sub(r'"\s*(PRI\w+)?\s*"', "", RUNTIME)
    return re.findall(r'"((?:[^"\\\n]|\\.)*)"', joined)


def test_the_c_has_no_phrase_of_a_shared_message():
    pieces = (x[0] for text in MESSAGES.values() for x in string.Formatter().parse(text))
    shared = set().union(*map(phrases, pieces))
    assert "repeats an earlier" in shared
    assert [text for text in texts_in_c() if phrases(text) & shared] == []


def test_no_message_of_the_c_is_also_in_python():
    """A message is known by the parts between its values, if they have four words or more."""
    parts = {part.strip() for text in texts_in_c() for part in re.split(r"%[\w.]*", text)}
    parts = {part for part in parts if len(part.split()) >= 4}
    assert "the run was stopped" in parts
    files = [*ROOT.glob("relalg/**/*.py"), *ROOT.glob("backends/**/*.py")]
    nodes = (node for path in files for node in ast.walk(ast.parse(path.read_bytes())))
    texts = "\n".join(str(node.value) for node in nodes if isinstance(node, ast.Constant))
    assert [part for part in parts if part in texts] == []


def test_the_c_uses_every_generated_constant_and_message():
    """One that it does not use has most likely been replaced there by a copy."""
    constants = [prefix + x for _, prefix, names in _generated._CONSTANTS for x in names.split()]
    assert {*constants, *MESSAGES} - set(re.findall(r"\w+", RUNTIME)) == set()


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("cc"), reason="exporting needs a C compiler")
def test_a_library_follows_a_changed_constant_message_and_order(tmp_path, monkeypatch):
    def backwards(self, *names):
        return [self.parameter(name=name) for name in reversed(names)][::-1]

    monkeypatch.setattr(log, "LONGEST", 20_000)
    monkeypatch.setattr(messages, "TOO_MANY_PAIRS", "{most:,} is 100% of what {join} may find")
    store = Store()
    beads, _ = store.add(Beads, 4), store.add(Touches)
    module = export.Module("beads", store)
    index = SpatialHash(lambda bead: bead.cell)
    module.join("touch", touch.using(index, index), beads, beads)
    monkeypatch.setattr(Builder, "named_parameters", backwards)
    # The JIT's callers expect the usual order, so the programs that it shares are not kept.
    for name in "partition", "finish":
        monkeypatch.setattr(grouping, name, getattr(grouping, name).__wrapped__)
    loaded = export.load(module.write(tmp_path)).store({"Beads": 300}, threads=2)

    loaded["Beads.cell"] = cells = np.random.default_rng(0).integers(0, 40, 300)
    loaded.run("touch")
    expected = np.argwhere(np.triu(cells[:, None] == cells, 1))
    assert np.array_equal(np.c_[loaded["Touches.left"], loaded["Touches.right"]], expected)

    loaded["Beads.cell"] = np.zeros(300, int)
    with pytest.raises(DataError, match=r"^20000 is 100% of what touch may find$"):
        loaded.run("touch")
