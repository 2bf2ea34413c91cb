"""Accounts that follow one another: a small schema with a view, and invariants."""

from __future__ import annotations

from relalg import (
    Field,
    Float32,
    Global,
    Int32,
    Query,
    Relation,
    Row,
    Store,
    View,
    delete,
    emit,
    invariant,
    new,
    operation,
    viewdef,
)


class Accounts(Relation):
    score: Field[Accounts, Int32]
    best: Field[Accounts, Row[Accounts] | None]
    out: Query[Accounts, Follows] = Query(lambda f: f.src)
    fans: Query[Accounts, Follows] = Query(lambda f: f.dst)


class Follows(Relation):
    src: Field[Follows, Row[Accounts]]
    dst: Field[Follows, Row[Accounts]]


class Pairs(View):
    src: Field[Pairs, Row[Accounts]]
    dst: Field[Pairs, Row[Accounts]]
    heat: Field[Pairs, Float32]


tally = Global(Int32)
FIELDS = Accounts.score, Accounts.best, Follows.src, Follows.dst, Pairs.src, Pairs.dst, Pairs.heat


@viewdef
def pairs(f: Row[Follows]):
    p = emit(Pairs)
    p.src, p.dst = f.src, f.dst


@invariant
def no_debt(a: Row[Accounts]):
    assert a.score >= 0


@invariant
def no_loop(p: Row[Pairs]):
    assert p.src != p.dst


@operation
def close(a: Row[Accounts]):
    delete(a)
    for f in a.out:
        delete(f)
    for f in a.fans:
        delete(f)
    for other in Accounts.best.inverse(a):
        other.best = None


@operation
def recruit(a: Row[Accounts]):
    fan, f = new(Accounts), new(Follows)
    fan.score = a.score
    f.src, f.dst = fan, a


def fill(store=None):
    """Account 3 has no follows, and two follows are alike."""
    store = Store() if store is None else store
    store.add(Accounts, 4), store.add(Follows, 4), store.add(Pairs)
    store[Accounts.score] = [10, 11, 12, 13]
    store[Follows.src], store[Follows.dst] = [0, 1, 0, 0], [2, 2, 1, 2]
    store[Pairs.heat] = [1, 2, 3]
    return store


def contents(store):
    return [store[field].tolist() for field in FIELDS], store[tally]
