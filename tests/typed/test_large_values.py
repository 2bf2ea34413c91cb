"""Large values and computed indices: their code stays small, and they remain values."""

import math
from typing import Literal

import numpy as np
import pytest

from relalg import (
    Array,
    EffectError,
    Field,
    Float32,
    Float64,
    Global,
    Graph,
    Int32,
    KernelError,
    Mat,
    Relation,
    Row,
    StagingError,
    Store,
    Struct,
    Var,
    Vec,
    Vec3f,
    ddot,
    det,
    diag,
    dot,
    eigh,
    inv,
    isfinite,
    isnan,
    join,
    kernel,
    length,
    loop_while,
    mix,
    norm,
    outer,
    polar,
    select,
    solve,
    sqrt,
    svd,
    trace,
)
from relalg.staging import ir, stage
from relalg.staging.source import NOWHERE

N, ROWS = 30, 5
Square, Line = Mat[Literal[N], Literal[N], Float32], Vec[Literal[N], Float32]
Long = Vec[Literal[300], Float32]
TABLE = np.random.default_rng(0).integers(-3, 4, (N, N, 3)).astype(float)


class Hit(Struct):
    at: Vec3f
    count: Int32


class Elements(Relation):
    i: "Field[Elements, Int32]"
    x: "Field[Elements, Float32]"
    a: "Field[Elements, Square]"
    b: "Field[Elements, Square]"
    v: "Field[Elements, Line]"
    long: "Field[Elements, Long]"
    hits: "Field[Elements, Array[Literal[50], Hit]]"
    next: "Field[Elements, Row[Elements]]"
    near: "Field[Elements, Array[Literal[40], Row[Elements]]]"
    maybe: "Field[Elements, Array[Literal[40], Row[Elements] | None]]"


counts, weights = Global(Array[Literal[4096], Int32]), Global(Square)


def filled(store):
    rows, rng = store.add(Elements, ROWS), np.random.default_rng(1)
    for field in Elements.x, Elements.a, Elements.b, Elements.v, Elements.long:
        store[field] = rng.integers(-4, 5, store[field].shape)
    store[Elements.i], store[Elements.next] = rng.integers(N, size=ROWS), rng.permutation(ROWS)
    store[Elements.near] = rng.integers(ROWS, size=(ROWS, 40))
    store[Elements.maybe] = rng.integers(-1, ROWS, size=(ROWS, 40))
    return rows


def nodes_of(function):
    staged = stage.stage("test", function, Elements.__table__, lambda _: ([], {}), lambda t: t)
    return list(ir.walk(staged.program.body))


def arrays_of(function):
    return {node.array for node in nodes_of(function) if isinstance(node, ir.StoreElement)}


def reads_a_field(e):
    e.x = e.a[e.i, e.i - 1] + e.hits[e.i].at.y + e.near[e.i].i + weights.value[e.i, 2]


def writes_a_field(e):
    e.a[e.i, 3] += e.x
    e.hits[e.i].at.z = 1


def reduces(e):
    counts.value[e.i] += 1
    e.next.a[e.i, e.i] -= e.x
    e.near[e.i].hits[e.i].at += Vec3f(e.x)


def reduces_it_all(e):
    e.next.a += outer(e.v, e.v) * e.x
    weights.value += e.b.T


def by_component(e):
    e.a = 2 * e.a - abs(e.b.T).astype(Float64).astype(Float32)
    e.long = sqrt(e.long * e.long + e.x)


def fills(e):
    e.a, e.long = Square(e.x), 0
    e.b = Square.identity()


def sums(e):
    v = e.long
    e.x = dot(v, v) + length(v) + sum(v) + max(v) + isnan(e.a) + isfinite(v) + (e.a == e.b)


def lines(e):
    e.x = dot(e.a.row(e.i), e.a.column(e.i))


IN_PLACE = [reads_a_field, writes_a_field, reduces, reduces_it_all, by_component, fills, lines]


def slices(e):
    e.long = Long(e.long[100:], e.long[:99], e.x)
    e.a[:10, 5:15] = e.b[e.i - 1, 0] * e.b[10:20, ::3]


def masks(e):
    v = e.long
    e.long = select((v > 0) & ~(v > e.x), mix(v, 1, e.x), 0)
    e.x = (e.a < e.b).any() + all(v < 1)


def diagonals(e):
    e.a = diag(diag(e.b))
    e.x = ddot(e.a, e.b) + norm(e.b)


