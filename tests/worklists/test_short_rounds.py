"""Kernels that search, index or use sparse cells, run from a round's list, against NumPy."""

from __future__ import annotations

from typing import Literal

import numpy as np
import pytest
from support.devices import eager_store

from relalg import (
    Array,
    Box2,
    Field,
    Float32,
    Global,
    Graph,
    Grid2,
    Int32,
    Int64,
    Neighbours,
    Relation,
    Row,
    StagingError,
    Store,
    Tree,
    Vec2f,
    Worklist,
    delete,
    emit,
    is_active,
    kernel,
    length,
    locate,
    operation,
    row_id,
)
from relalg.runtime.context import context_of
from relalg.spatial.cell_lists import Copy


class Dots(Relation):
    pos: Field[Dots, Vec2f]
    is_wet: Field[Dots, bool]
    seen: Field[Dots, Int32]
    other: Field[Dots, Row[Dots]]
    own: Field[Dots, Array[Literal[600], Int32]]
    given: Field[Dots, Array[Literal[600], Float32]]


class Cells(Grid2, sparse=True):
    mass: Field[Cells, Int32]


class Notes(Relation):
    number: Field[Notes, Int32]


def scene(store, count=150, period=None):
    """Dots in a unit square, and the distances between them."""
    dots, pos = store.add(Dots, count), np.random.default_rng(0).random((count, 2), np.float32)
    store[Dots.pos], gaps = pos, abs(pos[:, None] - pos)
    return dots, np.linalg.norm(np.minimum(gaps, 1 - gaps) if period else gaps, axis=2)


def starting(dots, *ids):
    return Worklist(dots.where(np.isin(dots.ids(), ids)))


def is_listed(kernel, front):
    return "every row's mark" not in kernel.explain(front)


@kernel
def soak(d: Row[Dots]) -> None:
    d.is_wet = True


@pytest.mark.parametrize("period", [None, pytest.param(1.0, marks=pytest.mark.slow)])
def test_a_flood_through_neighbours(device, period):
    store = eager_store(device)
    dots, gaps = scene(store, period=period)
    near, front = Neighbours(dots, lambda d: d.pos, 0.11, period=period), starting(dots, 1)

    @kernel
    def spread(d: Row[Dots]) -> None:
        d.seen = sum(Int32(b.is_wet) for b, _ in near.around(d.pos))
        for b, _ in near.around(d.pos):
            if not b.is_wet:
                front.add(b)

    graph = Graph(store)
    with graph.loop_while(lambda: len(front) > 0, limit=150):
        graph.call(soak, front)
        graph.call(spread, front)
        graph.call(front.advance)
    graph.run()
    pairs, now, wet, seen = gaps < 0.11, dots.ids() == 1, np.zeros(150, bool), np.zeros(150, int)
    while now.any():
        wet |= now
        seen[now] = (pairs & wet).sum(axis=1)[now]
        now = pairs[now].any(axis=0) & ~wet
    assert wet.sum() > 50
    assert (store[Dots.is_wet].tolist(), store[Dots.seen].tolist()) == ([*wet], [*seen])
    assert is_listed(spread, front)


def test_a_short_round_gathers_no_copy_of_a_field_that_keeps_changing(monkeypatch):
    store, copied, refresh = Store(), [], Copy.refresh
    monkeypatch.setattr(Copy, "refresh", lambda copy: (copied.append(copy.field), refresh(copy)))
    dots, gaps = scene(store, 1000)
    near, front = Neighbours(dots, lambda d: d.pos, 0.1), starting(dots, 7)

    @kernel
    def look(d: Row[Dots]) -> None:
        d.seen = sum(Int32(not b.is_wet) for b, _ in near.around(d.pos))

    soak(front), look(front)
    assert (store[Dots.seen][7], any(copied)) == ((gaps[7] < 0.1).sum() - 1, False)


@pytest.mark.parametrize("targets", [40, pytest.param(0, marks=pytest.mark.slow)])
def test_a_walk_through_a_tree(device, targets):
    store = eager_store(device)
    dots, gaps = scene(store)
    tree = Tree(dots.where(dots.ids() < targets), lambda d: Box2.around(d.pos))
    front, pos = starting(dots, 60, 90), store[Dots.pos]

    @kernel
    def hop(d: Row[Dots]) -> None:
        found, _ = tree.nearest(d.pos, lambda b: length(b.pos - d.pos) + Float32(b == d))
        d.seen = sum(row_id(b) for b in tree.overlapping(Box2.around(d.pos, d.pos + 0.4)))
        if found is not None:
            front.add(found)

    now, seen = [60, 90], np.zeros(150, int)
    for _ in range(3):
        hop(front), front.advance()
        for i in now:
            inside = ((pos >= pos[i]) & (pos <= pos[i] + np.float32(0.4))).all(axis=1)
            seen[i] = np.flatnonzero(inside[:targets]).sum()
        now = sorted({(gaps + np.eye(150))[i, :targets].argmin() for i in now if targets})
        assert (front.ids().tolist(), store[Dots.seen].tolist()) == (now, [*seen])
    assert is_listed(hop, front)


