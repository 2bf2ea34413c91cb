"""Operations on each kind of table and field."""

from __future__ import annotations

import gc
from typing import Generic, TypeVar

import numpy as np
import pytest
from support.accounts import Accounts, Follows, Pairs, close, contents, fill, recruit
from support.devices import eager_store

from relalg import (
    Bool,
    DataError,
    Field,
    Float32,
    Float64,
    Global,
    Graph,
    Grid2,
    Int32,
    Int64,
    Mat2f,
    Relation,
    Row,
    Store,
    Struct,
    UInt8,
    Vec2f,
    Vec3f,
    VerificationError,
    View,
    clone,
    delete,
    emit,
    invariant,
    kernel,
    locate,
    new,
    operation,
    viewdef,
)


class Mixed(Struct):
    flag: Bool
    wide: Float64
    other: Row[Things] | None


class Things(Relation):
    small: Field[Things, UInt8]
    large: Field[Things, Int64]
    flag: Field[Things, Bool]
    at: Field[Things, Vec3f]
    turn: Field[Things, Mat2f]
    mixed: Field[Things, Mixed]


@operation
def copy_and_change(t: Row[Things]):
    copy = clone(t)
    copy.at.y += 1
    t.small += 200
    t.large *= 1 << 33
    t.flag = not t.flag
    t.turn = t.turn @ t.turn
    t.mixed = Mixed(True, t.mixed.wide + 1e-12, copy)


@pytest.mark.parametrize("layout", [None, "soa", "aos", "blocks"])
@pytest.mark.devices("cpu")
def test_every_type_of_field_in_every_layout(device, layout):
    store, i = Store(device), np.arange(20)
    things = store.add(Things, 20)
    if layout:
        store.pin_layout(Things, layout)
    at, turn = np.outer(i, [1, 2, 3]), np.outer(i, [1, 2, 3, 4]).reshape(-1, 2, 2)
    store[Things.small], store[Things.large], store[Things.flag] = 10 * i, i, i % 2 == 0
    store[Things.at], store[Things.turn] = at, turn
    assert copy_and_change.each(things) == 20
    expected = {
        Things.small: ((10 * i + 200) % 256, 10 * i),
        Things.large: (i << 33, i),
        Things.flag: (i % 2 == 1, i % 2 == 0),
        Things.at: (at, np.add(at, [0, 1, 0])),
        Things.turn: (turn @ turn, turn),
    }
    for field, halves in expected.items():
        np.testing.assert_array_equal(store[field], np.concatenate(halves))
    assert (
        store[Things.mixed].tolist() == [(True, 1e-12, 20 + k) for k in i] + [(False, 0, -1)] * 20
    )


class Cells(Grid2):
    heat: Field[Cells, Float32]


class Sparks(Relation):
    at: Field[Sparks, Vec2f]
    cell: Field[Sparks, Row[Cells]]


class Lit(View):
    cell: Field[Lit, Row[Cells]]


@viewdef
def lit(s: Row[Sparks]):
    emit(Lit).cell = s.cell


def test_grids_and_globals(device):
    wind, spent = Global(Vec2f), Global(Float32)

    @operation
    def ignite(c: Row[Cells], at: Vec2f):
        if c.heat > 0:
            spark = new(Sparks)
            spark.at, spark.cell = at, c(1, 0)

    @operation
    def drift(s: Row[Sparks]):
        at = s.at + wind.value
        cell = locate(Cells, at.astype(Int32))
        spent.value += s.cell.heat + 1
        cell.heat += 2
        s.at, s.cell = at, cell

    @kernel
    def cool(c: Row[Cells]):
        c.heat *= 0.5
        spent.value += c.heat

    store, heat = Store(device), np.zeros((3, 5))
    cells, sparks, _ = store.add(Cells, (3, 5)), store.add(Sparks), store.add(Lit)
    heat[2, 1] = heat[0, 4] = 8
    store[Cells.heat], store[wind] = heat, (1, 2)
    cool(cells)
    assert ignite.each(cells, Vec2f(0.5, 0.5)) == 15
    assert store[Sparks.cell].tolist() == store[Lit.cell].tolist() == [9, 11]
    drift.each(sparks)
    cool(cells)
    heat /= 4
    heat[1, 2] = 2
    assert store[Lit.cell].tolist() == [7]
    np.testing.assert_array_equal(store[Cells.heat], heat)
    assert store[spent] == 8 + 6 + 6


def test_subclasses_bring_their_fields_views_and_invariants():
    class Members(Accounts):
        age: Field[Members, Int32]

    class Ties(Pairs):
        pass

    @operation
    def twin(a: Row[Accounts]):
        f = new(Follows)
        f.src, f.dst = clone(a), a

    @operation
    def charge(a: Row[Accounts]):
        a.score -= 1

    store = Store()
    members, _, _ = store.add(Members, 2), store.add(Follows), store.add(Ties)
    store[Members.age] = [30, 40]
    twin.each(members), recruit(members[1]), close(members[0])
    assert store[Members.age].tolist() == [40, 30, 40, 0]
    assert (store[Ties.src].tolist(), store[Ties.dst].tolist()) == ([2, 3], [0, 0])
    with pytest.raises(VerificationError, match="no_debt"):
        charge(members[0])