def writes_blocks(e):
    e.a[:10, 5:15] = e.x
    e.next.b[e.i : e.i + 12, :12] += outer(e.v[:12], e.v[12:24])
    e.long[e.i : e.i + 3] *= 2


def test_blocks_are_written_in_place():
    assert len(nodes_of(writes_blocks)) < 150
    assert all(array.length <= N for array in arrays_of(writes_blocks))  # the operands of outer


def test_a_loop_over_blocks_is_not_unrolled():
    def fill(e):
        k = Square(0)
        for i in range(15):
            for j in range(15):
                k[2 * i : 2 * i + 2, 2 * j + 1] = e.x
        e.a = k

    assert len(nodes_of(fill)) < 2 * 15 * 15


@pytest.mark.parametrize("function", [*IN_PLACE, sums, slices, masks, diagonals])
def test_code_does_not_grow_with_the_value(function):
    assert len(nodes_of(function)) < (250 if function is lines else 120)


@pytest.mark.parametrize("function", [f for f in IN_PLACE if f is not reduces_it_all])
def test_fields_are_used_in_place(function):
    assert not arrays_of(function)


@pytest.mark.parametrize(
    "function", [det, inv, eigh, svd, polar, lambda m: m @ m, lambda m: solve(m, m.T)]
)
def test_linear_algebra_is_loops(function):
    def apply(e):
        found = function(e.a)
        found = found[-1] if isinstance(found, tuple) else found
        e.x = trace(found) if isinstance(found, Mat) else found

    assert len(nodes_of(apply)) < 500


def test_updates_happen_in_place_across_branches_loops_and_calls():
    def bumped(m, i, j):
        if m[j, i] > 3:
            return m
        m[i, j] += 1
        return m

    def assemble(e):
        m = Square(0)
        for i in range(N):
            for j in range(e.i):
                if e.v[j] < 0:
                    continue
                m = bumped(m, i, j)
                if m[0, j] > e.x:
                    break
            m += outer(e.v, e.v) * i
        e.a = m

    (matrix,) = (array for array in arrays_of(assemble) if array.length == N * N)
    stores = [n for n in nodes_of(assemble) if isinstance(n, ir.StoreElement)]
    assert sum(store.array.length == matrix.length for store in stores) == 3  # so no copy


def test_a_list_becomes_one_array_outside_the_loops():
    def pairs(e):
        g = [Vec3f(e.x * k, e.x + k, e.x - k) for k in range(N)]
        rows = [[e.x * k + j for j in range(9)] for k in range(9)]
        for a in range(N):
            for b in range(e.i):
                e.a[a, b] = dot(g[a], g[b]) * TABLE[a, b, 1] + rows[a % 9][b % 9] * TABLE[a][b, 2]

    nodes = nodes_of(pairs)
    inside = list(ir.walk(next(n for n in nodes if isinstance(n, ir.For)).blocks[0]))
    assert sorted(array.length for array in arrays_of(pairs)) == [N, N, N, 81]
    assert not any(isinstance(node, ir.StoreElement) for node in inside)
    assert len(inside) < 120


def launched(store, function):
    rows = filled(store)
    names = "i", "x", "a", "b", "v", "near"
    before = {name: np.array(store[getattr(Elements, name)]) for name in names}
    kernel(function)(rows)
    return before


@pytest.mark.slow("python")
def test_a_value_that_was_read_stays_as_it_was(store):
    def transposes(e):
        old, line = e.a, e.a.row(e.i)
        for i in range(N):
            for j in range(N):
                e.a[i, j] = old[j, i]
        e.v = line
        e.b = e.b.T
        copy = old
        old[e.i, 0] = 99
        e.x = copy[e.i, 0] + old[e.i, 0] + old[0, 1]

    was, every = launched(store, transposes), np.arange(ROWS)
    assert np.array_equal(store[Elements.a], was["a"].mT)
    assert np.array_equal(store[Elements.b], was["b"].mT)
    assert np.array_equal(store[Elements.v], was["a"][every, was["i"]])
    changed = was["a"][every, was["i"], 0] + 99
    assert np.array_equal(store[Elements.x], changed + was["a"][:, 0, 1])


