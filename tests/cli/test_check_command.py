"""`relalg check` on operations, viewdefs and invariants."""

import re
from pathlib import Path

from relalg.cli import check

REMESH = Path(__file__).parents[1] / "api" / "programs" / "remesh.py"

FAULTY = """
from __future__ import annotations
from relalg import *

class Accounts(Relation):
    score: Field[Accounts, Float32]

class Follows(Relation):
    source: Field[Follows, Row[Accounts]]

class Posts(Relation):
    likes: Field[Posts, Int32]

class Popular(View):
    post: Field[Popular, Row[Posts]]

@operation
def close(a: Row[Accounts]) -> None:
    for f in Follows.source.inverse(a):
        if a.score > 0:
            delete(f)
    delete(a)

close.verify()

@operation
def unfollow(f: Row[Follows]) -> None:
    delete(f)

@viewdef
def popular(p: Row[Posts]) -> None:
    if p.likes > 9:
        emit(Popular).post = p

@invariant
def meddles(p: Row[Posts]) -> None:
    p.likes = 0

def later():
    @operation
    def hidden(f: Row[Follows]) -> None: ...

store = Store("python")
follows = store.add(Follows)
unfollow.each(follows)
raise SystemExit("an operation ran")
"""


def test_the_example_is_proved(tmp_path):
    file = tmp_path / "remeshing.py"
    file.write_text(REMESH.read_text())
    assert check.report(file, check.check_file(file)).endswith(
        "2 operations, 1 viewdef and 1 invariant: 4 ok, 0 with errors, 0 not checked"
    )


def test_each_fault_is_reported_and_nothing_runs(tmp_path):
    file = tmp_path / "follows.py"
    file.write_text(FAULTY)
    found = {verdict.name: verdict for verdict in check.check_file(file)}
    assert {name: verdict.status.value for name, verdict in found.items()} == {
        "close": "error",
        "unfollow": "ok",
        "popular": "error",
        "meddles": "error",
        "hidden": "not checked",
    }
    assert re.match(r"VerificationError: .*Follows\.source", found["close"].detail, re.DOTALL)
    assert "may read only keys" in found["popular"].detail
    assert "may only read" in found["meddles"].detail
