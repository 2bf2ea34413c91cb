"""Counted loops and computed indices: the code that they become, and its results."""

from __future__ import annotations

import re
from typing import Literal

import numpy as np
import pytest
from support.devices import EACH_WIDTH, cpu_store, eager_store

from relalg import (
    Array,
    Field,
    Float32,
    Global,
    Grid2,
    Int32,
    KernelError,
    Mat,
    Relation,
    Row,
    export,
    kernel,
    row_id,
)
from relalg.backends.cpu import lowering
from relalg.backends.layout import Layout
from relalg.staging import ir

N, ROWS = 19, 37
Square = Mat[Literal[19], Literal[19], Float32]
total = Global(Float32)
each_width = pytest.mark.devices(*EACH_WIDTH)


class Nodes(Relation):
    m: Field[Nodes, Square]


class Elements(Relation):
    node: Field[Elements, Row[Nodes]]
    k: Field[Elements, Int32]
    y: Field[Elements, Float32]
    v: Field[Elements, Array[Literal[70], Float32]]
    a: Field[Elements, Square]
    c: Field[Elements, Square]


class Cells(Grid2):
    q: Field[Cells, Array[Literal[70], Float32]]
    r: Field[Cells, Array[Literal[70], Float32]]


def filled(store):
    """Small whole numbers, whose sums are exact in any order."""
    rng = np.random.default_rng(0)
    store.add(Nodes, 5)
    rows = store.add(Elements, ROWS)
    store[Elements.node], store[Elements.k] = (
        rng.integers(5, size=ROWS),
        rng.integers(70, size=ROWS),
    )
    for field in Nodes.m, Elements.v, Elements.a, Elements.c:
        store[field] = rng.integers(-4, 5, store[field].shape)
    return rows


def prepared(monkeypatch, step, *arguments):
    """The program that is lowered for 16 lanes."""
    found, prepare = [], lowering.loops.prepare

    def spy(program: ir.Program, layout: Layout, width: int) -> ir.Program:
        found.append(prepare(program, layout, width))
        return found[-1]

    monkeypatch.setattr(lowering.loops, "prepare", spy)
    kernel(step.__wrapped__).explain(filled(cpu_store(16)), *arguments)
    return list(ir.walk(found[0].body))


@kernel
def triple(e):
    c = Square(0)
    for i in range(N):
        for j in range(N):
            for k in range(N):
                c[i, j] += e.a[i, k] * e.node.m[k, j]
    e.c = c


@kernel
def fill(e):
    c = Square(0)
    for i in range(N):
        for j in range(N):
            c[i, j] = e.v[i] * e.v[j]
    e.c = c


@pytest.mark.slow("cpu4", "cpu8")
@each_width
@pytest.mark.sampled
@pytest.mark.parametrize("layout", ["blocks", "aos"])
def test_a_value_that_is_built_in_place_leaves_other_rows_alone(device, layout):
    store = eager_store(device)
    some = filled(store).where(chosen := np.arange(ROWS) % 3 > 0)
    store.pin_layout(Elements.c, layout)
    expected = store[Elements.c].copy()
    expected[chosen] = (store[Elements.a] @ store[Nodes.m][store[Elements.node]])[chosen]
    triple(some)
    np.testing.assert_array_equal(store[Elements.c], expected)


def test_the_sums_of_nested_loops_share_registers_and_a_gathered_matrix_is_copied(monkeypatch):
    nodes = prepared(monkeypatch, triple)
    bodies = [x.blocks[0] for x in nodes if isinstance(x, ir.For)]
    assert max(len({x.variable for x in y if isinstance(x, ir.Assign)}) for y in bodies) == 16
    gathers = [x for x in nodes if getattr(getattr(x, "column", None), "name", "") == "Nodes.m"]
    assert len(gathers) <= 4 + N * N % 4


def test_a_value_that_is_overwritten_is_neither_cleared_nor_copied(monkeypatch):
    nodes = prepared(monkeypatch, fill)
    assert not any(isinstance(x, ir.LoadElement | ir.StoreElement) for x in nodes)
    stored = [x.args[-1] for x in nodes if isinstance(x, ir.StoreField | ir.StoreFieldAt)]
    assert stored
    assert not any(isinstance(x, ir.Const) for x in stored)


@kernel
def leading(e, n: int):
    for k in range(n):
        e.y += e.v[k]


