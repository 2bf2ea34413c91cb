"""The rows that `emit` makes."""

from __future__ import annotations

from typing import Literal

import numpy as np
import pytest
from support.joins import (
    UNIT,
    USUAL,
    Balls,
    Found,
    Others,
    Touches,
    add_balls,
    brute_force,
    check_find,
    find,
    on_cpu,
    renumber,
    rows_of,
    touching,
    using,
    world,
)

from relalg import (
    Array,
    Bool,
    Box3,
    DataError,
    Field,
    Float32,
    Float64,
    Global,
    Int8,
    Int16,
    Int32,
    Int64,
    Mat2f,
    Relation,
    Row,
    Store,
    Struct,
    UInt8,
    UInt16,
    UInt32,
    UInt64,
    Vec2f,
    emit,
    join,
    kernel,
    row_id,
)


class Notes(Relation):
    a: Field[Notes, Int32]
    b: Field[Notes, Int32]
    n: Field[Notes, Int32]


def note(a, b, n):
    row = emit(Notes)
    row.a, row.b, row.n = row_id(a), row_id(b), n
    return row


def notes(store):
    return rows_of(store, Notes.a, Notes.b, Notes.n)


@join
def touch(a: Row[Balls], b: Row[Balls]):
    if touching(a, b):
        row = emit(Touches)
        row.a, row.b = a, b


@pytest.mark.long
def test_an_emit_of_every_pair_and_of_none(device):
    @join
    def everything(a, b, wanted: bool):
        if wanted:
            note(a, b, 1)

    store, balls = world(device, 5, Notes)
    everything(balls, balls, True)
    assert notes(store) == [(a, b, 1) for a in range(5) for b in range(a, 5)]
    everything(balls, balls, False)
    assert len(store.all(Notes)) == 0
    assert notes(store) == []


def test_several_rows_and_loops_keep_the_order_of_the_body(device):
    @join
    def several(a, b):
        if touching(a, b):
            first = note(a, b, -1)
            for i in range(a.count):
                if i == b.count:
                    continue
                row = note(a, b, i)
                if i == 2:
                    row.n *= 10
                first.n -= 1
            if a != b:
                note(b, a, first.n - 100)

    store, balls = world(device, 20, Notes)
    store[Balls.count] = counts = np.arange(20) % 5
    using(several, "box3")(balls, balls)
    expected = []
    for a, b in brute_force(store, balls, balls):
        inner = [(a, b, 20 if i == 2 else i) for i in range(counts[a]) if i != counts[b]]
        expected += [(a, b, -1 - len(inner)), *inner, *[(b, a, -101 - len(inner))] * (a != b)]
    assert notes(store) == expected


@pytest.mark.long
def test_an_emit_in_a_loop_over_another_joins_output(device):
    @join
    def neighbours(a: Row[Balls], b: Row[Others]):
        if touching(a, b):
            for t in a.firsts:
                note(a, b, row_id(t.b))

    store, balls = world(device, 20, Notes, Touches)
    others = add_balls(store, Others, 15, np.random.default_rng(1))
    for shift in (0, 2 * UNIT):
        store[Balls.pos] = store[Balls.pos] + shift * (np.arange(20) % 2)[:, None]
        touch(balls, balls)
        neighbours(balls, others)
        inner, outer = brute_force(store, balls, balls), brute_force(store, balls, others)
        assert notes(store) == [(a, b, d) for a, b in outer for c, d in inner if c == a] != []


@pytest.mark.long
def test_two_outputs_and_a_reduction_from_one_join(device):
    pairs = Global(Int32)

    @join
    def split(a, b):
        if touching(a, b):
            pairs.value += 1
            a.count += 1
            if row_id(a) % 2:
                row = emit(Touches)
                row.a, row.b = b, a
            if row_id(b) % 3:
                note(a, b, 0)
                note(a, b, 1)

    store, balls = world(device, 20, Notes, Touches)
    split(balls, balls)
    found = brute_force(store, balls, balls)
    assert rows_of(store, Touches.a, Touches.b) == [(b, a) for a, b in found if a % 2]
    assert notes(store) == [(a, b, n) for a, b in found if b % 3 for n in (0, 1)]
    assert store[pairs] == len(found)
    assert store[Balls.count].tolist() == np.bincount([a for a, _ in found]).tolist()


class Link(Struct):
    to: Row[Balls] | None
    weight: Float32