T = TypeVar("T")


class Boxes(Relation, Generic[T]):
    held: Field[Boxes[T], T]


@pytest.mark.parametrize(("kind", "dtype"), [(Float64, np.float64), (Int32, np.int32)])
def test_generic_relations(kind, dtype):
    class Chosen(Boxes[kind]):
        pass

    @operation
    def double(b: Row[Boxes[T]]):
        new(type(b)).held = 2 * b.held
        delete(b)

    store = Store()
    boxes = store.add(Chosen, 2)
    store[Chosen.held] = [3, 4]
    double.each(boxes)
    assert (store[Chosen.held].tolist(), store[Chosen.held].dtype) == ([6, 8], dtype)


def test_an_outside_field_may_come_into_use_between_edits(device):
    extra = Field(Accounts, Int32)

    @operation
    def twin(a: Row[Accounts]):
        clone(a)

    @operation
    def mark(a: Row[Accounts]):
        extra[a] = a.score

    store = fill(eager_store(device))
    first, last = store.all(Accounts)[0], store.all(Accounts)[3]
    twin(first), mark(first), mark(last), twin(first), close(last), recruit(first)
    assert store[extra].tolist() == [10, 0, 0, 0, 10, 0]


def test_an_outside_key_counts_from_its_first_use():
    mentor = Field(Accounts, Row[Accounts] | None)

    @operation
    def careless(a: Row[Accounts]):
        mentor[a] = other = new(Accounts)
        delete(other)

    @operation
    def appoint(a: Row[Accounts], other: Row[Accounts]):
        mentor[a] = other

    with pytest.raises(VerificationError, match="mentor"):
        careless.verify(fill())
    with pytest.raises(VerificationError, match="mentor"):
        careless(fill().all(Accounts)[0])
    store = fill()
    a, b, c, _ = store.all(Accounts)
    close(c), appoint(a, b)
    with pytest.raises(VerificationError, match="mentor"):
        close(b)
    assert store[mentor].tolist() == [1, -1, -1]


def test_a_table_that_was_lent_in_place_still_grows_and_shrinks():
    store, other = fill(), fill()
    with store.borrow(Accounts.score, order="storage"):
        pass
    for each in (store, other):
        close(each.all(Accounts)[1])
        for _ in range(4):
            recruit.each(each.all(Accounts))
    assert contents(store) == contents(other)
    with store.borrow(Accounts.score, order="storage") as scores:
        assert scores.tolist() == [10, 12, 13] * 16


def test_only_keys_that_a_field_names_are_part_of_the_schema():
    store = fill()
    dropped = Field(Accounts, Row[Accounts])
    graph = Graph(store)
    graph.call(store.__setitem__, Follows.dst, [3, 3, 3, 1])
    store[dropped] = 3
    with pytest.raises(VerificationError, match="dropped"):
        close(store.all(Accounts)[3])
    del dropped
    gc.collect()
    assert close(store.all(Accounts)[3])
    assert recruit(store.all(Accounts)[0])
    with pytest.raises(DataError, match="Follows"):
        graph.run()
    assert store[Follows.dst].tolist() == [2, 2, 1, 2, 0]


def test_definitions_that_share_a_name_all_count():
    class Gauges(Relation):
        x: Field[Gauges, Int32]

    @invariant
    def within(g: Row[Gauges]):
        assert g.x >= 0

    @invariant
    def within(g: Row[Gauges]):  # noqa: F811
        assert g.x < 100

    store = Store()
    store.add(Gauges, 1)
    for bad in -5, 100:
        store[Gauges.x] = bad
        with pytest.raises(DataError, match="invariant"):
            store.check()


def test_a_file_that_runs_again_replaces_its_definitions(tmp_path):
    class Gauges(Relation):
        x: Field[Gauges, Int32]

    path, store = tmp_path / "rules.py", Store()
    store.add(Gauges, 1)
    store[Gauges.x] = 50
    for limit in 10, 100:
        rule = f"@invariant\ndef within(g: Row[Gauges]):\n    assert g.x < {limit}\n"
        path.write_text(source := "\n" * limit + rule)
        names = {"invariant": invariant, "Row": Row, "Gauges": Gauges, "__name__": "rules"}
        exec(compile(source, str(path), "exec"), names)
    store.check()


def test_a_counter_example_names_its_numbers():
    class Gauges(Relation):
        x: Field[Gauges, Int32]

    @invariant
    def is_positive(g: Row[Gauges]):
        assert g.x >= 0

    @operation
    def set_to(g: Row[Gauges], level: Int32):
        g.x = level

    with pytest.raises(VerificationError, match="level = -"):
        set_to.verify()