def test_a_loops_number_indexes_by_whole_vectors_and_needs_no_mask():
    text = str(leading.explain(filled(cpu_store(16)), 3, code="llvm"))
    assert "volatile" not in text  # as the addresses of an access lane by lane are
    assert len(re.findall(r"= load <16 x float>", text)) < 8


def test_a_uniform_index_is_checked():
    with pytest.raises(KernelError, match="index 70 is out of range"):
        leading(filled(cpu_store()), 71)


@kernel
def never(e, n: int):
    if e.k > 100:
        e.y = e.v[n]
    if e.k > 200:
        for _ in range(n):
            e.y += 1


@each_width
def test_uniform_code_that_no_row_reaches_is_harmless(device):
    store = eager_store(device)
    never(filled(store), 2**31 - 1)
    assert not store[Elements.y].any()


@kernel
def spread(e):
    e.node.m[e.k % N, 3] += e.v[e.k]
    e.node.m += e.a


@pytest.mark.slow("cpu4", "cpu8")
@each_width
@pytest.mark.sampled
@pytest.mark.parametrize("layout", ["blocks", "aos"])
def test_a_large_value_is_reduced_through_a_key(device, layout):
    store = eager_store(device)
    rows = filled(store)
    store.pin_layout(Nodes.m, layout)
    expected, node, k = store[Nodes.m].copy(), store[Elements.node], store[Elements.k]
    np.add.at(expected, node, store[Elements.a])
    np.add.at(expected, (node, k % N, 3), store[Elements.v][np.arange(ROWS), k])
    spread(rows)
    np.testing.assert_array_equal(store[Nodes.m], expected)
    assert len(str(spread.explain(rows, code="llvm")).splitlines()) < 4000


@kernel
def shift(c):
    for i in range(69):
        c.r[i + 1] = c(0, 1).q[i] + c.q[Int32(abs(c.q[i]))]


@pytest.mark.slow("cpu4", "cpu8")
@each_width
def test_a_grids_planes_are_indexed(device):
    store = eager_store(device)
    cells = store.add(Cells, (3, 21))
    store[Cells.q] = q = np.random.default_rng(0).integers(-60, 60, (3, 21, 70))
    shift(cells)
    expected = q[:, np.minimum(np.arange(21) + 1, 20)] + np.take_along_axis(q, abs(q), 2)
    np.testing.assert_array_equal(store[Cells.r][..., 1:], expected[..., :-1])


@kernel
def reverse(e):
    old = [e.v[i] for i in list(range(70))]
    e.v = Array[Literal[70], Float32](*[old[69 - i] + old[i] * 2 for i in list(range(70))])


@pytest.mark.slow("cpu4", "cpu8")
@each_width
def test_a_long_unrolled_value_is_stored_as_it_becomes_known(device):
    store = eager_store(device)
    some = filled(store).where(chosen := np.arange(ROWS) % 5 > 0)
    v = store[Elements.v].copy()
    reverse(some)
    expected = np.where(chosen[:, None], v[:, ::-1] + 2 * v, v)
    np.testing.assert_array_equal(store[Elements.v], expected)


@kernel
def accumulate(e):
    for i in range(1, 70):
        e.v[i] += e.v[i - 1]


def test_explain_says_when_records_are_read_a_lane_at_a_time():
    store = cpu_store()
    rows = filled(store)
    assert "a lane at a time" not in str(accumulate.explain(rows))
    store.pin_layout(Elements.v, "aos")
    assert "Elements.v is read a lane at a time" in str(accumulate.explain(rows))
    expected = store[Elements.v].cumsum(axis=1)
    accumulate(rows)
    np.testing.assert_array_equal(store[Elements.v], expected)


class Seeds(Relation):
    x: Field[Seeds, Float32]


@kernel
def halve(s):
    x = Float32(row_id(s)) + 0.1
    while x > 1:
        x *= 0.7
    s.x = x
    total.value += 1 / x


def test_rows_of_uneven_cost_are_dealt_to_threads_in_turn(monkeypatch):
    from relalg.backends.cpu.runtime import balance

    found, deal = [], balance._round_robin
    monkeypatch.setattr(balance, "_round_robin", lambda *x: found.append(deal(*x)) or found[-1])
    store, oracle = cpu_store(), eager_store("python")
    for each in store, oracle:
        halve(each.add(Seeds, 200))
    np.testing.assert_array_equal(store[Seeds.x], oracle[Seeds.x])
    assert found[0].rows.blocks[: found[0].shares[1]].tolist() == [0, 3, 6, 9, 12]


