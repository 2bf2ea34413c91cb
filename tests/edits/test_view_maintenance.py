"""Views and invariants, when something other than an operation changes what they rest on."""

from __future__ import annotations

import types

import pytest
from support.accounts import Accounts, Follows, Pairs, close, contents, fill, recruit

from relalg import (
    DataError,
    EffectError,
    Field,
    Graph,
    Int32,
    Relation,
    Row,
    SchemaError,
    StagingError,
    Store,
    VerificationError,
    View,
    emit,
    invariant,
    kernel,
    new,
    operation,
    viewdef,
)


@kernel
def charge(a: Row[Accounts]):
    a.score = 12 - a.score


def by_loan(store):
    with store.borrow(Accounts.score) as scores:
        scores[3] = -1


def by_swap(store):
    store[other := Field(Accounts, Int32)] = [0, 0, 0, -1]
    store.swap(other, Accounts.score)


SPOILERS = {
    "load": lambda store: store.__setitem__(Accounts.score, [0, 0, 0, -1]),
    "kernel": lambda store: charge(store.all(Accounts)),
    "loan": by_loan,
    "swap": by_swap,
}


@pytest.mark.parametrize("spoiler", SPOILERS)
def test_an_invariant_names_the_row_that_breaks_it(spoiler, device):
    store = fill(Store(device))
    charge(store.all(Accounts).where(lambda a: a.score < 0))
    store.check()
    SPOILERS[spoiler](store)
    before = contents(store)
    for use in (store.check, lambda: recruit(store.all(Accounts)[0])):
        with pytest.raises(DataError, match="no_debt, on row 3 of Accounts"):
            use()
    assert contents(store) == before
    store[Accounts.score] = 1
    assert recruit(store.all(Accounts)[0])


@pytest.mark.parametrize("is_read_first", [False, True])
def test_an_invariant_of_a_view_is_checked_after_a_load(is_read_first):
    store = fill()
    store.check()
    store[Follows.dst] = [2, 1, 1, 2]
    if is_read_first:
        assert store[Pairs.heat].tolist() == [1, 2, 0]
    with pytest.raises(DataError, match="no_loop, on row 2 of Pairs"):
        store.check()


def test_a_bound_kernel_and_a_graph_see_the_view_as_it_is(device):
    @kernel
    def warm(p: Row[Pairs]):
        p.heat += 1

    @kernel
    def turn(f: Row[Follows]):
        f.src, f.dst = f.dst, f.src

    store = fill(Store(device))
    pairs, graph = store.all(Pairs), Graph(store)
    graph.call(warm, pairs)
    for run in (lambda: warm(pairs), graph.run):
        run(), run()
        heat = store[Pairs.heat].tolist()
        recruit(store.all(Accounts)[3])
        run()
        assert sorted(store[Pairs.heat] - 1) == [0, *sorted(heat)]
        turn(store.all(Follows))
        run()
        assert store[Pairs.heat].tolist() == [1] * (len(heat) + 1)


def test_only_its_viewdef_sets_the_keys_of_a_view():
    def turn(p: Row[Pairs]):
        p.src = p.dst

    store = fill()
    before = contents(store)
    for change in (
        lambda: kernel(turn)(store.all(Pairs)),
        lambda: operation(turn).each(store.all(Pairs)),
        lambda: store.__setitem__(Pairs.src, 0),
        lambda: store.swap(Pairs.src, Pairs.dst),
        lambda: store.copy(Pairs.dst, Pairs.src),
    ):
        with pytest.raises(EffectError, match=r"Pairs\.src"):
            change()
    assert contents(store) == before


def test_a_view_is_brought_up_to_date_under_a_loan():
    store = fill()
    store[Follows.dst] = 3
    with store.borrow(Accounts.score) as scores:
        scores[0] = 5
        assert store[Pairs.src].tolist() == [0, 1]
    assert store[Accounts.score][0] == 5


def test_a_view_may_be_added_after_edits():
    store = Store()
    accounts, _ = store.add(Accounts, 2), store.add(Follows)
    recruit.each(accounts)
    store.add(Pairs)
    close(accounts[0])
    assert (store[Pairs.src].tolist(), store[Pairs.dst].tolist()) == ([2], [0])


def test_a_checkpoint_may_replace_the_rows_under_a_view(tmp_path):
    store = fill()
    close(store.all(Accounts)[1])
    store.save(tmp_path / "small")
    saved = contents(store)
    for _ in range(7):
        recruit.each(store.all(Accounts))
    store.load(tmp_path / "small")
    assert contents(store) == saved
    close(store.all(Accounts)[1])
    assert not len(store.all(Pairs))


def chain():
    class Beads(Relation):
        x: Field[Beads, Int32]
        ends: Field[Beads, tuple[Row[Beads], Row[Beads]]]

    class Ends(View):
        bead: Field[Ends, Row[Beads]]

    @operation
    def grow(b: Row[Beads]):
        other = new(Beads)
        other.x, other.ends = b.x + 1, (b, other)

    store = Store("python")
    store.add(Beads, 1), store.add(Ends)
    store[Beads.ends] = 0
    return store, Beads, Ends, grow


def test_definitions_count_from_the_moment_that_they_are_made_or_rebound():
    store, beads, ends, grow = chain()
    first, settings = store.all(beads)[0], types.SimpleNamespace(end=0)

    def one_end(b):
        emit(ends).bead = b.ends[settings.end]

    def small(b):
        assert b.x < 5

    one_end.__annotations__ = small.__annotations__ = {"b": beads}
    with pytest.raises(SchemaError, match="no @viewdef"):
        grow(first)
    viewdef(one_end)
    grow(first)
    assert len(store.all(ends)) == 1
    settings.end = 1
    grow(first)
    assert len(store.all(ends)) == 3
    invariant(small)
    with pytest.raises(VerificationError, match="small"):
        grow(first)


@pytest.mark.parametrize(
    ("body", "error", "text"),
    [
        (lambda b, ends: b.x > 0 and emit(ends), (EffectError, StagingError), "key"),
        (lambda b, ends: setattr(b, "x", 1), EffectError, "may only read"),
        (lambda b, ends: print(b.ends[0] == b), EffectError, "may not print"),
        (lambda b, ends: new(type(b)), StagingError, "only in the body of an @operation"),
        (lambda b, ends: emit(type(b)), SchemaError, "no View"),
    ],
)
def test_what_a_viewdef_may_not_do(body, error, text):
    store, beads, ends, _ = chain()

    def wrong(b):
        body(b, ends)

    wrong.__annotations__ = {"b": beads}
    viewdef(wrong)
    with pytest.raises(error, match=text):
        len(store.all(ends))


def test_a_view_of_keys_that_were_never_loaded():
    store = Store()
    store.add(Accounts, 2), store.add(Follows, 1), store.add(Pairs)
    with pytest.raises(DataError, match=r"Follows\.src, which was never loaded"):
        len(store.all(Pairs))
    store[Follows.src], store[Follows.dst] = 1, 0
    assert store[Pairs.src].tolist() == [1]