def test_large_values_are_indexed(device):
    check_large_values(device)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["blocks", "aos", "soa"])
def test_large_values_are_indexed_in_any_layout(layout):
    check_large_values("cpu", layout)


def check_large_values(device, layout=None):
    store, rng = eager_store(device), np.random.default_rng(0)
    dots = store.add(Dots, 70)
    store[Dots.own] = own = rng.integers(0, 600, (70, 600))
    store[Dots.other] = np.full(70, 33)
    if layout:
        store.pin_layout(Dots, layout)
    front = starting(dots, 3, 68)

    @kernel
    def shuffle(d: Row[Dots]) -> None:
        before = d.own
        for i in range(600):
            d.own[i] = before[before[i]]
            d.other.given[before[i]] += 0.5

    shuffle(front)
    want, given = own.copy(), np.zeros((70, 600))
    want[[3, 68]] = own[3][own[3]], own[68][own[68]]
    given[33] = np.bincount(own[[3, 68]].ravel(), minlength=600) / 2
    assert (store[Dots.own] == want).all()
    assert (store[Dots.given] == given).all()
    assert is_listed(shuffle, front)


def test_sparse_cells_are_read_and_activated(device):
    store = eager_store(device)
    dots, cells = store.add(Dots, 150), store.add(Cells, (4000, 4000))
    store[Dots.pos] = np.arange(150)[:, None] * [3, 17]
    store[Dots.other] = (np.arange(150) + 1) % 150
    front = starting(dots, 5, 100)

    @kernel
    def deposit(d: Row[Dots]) -> None:
        for step in range(2):
            locate(Cells, d.pos.astype(Int32))(3 * step, 17 * step).mass += row_id(d)
        front.add(d.other)

    @kernel
    def sample(d: Row[Dots]) -> None:
        if is_active(c := locate(Cells, d.pos.astype(Int32))):
            d.seen = c.mass + c(-3, -17).mass + 1000 * Int32(is_active(c(3, 17)))

    now, mass, seen = [5, 100], {}, [0] * 150
    for _ in range(3):
        deposit(front), front.advance(), sample(front)
        for i in now:
            mass |= {j: mass.get(j, 0) + i for j in (i, i + 1)}
        for i in (now := [i + 1 for i in now]):
            seen[i] = mass[i] + mass[i - 1]
    found = dict(
        zip((store.coordinates(cells)[:, 0] // 3).tolist(), store[Cells.mass], strict=True)
    )
    assert (found, store[Dots.seen].tolist()) == (mass, seen)
    assert is_listed(deposit, front)


@pytest.mark.devices("wgpu", "cuda")
@pytest.mark.parametrize("by_emit", [False, True])
def test_a_gpu_takes_more_threads_as_the_table_grows(device, by_emit, monkeypatch):
    store, sizes = Store(device), []
    dots, notes = store.add(Dots, 1), store.add(Notes)
    work, gpu = Worklist(notes), type(context_of(store).device)

    @kernel
    def fill(d: Row[Dots], count: Int32) -> None:
        for _ in range(count):
            emit(Notes).number = 0

    @kernel
    def step(n: Row[Notes]) -> None:
        n.number += 1
        work.add(n)

    def bind(self, data, task, usual=gpu._bound):
        sizes.append((task.program.name, len(task.rows.positions())))
        return usual(self, data, task)

    monkeypatch.setattr(gpu, "_bound", bind)
    for count in 1, 3000:
        fill(dots, count) if by_emit else store.append(Notes, count - len(notes))
        store[Notes.number] = 0
        sizes.clear()
        step(notes), work.advance(), step(work), work.advance()
        assert (store[Notes.number].tolist(), len(work)) == ([2] * count, count)
    assert {("step", 4096), ("advance", 4096)} <= set(sizes)


def test_an_operation_cannot_read_a_size_that_its_edits_outdate():
    store, seen = Store(), Global(Int64)
    work = Worklist(notes := store.add(Notes, 3))

    @operation
    def look(n: Row[Notes]) -> None:
        seen.value = work.size.value

    with pytest.raises(StagingError, match=r"(?s)operation cannot read work\.size.*seen\.value ="):
        look(notes[0])


@pytest.mark.parametrize("by_emit", [False, True])
def test_a_kernel_reads_the_size_that_edits_have_left(device, by_emit):
    store = Store(device)
    dots, work = store.add(Dots, 1), Worklist(notes := store.add(Notes, 3))
    size = work.size

    @kernel
    def look(d: Row[Dots]) -> None:
        d.seen = Int32(size.value)

    @kernel
    def fill(d: Row[Dots]) -> None:
        emit(Notes).number = 0

    @operation
    def drop(n: Row[Notes]) -> None:
        delete(n)

    for _ in range(2):
        kernel(lambda n: work.add(n))(notes), work.advance(), look(dots)
        fill(dots) if by_emit else drop(notes[0])
        look(dots)
        assert store[Dots.seen][0] == (0 if by_emit else len(notes))