@pytest.mark.slow("python")
def test_a_value_is_not_overwritten_while_its_other_entries_are_read(store):
    def mirrors(e):
        m = e.a
        for _ in range(e.i % 3):
            m = m.T * 2 - m
        e.b = m

    was = launched(store, mirrors)
    for turn in range(2):
        goes_on = (was["i"] % 3 > turn)[:, None, None]
        was["a"] = np.where(goes_on, was["a"].mT * 2 - was["a"], was["a"])
    assert np.array_equal(store[Elements.b], was["a"])


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("n", "k", "m"), [(7, 7, 7), (2, 70, 2), (13, 5, 9), (1, 17, 17), (9, 33, 1)]
)
@pytest.mark.parametrize("scalar", [Float32, Float64])
def test_products_of_any_shape(compute, n, k, m, scalar):
    a, b = (np.random.default_rng(n).integers(-9, 9, (3, *shape)) for shape in [(n, k), (k, m)])
    found = compute(
        lambda a, b: (a @ b, a @ b.column(0)),
        (Mat[n, m, scalar], Vec[n, scalar]),
        (Mat[n, k, scalar], a),
        (Mat[k, m, scalar], b),
    )
    assert np.array_equal(found[0], a @ b)
    assert np.array_equal(found[1], (a @ b)[..., 0])


@pytest.mark.slow
def test_loops_add_in_the_order_of_the_unrolled_code(monkeypatch):
    kind, rng = Mat[7, 7, Float32], np.random.default_rng(0)

    def results(**options):
        class Cases(Relation):
            m: "Field[Cases, kind]"
            found: "Field[Cases, tuple[kind, kind, kind, kind, kind, Float32]]"

        def work(c):
            c.found = c.m @ c.m, inv(c.m), svd(c.m)[0], eigh(c.m)[1], polar(c.m)[1], det(c.m)

        store, hints = Store("python"), stage.Hints(**options)
        rows = store.add(Cases, len(data))
        store[Cases.m] = data
        with monkeypatch.context() as patch:
            patch.setattr(stage, "Hints", lambda: hints)
            kernel(work)(rows)
        return store[Cases.found].tobytes()

    data = rng.standard_normal((2, 7, 7))
    assert results() == results(plain=(NOWHERE, "the test asks"))


@pytest.mark.sampled
def test_keys_at_computed_indices(store):
    def follows(e):
        stack = Array[Literal[40], Row[Elements] | None](None)
        for k in range(e.i):
            stack[k] = e.near[k] if k % 2 else e.maybe[k]
        total = Float32(0)
        for k in range(40):
            if (other := stack[k]) is not None:
                total += other.x
        if e.maybe[3] is not None:
            total += e.maybe[3].x
        e.v[0] = total

    was = launched(store, follows)
    keys = np.where(np.arange(40) % 2, was["near"], maybe := np.array(store[Elements.maybe]))
    keys = np.c_[np.where(np.arange(40) < was["i"][:, None], keys, -1), maybe[:, 3]]
    assert np.array_equal(store[Elements.v][:, 0], (was["x"][keys] * (keys >= 0)).sum(1))


@pytest.mark.slow("python")
def test_a_var_holds_a_large_value(store):
    def powers(e):
        m, k = Var(Square(0)), Var(Int32(0))
        with loop_while(lambda: k.value < e.i):
            m.value += e.a
            k.value += 1
        e.b = m.value

    was = launched(store, powers)
    assert np.array_equal(store[Elements.b], was["a"] * was["i"][:, None, None])


@pytest.mark.sampled
@pytest.mark.parametrize(
    "function", [lambda e: e.a[e.i, e.i + N], lambda e: e.hits[-51 - e.i].at.x]
)
def test_an_index_out_of_range_stops_the_launch(store, function):
    def reads(e):
        e.x = function(e)

    with pytest.raises(KernelError, match="out of range for length"):
        launched(store, reads)


