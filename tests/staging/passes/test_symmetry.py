"""A self-join skips putting its rows in order only if its test is sure not to care."""

from __future__ import annotations

import numpy as np
import pytest

from relalg import (  # fmt: skip
    BVH,
    Box3,
    Field,
    Float32,
    Int32,
    Relation,
    Row,
    Store,
    UInt32,
    Vec3f,
    dot,
    emit,
    join,
    length,
    minimum,
    rint,
    row_id,
)
from relalg.frontend.specialiser import specialiser_of
from relalg.joins.pairs import acts_either_way
from relalg.spatial.sides import Side


class Dots(Relation):
    pos: Field[Dots, Vec3f]
    size: Field[Dots, Float32]


class Found(Relation):
    pair: Field[Found, tuple[Row[Dots], Row[Dots]]]


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("test", "is_symmetric"),
    [
        (lambda a, b: a != b and length(b.pos - a.pos) < a.size + b.size, True),
        (lambda a, b: abs(a.pos.x - b.pos.x) < a.size * b.size, True),
        (lambda a, b: length(b.pos - a.pos) < a.size, False),
        (lambda a, b: b.pos.x - a.pos.x > 0.1, False),
        (lambda a, b: dot(b.pos - a.pos, a.pos) > 0, False),
        (lambda a, b: (a.pos.x - b.pos.x) * (b.size - a.size) * (a.pos.y - b.pos.y) > 0, False),
        (lambda a, b: row_id(a) % 3 == 0, False),
        (lambda a, b: length(b.pos - a.pos) < 2 * minimum(a.size, b.size), True),
        (lambda a, b: minimum(a.size - b.size, 0.1) < 0, False),
        (lambda a, b: 1 / minimum((a.pos.x - 0.5) * 0, (b.pos.x - 0.5) * 0) > 0, False),
        (lambda a, b: a.pos.x * a.size + b.pos.x * b.size < 0.3, False),
        (lambda a, b: dot(b.pos - a.pos, b.pos * 3 - a.pos * 3) > 1, False),
        (lambda a, b: (a.pos.x - b.pos.x) * (a.size - b.size) + (a.size + b.size) < 0.4, True),
        (lambda a, b: abs(Int32(a.size * 20) - Int32(b.size * 20)) < 3, True),
        (lambda a, b: abs(UInt32(a.size * 20) - UInt32(b.size * 20)) < 3, False),
        (lambda a, b: 1 / ((rint(a.pos.x) - rint(b.pos.x)) * (a.size - b.size)) > 0, False),
    ],
)
def test_a_half_sweep_finds_the_scans_pairs(test, is_symmetric):
    @join
    def find(a, b):
        if test(a, b):
            emit(Found).pair = a, b

    store, rng = Store(), np.random.default_rng(0)
    dots, _ = store.add(Dots, 40), store.add(Found)
    store[Dots.pos], store[Dots.size] = rng.random((40, 3)), rng.random(40) / 2
    find(dots, dots)
    scanned = store[Found.pair]
    everywhere = BVH(lambda d: Box3.around(d.pos, margin=2))
    find.using(everywhere, everywhere)(dots, dots)
    assert 0 < len(scanned) < 820
    np.testing.assert_array_equal(store[Found.pair], scanned)
    ((body,),) = specialiser_of(find).variants.values()
    sides = [Side(table, role, False, False) for role, table in enumerate(body.tables)]
    assert acts_either_way(body, sides) == is_symmetric


total = Field(Dots, Float32)


def opposite(term):
    def body(a, b):
        value = term(a, b)
        total[a] += value
        total[b] -= value

    return body


def each_if_large(a, b):
    if a.size > 0.2:
        total[a] += b.size
    if b.size > 0.2:
        total[b] += a.size


def first_that_is_large(a, b):
    if a.size > 0.2:
        total[a] += b.size
        return
    if b.size > 0.2:
        total[b] += a.size


def least_step(a, b):
    total[a] = minimum(total[a], a.size - b.size)
    total[b] = minimum(total[b], -(a.size - b.size))  # at a tie, this zero has the other sign


@pytest.mark.parametrize(
    ("body", "is_symmetric"),
    [
        (opposite(lambda a, b: (a.pos.x - b.pos.x) / length(a.pos - b.pos)), True),
        (
            opposite(lambda a, b: (a.size - b.size) * 3 + (b.pos.x - a.pos.x) * a.size * b.size),
            False,
        ),
        (
            opposite(lambda a, b: (a.size - b.size) * 3 + (b.pos.x - a.pos.x) * (a.size * b.size)),
            True,
        ),
        (opposite(lambda a, b: (a.size - b.size) * 3 + (b.pos.x + a.pos.x)), False),
        (opposite(lambda a, b: a.size * a.pos.x - b.size * b.pos.x), False),
        (opposite(lambda a, b: 1 / (a.size - b.size)), False),
        (opposite(lambda a, b: a.size + b.size), False),
        (each_if_large, True),
        (first_that_is_large, False),
        (least_step, False),
    ],
)
def test_reductions_that_do_not_care_which_row_is_which(body, is_symmetric):
    pairs, store = join(body), Store("python")
    dots = store.add(Dots, 1)
    pairs.explain(dots, dots)
    ((staged,),) = specialiser_of(pairs).variants.values()
    assert staged.is_symmetric == is_symmetric