@pytest.mark.slow
def test_an_exported_library_computes_the_same(tmp_path):
    example = cpu_store()
    module = export.Module("loops", example)
    module.kernel("halve", halve, seeds := example.add(Seeds, 9001))
    module.kernel("triple", triple, rows := filled(example))
    module.name(total=total)
    sizes = {"Seeds": 9001, "Nodes": 5, "Elements": ROWS}
    store = export.load(module.write(tmp_path)).store(sizes, threads=3)
    for name in "Nodes.m", "Elements.a", "Elements.node":
        relation, field = name.split(".")
        store[name] = example[getattr(globals()[relation], field)]
    halve(seeds), triple(rows), store.run("halve"), store.run("triple")
    np.testing.assert_array_equal(store["Seeds.x"], example[Seeds.x])
    np.testing.assert_array_equal(store["Elements.c"], example[Elements.c])
    assert store["total"] == example[total]


@kernel
def chained(e):
    """Each turn of the outer loop needs the sum of the last."""
    v = e.v
    for j in range(1, 20):
        for k in range(70):
            v[j] = max(v[j], v[j - 1] + e.a[k % N, 0] - 4)
    e.v = v


@kernel
def transposed(e):
    """The new value is made from the old."""
    c = Square(0)
    for i in range(N):
        for j in range(N):
            c[i, j] = e.c[j, i]
    e.c = c


@kernel
def abandoned(e):
    """Some rows never assign what they have built."""
    c = Square(0)
    for i in range(N):
        for j in range(N):
            c[i, j] = e.v[i + j]
    if c[e.k % N, 0] < 0:
        return
    e.c = c


@kernel
def compacted(e):
    """The count is used only under a branch, but lasts from one turn to the next."""
    count = 0
    for k in range(70):
        if e.v[k] > 0:
            e.y += count
            count += 1


@pytest.mark.parametrize(
    "step", [chained, transposed, abandoned, compacted], ids=lambda x: x.__name__
)
def test_what_looks_like_a_faster_form_but_is_not(step):
    stores = cpu_store(), eager_store("python")
    for store in stores:
        step(filled(store).where(np.arange(ROWS) < 3))
    for field in Elements.y, Elements.v, Elements.c:
        np.testing.assert_array_equal(*(store[field] for store in stores))


@kernel
def scored(e):
    for k in range(70):
        step = 2 if e.v[k - 1] > 0 else -1
        far = 2**40 if e.v[k] > 3 else step
        e.k += step + far % 7


def test_small_choices_take_32_bits_and_an_index_from_the_end_needs_no_check(monkeypatch):
    nodes = prepared(monkeypatch, scored)
    kinds = {
        x.args[0].value: str(x.variable.type)
        for x in nodes
        if isinstance(x, ir.Assign) and isinstance(x.args[0], ir.Const)
    }
    assert (kinds[-1], kinds[2**40]) == ("Int32", "Int64")
    assert not any(isinstance(x, ir.Fail) for x in nodes)
    rows = filled(store := cpu_store())
    v, k = store[Elements.v], store[Elements.k].copy()
    step = np.where(np.roll(v, 1, axis=1) > 0, 2, -1)
    scored(rows)
    np.testing.assert_array_equal(
        store[Elements.k], k + (step + np.where(v > 3, 2**40, step) % 7).sum(1)
    )


class Starts(Relation):
    n: Field[Starts, Int32]


@kernel
def collatz(s: Row[Starts]) -> None:
    n, s.n = s.n, 0
    while n > 1:
        n = 3 * n + 1 if n & 1 else n >> 1
        s.n += 1
    total.value += Float32(s.n)


@pytest.mark.parametrize(("width", "lanes"), [(4, 8), (8, 16), (16, 16)])
def test_an_iteration_on_a_few_numbers_takes_two_registers_of_lanes(width, lanes):
    results = []
    for store in eager_store("python"), cpu_store(width):
        rows = store.add(Starts, ROWS)
        store[Starts.n] = np.arange(ROWS)
        collatz(rows)
        results.append((store[Starts.n].tolist(), store[total]))
    assert results[0] == results[1]
    assert f"{lanes} lanes" in collatz.explain(rows)