def test_a_fault_in_an_entry_that_is_never_used_stops_the_launch():
    def divides(e):
        e.i = (7 // e.long.astype(Int32))[0]

    with pytest.raises(KernelError, match="division by zero"):
        launched(Store("python"), divides)


def test_races_are_found_at_computed_indices():
    def writes(e):
        e.next.v[e.i] = 1

    def moves(e):
        e.next.v[e.i] = e.next.v[e.i - 1] + 1

    for function in writes, moves:
        with pytest.raises(EffectError, match=r"races on Elements\.v"):
            nodes_of(function)


@pytest.mark.sampled
def test_a_small_value_is_reduced_at_a_computed_index_in_any_spelling(store):
    most, sums = Global(Vec3f, -9), Global(Array[Literal[3], Vec3f])

    def reduce(e):
        most.value[e.i % 3] = max(most.value[e.i % 3], e.x)
        sums.value[e.i % 3][e.i % 2] += e.x

    was, expected = launched(store, reduce), (np.full(3, -9.0), np.zeros((3, 3)))
    np.maximum.at(expected[0], was["i"] % 3, was["x"])
    np.add.at(expected[1], (was["i"] % 3, was["i"] % 2), was["x"])
    assert np.array_equal(store[most], expected[0])
    assert np.array_equal(store[sums], expected[1])


def test_a_constant_part_can_still_be_used_in_python():
    def picks(e):
        v = Long(2)
        v[1] = e.x
        e.x = {4.0: e.x + 1}[float((v + v)[0])]

    store = Store("python")
    assert np.array_equal(launched(store, picks)["x"] + 1, store[Elements.x])


def test_explain_says_why_values_are_in_scalars():
    @kernel
    def picks(e: Row[Elements]) -> None:
        v = Long(2)
        v[1] = e.x
        e.long *= float((v + v)[0])

    report = " ".join(picks.explain(filled(Store("python"))).split())
    assert "values are held in scalars" in report
    assert "cannot become a Python value" in report


def test_a_single_precision_loop_has_no_64_bit_arithmetic():
    def integrates(e):
        for q in range(N):
            for a in range(3, N, 2):
                e.a[q, a] += TABLE[q, a, 0] * TABLE[a, q, 1] * math.cos(q / 7) * e.x * e.v[a - 1]
        for k in range(e.i):
            e.v[k] = TABLE[k, 0, 2] * e.x

    nodes = nodes_of(integrates)
    assert sum(isinstance(node, ir.For) for node in nodes) >= 2
    assert all(node.type.bits <= 32 for node in nodes if isinstance(node, ir.Op | ir.Lookup))
    store = Store("python")
    was = launched(store, integrates)
    factors = TABLE[..., 0] * TABLE[..., 1].T * np.cos(np.arange(N) / 7)[:, None]
    was["a"][..., 3::2] += factors[:, 3::2] * was["x"][:, None, None] * was["v"][:, None, 2:-1:2]
    np.testing.assert_allclose(store[Elements.a], was["a"], 1e-5, 1e-5)


@pytest.mark.slow("python")
def test_a_graph_with_large_values_in_its_kernels_and_scalar_steps(store):
    @kernel
    def gather(e: Row[Elements]) -> None:
        weights.value += e.a

    @kernel
    def apply(e: Row[Elements]) -> None:
        e.b = weights.value @ e.b

    @kernel
    def mark(e: Row[Elements]) -> None:
        e.b[e.i, 1] += e.b[0, e.i]

    def square():
        weights.value = weights.value.T - weights.value
        for k in range(N):
            weights.value[k, 0] += weights.value[0, k]

    rows, graph = filled(store), Graph(store)
    a, b, i = (np.array(store[field]) for field in (Elements.a, Elements.b, Elements.i))
    graph.call(gather, rows)
    graph.scalar(square)
    graph.call(apply, rows)
    graph.call(mark, rows)
    graph.run()
    total = a.sum(0).T - a.sum(0)
    total[:, 0] += total[0]
    b, every = total @ b, np.arange(ROWS)
    b[every, i, 1] += b[every, 0, i]
    assert np.array_equal(store[Elements.b], b)


@pytest.mark.slow
def test_a_join_with_large_values(store, device):
    name = "v" if device == "wgpu" else "long"  # a join has code for each slot that it loads

    @join
    def compare(p: Row[Elements], q: Row[Elements]) -> None:
        apart = getattr(p, name) - getattr(q, name)
        apart[q.i] = 0
        counts.value[Int32(dot(apart, apart)) % 4096] += 1
        p.x += apart[p.i] + q.v[p.i]

    rows = filled(store)
    long, v, i, x = (np.array(store[getattr(Elements, x)]) for x in (name, "v", "i", "x"))
    compare(rows, rows)
    apart, every = long[:, None] - long, np.arange(ROWS)
    apart[:, every, i] = 0
    bins = (apart**2).sum(2).astype(int)[np.triu_indices(ROWS)] % 4096
    assert np.array_equal(store[counts], np.bincount(bins, minlength=4096))
    assert np.array_equal(store[Elements.x], x + np.triu(apart[every, :, i] + v[:, i].T).sum(1))


def test_a_misspelling_is_reported_without_unrolling_anything(monkeypatch):
    def misspelt(e):
        for k in range(300):
            e.long[k] += 1
        e.x = e.lnog[0]

    monkeypatch.setattr(stage, "_blame_a_range", None)
    with pytest.raises(StagingError, match="Did you mean 'long'"):
        nodes_of(misspelt)
