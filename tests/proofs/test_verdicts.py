"""Verdicts are kept, and never outlive what they depend on."""

import gc
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support.proofs import refutation, verdict
from support.sources import import_source

from relalg.frontend.specialiser import specialiser_of
from relalg.proofs import decide, terms, verdicts

SOURCE = """\
from __future__ import annotations
from relalg import *

class Tanks(Relation):
    level: Field[Tanks, Int32]
    mass: Field[Tanks, Float32]
    spare: Field[Tanks, Row[Tanks] | None]

@invariant
def in_bounds(t: Row[Tanks]):
    assert t.level < 10 and t.mass >= 0

@operation
def edit(t: Row[Tanks]):
    t.level = 9
    t.spare = None
"""


@pytest.fixture(autouse=True)
def _empty_caches(tmp_path, monkeypatch):
    monkeypatch.setenv("RELALG_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(verdicts, "_verdicts", {})


@pytest.mark.slow
@pytest.mark.parametrize("write", ["t.level = 9", "t.level = 10", "t.mass = t.mass / 2"])
def test_a_second_process_gives_the_same_verdict_without_z3(write, tmp_path):
    script = tmp_path / "tanks.py"
    ask = """
import sys
from relalg.frontend.specialiser import specialiser_of
from relalg.proofs import prove
try:
    print(prove(*specialiser_of(edit).without_store()[0]))
except VerificationError as error:
    print(error)
print("z3" in sys.modules)
"""
    script.write_text(SOURCE.replace("t.level = 9", write) + ask)
    first, second = (
        subprocess.check_output([sys.executable, script], text=True).splitlines() for _ in range(2)
    )
    assert first[:-1] == second[:-1]
    assert (first[-1], second[-1]) == ("True", "False")


@pytest.mark.parametrize(("old", "new"), [("= 9", "= 10"), ("< 10", "< 9"), (" | None", "")])
def test_a_change_to_the_operation_or_its_schema_is_proved_anew(old, new, tmp_path):
    assert verdict(import_source(tmp_path / "before.py", SOURCE).edit) is None
    changed = SOURCE.replace(old, new)
    if "None]" not in changed:
        changed = changed.replace("t.spare = None", "new(Tanks)")
        allowed = SOURCE.replace("t.spare = None", "new(Tanks)")
        assert verdict(import_source(tmp_path / "allowed.py", allowed).edit) is None
    assert "edit can" in refutation(import_source(tmp_path / "after.py", changed).edit)


def test_a_kept_refutation_quotes_the_lines_as_they_now_are(tmp_path, monkeypatch):
    source = SOURCE.replace("= 9", "= 10")
    assert "one.py:15   t.level = 10 " in refutation(
        import_source(tmp_path / "one.py", source).edit
    )
    monkeypatch.delattr(decide, "decide")
    moved = import_source(tmp_path / "two.py", "\n" + source.replace("= 10", "= 5 + 5"))
    assert "two.py:16   t.level = 5 + 5 " in refutation(moved.edit)


def test_a_change_to_the_prover_drops_its_verdicts(tmp_path, monkeypatch):
    before, read = verdicts._prover.__wrapped__(), Path.read_bytes
    monkeypatch.setattr(Path, "read_bytes", lambda p: read(p) + b"#" * (p.name == "loops.py"))
    assert verdicts._prover.__wrapped__() != before


def test_threads_reach_the_same_refutation(tmp_path):
    source = SOURCE.replace("t.spare = None", "delete(t)")
    edit = import_source(tmp_path / "threads.py", source).edit
    problem = specialiser_of(edit).without_store()[0]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda _: decide.decide(*problem), range(8)))
    assert isinstance(found[0], list)
    assert found == [found[0]] * 8


def test_a_proof_leaves_no_terms_behind(tmp_path):
    loop = "for u in Tanks.spare.inverse(t): clone(u).level = 1"
    edit = import_source(tmp_path / "loop.py", SOURCE.replace("t.spare = None", loop)).edit
    gc.collect()
    before = len(terms._known)
    assert verdict(edit) is None
    gc.collect()
    assert len(terms._known) <= before