def test_every_type_of_field_and_zeros_where_nothing_is_written(device):
    wholes = Int8, Int16, Int32, Int64, UInt8, UInt16, UInt32, UInt64

    class Wide(Relation):
        flag: Field[Wide, Bool]
        double: Field[Wide, Float64]
        vector: Field[Wide, Vec2f]
        matrix: Field[Wide, Mat2f]
        box: Field[Wide, Box3]
        items: Field[Wide, Array[Literal[3], Int16]]
        ends: Field[Wide, tuple[Row[Balls], Row[Balls]]]
        link: Field[Wide, Link]

    numbers = [Field(Wide, kind) for kind in wholes]

    @join
    def fill(a, b):
        if touching(a, b):
            row, n = emit(Wide), row_id(b)
            row.ends = a, b
            if n % 2:
                row.flag, row.double, row.box = True, 0.3, Box3(a.pos, b.pos)
                row.vector.y += a.radius
                row.matrix = Mat2f((1, 2), (3, 4)) * b.radius
                row.items[n % 3] = 7
                row.link = Link(b, row.vector.y + 1)
                for field, kind in zip(numbers, wholes, strict=True):
                    field[row] = kind(n * -50)

    store, balls = world(device, 14, Wide)
    for _ in range(3):  # the third call writes where the first did
        store[Balls.pos] = np.roll(store[Balls.pos], 1, axis=0)
        fill(balls, balls)
    a, b = np.array(brute_force(store, balls, balls)).T
    odd, pos, radius = b % 2, store[Balls.pos], store[Balls.radius]
    same = np.testing.assert_array_equal
    same(store[Wide.ends], np.stack([a, b], 1))
    same(store[Wide.flag], odd == 1)
    same(store[Wide.double], odd * 0.3)
    same(store[Wide.vector], np.outer(odd * radius[a], [0, 1]))
    same(store[Wide.matrix], np.multiply.outer(odd * radius[b], [[1, 2], [3, 4]]))
    same(store[Wide.box]["hi"], odd[:, None] * pos[b])
    same(store[Wide.items], 7 * np.eye(3)[b % 3] * odd[:, None])
    same(store[Wide.link]["to"], np.where(odd, b, -1))
    same(store[Wide.link]["weight"], odd * (radius[a] + 1))
    for field in numbers:
        same(store[field], (odd * b * -50).astype(store[field].dtype))


@pytest.mark.long
def test_a_key_that_was_left_unset_cannot_be_followed(device):
    @join
    def careless(a, b, always: bool):
        if touching(a, b):
            row = emit(Touches)
            row.a = a
            if always or a != b:
                row.b = b

    @kernel
    def count(t):
        t.b.count += 1

    store, balls = world(device, 10, Touches)
    careless(balls, balls, False)
    with pytest.raises(DataError, match=r"Touches\.b"):
        count(store.all(Touches))
    assert not store[Balls.count].any()
    careless(balls, balls, True)
    count(store.all(Touches))
    assert store[Balls.count].sum() == len(brute_force(store, balls, balls))


@on_cpu
def test_a_primary_key_starts_at_the_pair(device):
    class Keyed(Relation, primary_key=("ball", "other")):
        other: Field[Keyed, Row[Others]]
        ball: Field[Keyed, Row[Balls]]
        reach: Field[Keyed, Float32]

    @join
    def keyed(a, b):
        if touching(a, b):
            row = emit(Keyed)
            row.reach += row.ball.radius + 2 * row.other.radius

    store, balls = world(device, 30, Keyed)
    others = add_balls(store, Others, 20, np.random.default_rng(1))
    r, s = store[Balls.radius], store[Others.radius]
    for _ in range(2):
        keyed(balls, others)
        expected = [(a, b, r[a] + 2 * s[b]) for a, b in brute_force(store, balls, others)]
        assert rows_of(store, Keyed.ball, Keyed.other, Keyed.reach) == expected != []


@pytest.mark.smoke
def test_kernels_see_the_output_at_once_as_it_grows_and_shrinks(device):
    @kernel
    def degree(ball):
        ball.count = sum(row_id(t.b) for t in ball.firsts)

    @kernel
    def subtract(t):
        t.a.count -= row_id(t.b)

    count = 20 if device == "python" else 150
    store, balls = world(device, count, Touches)
    pos, touches = store[Balls.pos], store.all(Touches)
    for step, scale in enumerate((1, 0, 16, 1)):
        store[Balls.pos] = pos * scale
        touch(balls, balls)
        if step == 2:
            renumber(store, Balls)
        a, b = np.array(brute_force(store, balls, balls)).T
        assert len(touches) == len(a)
        degree(balls)
        np.testing.assert_array_equal(store[Balls.count], np.bincount(a, b, count))
        subtract(touches)
        assert not store[Balls.count].any()


@pytest.mark.sampled
@on_cpu
@pytest.mark.parametrize("layout", ["soa", "aos", "blocks"])
def test_an_output_may_gain_fields_and_change_its_layout(device, layout):
    store, balls = world(device, 40, Found)
    check_find(store, find, balls, balls)
    extra = Field(Found, Int16)
    store[extra] = 9
    store.pin_layout(Found, layout)
    store.pin_layout(Balls, layout)
    assert rows_of(store, Found.a, Found.b) == brute_force(store, balls, balls)
    for traversal in (*USUAL, "scan"):
        store[Balls.pos] = store[Balls.pos][::-1]
        store.swap(Found.a, Found.b)
        check_find(store, using(find, traversal), balls, balls)
        assert not store[extra].any()
        store[extra] = 9


@on_cpu
def test_an_output_survives_a_checkpoint(device, tmp_path):
    store, balls = world(device, 30, Touches)
    touch(balls, balls)
    store.save(tmp_path / "saved")
    expected = brute_force(store, balls, balls)
    other = Store(device)
    other.load(tmp_path / "saved", Balls, Touches)
    assert rows_of(other, Touches.a, Touches.b) == expected
    other[Balls.pos] = 0
    touch(other.all(Balls), other.all(Balls))
    assert len(other.all(Touches)) == 30 * 31 // 2
