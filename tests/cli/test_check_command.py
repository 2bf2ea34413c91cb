"""`relalg check` on operations, viewdefs and invariants."""

import re
from pathlib import Path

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


def test_the_example_is_proved(run):
    status, _, text = run(REMESH)
    assert status == 0
    assert "2 operations, 1 viewdef and 1 invariant: 7 ok, 0 with errors, 0 not checked" in text


def test_each_fault_is_reported_and_nothing_runs(run, tmp_path):
    file = tmp_path / "follows.py"
    file.write_text(FAULTY)
    _, verdicts, text = run(file)
    assert verdicts == {
        "close": "error",
        "unfollow": "ok",
        "popular": "error",
        "meddles": "error",
        "hidden": "not checked",
    }
    assert re.search(r"error: close .*Follows\.source.*\[VerificationError\]", text)
    assert re.search("error: the viewdef popular may read only keys", text)
    assert re.search("error: the invariant meddles may only read", text)
