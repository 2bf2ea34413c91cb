"""Sparse grids: activity, memory, checkpoints, other features, and what is refused."""

from __future__ import annotations

import itertools
import tracemalloc

import numpy as np
import pytest
from support import checkpoints
from support.devices import eager_store, waiting_store

from relalg import (
    Box3,
    DataError,
    DeviceError,
    EffectError,
    Field,
    Float32,
    Global,
    Graph,
    Grid2,
    Grid3,
    Int32,
    KernelError,
    Neighbours,
    Query,
    Relation,
    Row,
    SchemaError,
    StagingError,
    Store,
    Tree,
    Vec3f,
    Vec3i,
    Worklist,
    activate,
    emit,
    floor,
    index,
    is_active,
    join,
    kernel,
    length,
    locate,
    operation,
    row_id,
    sweep,
)
from relalg.export import Module
from relalg.storage import sparse
from relalg.typed.relations import table_of

HUGE = (4096, 4096, 4096)


class Cells(Grid3, sparse=True):
    mass: Field[Cells, Float32]
    next: Field[Cells, Float32]


class Plane(Grid2, periodic=True, sparse=True):
    count: Field[Plane, Int32]


class Points(Relation):
    pos: Field[Points, Vec3f]
    seen: Field[Points, Float32]


class Found(Relation):
    at: Field[Found, Vec3i]


@kernel
def deposit(p: Row[Points]) -> None:
    p.seen += 1
    for offset in itertools.product(range(2), repeat=3):
        locate(Cells, floor(p.pos).astype(Int32) + Vec3i(*offset)).mass += p.pos.x / 7


@kernel
def smooth(c: Row[Cells]) -> None:
    c.next = c.mass + c(1, 0, 0).mass + c(0, 0, -1).mass


def with_points(store, positions):
    cells, points = store.add(Cells, HUGE), store.add(Points, len(positions))
    store[Points.pos] = positions
    return store, cells, points


def with_cells(store, coordinates):
    cells = store.add(Cells, HUGE)
    store.activate(Cells, coordinates)
    return store, cells


def test_rows_are_the_active_cells_in_ascending_coordinates(device):
    given = np.random.default_rng(0).integers(0, 4096, (40, 3)) // [1, 1000, 2000]
    store, cells = with_cells(Store(device), given[:20])
    store[Cells.mass] = 1
    store.activate(Cells, given[::-1])

    @kernel
    def number(c: Row[Cells]) -> None:
        c.next = Float32(row_id(c) + 100 * row_id(c(0, 9, 9)))

    number(cells)
    want = np.unique(given, axis=0)
    np.testing.assert_array_equal(store.coordinates(cells), want)
    np.testing.assert_array_equal(store[Cells.next], np.arange(len(want)) - 100)
    is_old = (want[:, None] == given[:20]).all(axis=2).any(axis=1)
    np.testing.assert_array_equal(store[Cells.mass], is_old)


def test_a_fill_leaves_inactive_cells_at_zero_and_so_does_a_deletion(device):
    store, cells = with_cells(Store(device), [[5, 5, 5], [6, 5, 5], [5, 5, 4]])
    smooth(cells)
    store[Cells.mass] = 1
    smooth(cells)
    assert store[Cells.next].tolist() == [1, 3, 1]
    store.swap(Cells.mass, Cells.next)
    store.delete(cells.where(lambda c: index(c).x == 6))
    smooth(cells)
    store.copy(Cells.next, Cells.mass)
    store.activate(Cells, [6, 5, 5])
    assert store[Cells.mass].tolist() == [1, 4, 0]


def test_subsets_and_rows_keep_to_their_cells():
    store, cells = with_cells(Store(), [[9, 9, 9], [900, 9, 9], [2000, 9, 9]])
    far, last = cells.where(lambda c: index(c).x > 100), cells[-1]
    store.delete(cells - far)
    store.activate(Cells, [[1000, 0, 0], [1, 1, 1]])

    @kernel
    def measure(c: Row[Cells], to: Row[Cells]) -> None:
        c.mass = Float32(index(to).x - index(c).x + 1)

    measure(far, last)
    assert store[Cells.mass].tolist() == [0, 1101, 0, 1]
    assert (last.mass, last(0, 1, 0).mass, index(last(0, 1, 0)).y) == (1, 0, 10)
    assert is_active(last)
    assert not is_active(last(0, 1, 0))
    store.delete(cells)
    with pytest.raises(DataError, match="dates from before rows of Cells were deleted"):
        smooth(far)
    with pytest.raises(DataError, match=r"the cell \(2000, 9, 9\) of Cells is not active"):
        measure(cells, last)


def test_a_graph_follows_the_cells_that_come_and_go(device):
    store, total = Store(device), Global(Int32)
    plane = store.add(Plane, (2**30, 2**30))
    store.activate(Plane, [[-1, 3]])

    @kernel
    def grow(c: Row[Plane]) -> None:
        activate(c(5, 0))

    @kernel
    def age(c: Row[Plane]) -> None:
        c.count += 1
        total.value += 1

    graph = Graph(store)
    with graph.repeat(4):
        graph.call(grow, plane)
        graph.call(age, plane)
    graph.run()
    assert store.coordinates(plane)[:, 0].tolist() == [4, 9, 14, 19, 2**30 - 1]
    assert store[Plane.count].tolist() == [4, 3, 2, 1, 4]
    store.delete(plane.where(lambda c: c.count > 1))
    graph.run()
    assert store[Plane.count].tolist() == [5, 4, 3, 2, 1]
    assert store[total] == 28


def test_a_subset_in_a_graph_keeps_to_its_cells_as_earlier_ones_come():
    store, cells = with_cells(Store(), [[50, 5, 5], [60, 5, 5]])

    @kernel
    def grow(c: Row[Cells]) -> None:
        c.mass += 1
        activate(c(-Int32(c.mass), 0, 0))

    graph = Graph(store)
    with graph.repeat(3):
        graph.call(grow, cells.where(cells.ids() == 1))
    graph.run()
    assert store.coordinates(cells)[:, 0].tolist() == [50, 57, 58, 59, 60]
    assert store[Cells.mass].tolist() == [0, 0, 0, 0, 3]


def test_a_kernel_over_cells_emits_and_searches(device):
    positions = np.random.default_rng(1).uniform(10, 16, (9, 3)).astype(np.float32)
    store, cells, points = with_points(Store(device), positions)
    store.add(Found)
    near = Neighbours(points, lambda p: p.pos, 1.5)

    @kernel
    def count(c: Row[Cells]) -> None:
        c.next = Float32(sum(1 for _ in near.around(index(c).astype(Float32))))

    @kernel
    def crowded(c: Row[Cells]) -> None:
        if c.next > 0 and not is_active(c(1, 0, 0)):
            emit(Found).at = index(c(1, 0, 0))

    graph = Graph(store)
    graph.call(count, cells)
    graph.call(crowded, cells)
    for shift in 0, 3:
        store[Points.pos] = positions + shift
        deposit(points)
        graph.run()
        at = store.coordinates(cells)
        want = (np.linalg.norm(at[:, None] - store[Points.pos], axis=2) < 1.5).sum(axis=1)
        np.testing.assert_array_equal(store[Cells.next], want)
        beyond = [x for x in (at[want > 0] + [1, 0, 0]).tolist() if x not in at.tolist()]
        assert store[Found.at].tolist() == beyond


@pytest.mark.sampled
@pytest.mark.parametrize("search", ["neighbours", "tree", "query", "set"])
def test_a_loop_whose_lanes_are_other_rows_reads_a_cells_neighbours(device, search):
    rng = np.random.default_rng(3)
    store, cells, points = with_points(eager_store(device), rng.uniform(8, 12, (40, 3)))
    store.activate(Cells, rng.integers(8, 13, (30, 3)))
    store[Cells.mass] = rng.integers(1, 9, len(cells))
    near = Neighbours(points, lambda p: p.pos, 50)
    tree = Tree(points, lambda p: Box3.around(p.pos))
    store[owner := Field(Points, Row[Points])] = 0

    @kernel
    def add_up(c: Row[Cells], first: Row[Points]) -> None:
        def term(p: Row[Points]) -> Float32:
            return (c(0, 1, -1).mass + Float32(is_active(c(1, 0, 0)))) * p.pos.x + 99

        at = index(c).astype(Float32)
        if search == "tree":
            c.next = tree.nearest(at, term)[1]
        elif search == "neighbours":
            c.next = sum(term(p) for p, _ in near.around(at))
        else:
            c.next = sum(term(p) for p in (points if search == "set" else owner.inverse(first)))

    add_up(cells, points[0])
    mass = dict(zip(map(tuple, store.coordinates(cells).tolist()), store[Cells.mass], strict=True))
    factors = [mass.get((x, y + 1, z - 1), 0) + ((x + 1, y, z) in mass) for x, y, z in mass]
    terms = np.outer(factors, store[Points.pos][:, 0]) + 99
    want = terms.min(axis=1) if search == "tree" else terms.sum(axis=1)
    np.testing.assert_allclose(store[Cells.next], want, rtol=1e-5)


def test_a_worklists_kernel_loops_over_cells_and_deposits_at_the_nearest_point(device):
    store, cells, points = with_points(Store(device), [[9, 0, 0], [0, 80, 0], [0, 0, 700]])
    store.activate(Cells, [[0, 0, 600], [0, 70, 0]])
    front, tree = (
        Worklist(points.where(points.ids() < 2)),
        Tree(points, lambda p: Box3.around(p.pos)),
    )

    @kernel
    def pull(p: Row[Points]) -> None:
        last = None
        for c in cells:
            at = index(c).astype(Float32)
            found, _ = tree.nearest(at, lambda q, at=at: length(q.pos - at))
            if found is not None:
                locate(Cells, found.pos.astype(Int32)).mass += p.pos.x + 1
                last = c(0, 0, 1) if p.pos.x > 0 else c
        if last is not None and last in cells:
            p.seen = Float32(len(cells))
            front.add(p)

    pull(front)
    front.advance()
    assert store.coordinates(cells).tolist() == [[0, 0, 600], [0, 0, 700], [0, 70, 0], [0, 80, 0]]
    assert store[Cells.mass].tolist() == [0, 11, 0, 11]
    assert (store[Points.seen].tolist(), front.ids().tolist()) == ([0, 2, 0], [1])


def test_a_cell_that_is_found_from_a_querys_sum_is_activated(device):
    class Owners(Relation):
        parts: Query[Owners, Parts] = Query(lambda part: part.owner)

    class Parts(Relation):
        owner: Field[Parts, Row[Owners]]
        size: Field[Parts, Float32]

    store = eager_store(device)
    cells, owners = store.add(Cells, HUGE), store.add(Owners, 2)
    store.add(Parts, 50)
    store[Parts.owner], store[Parts.size] = np.arange(50) // 40, 2.5

    @kernel
    def weigh(o: Row[Owners]) -> None:
        total = sum(part.size for part in o.parts)
        locate(Cells, Vec3i(Int32(total), 0, 0)).mass += total

    weigh(owners)
    assert store.coordinates(cells)[:, 0].tolist() == store[Cells.mass].tolist() == [25, 100]


def test_a_launch_that_fails_leaves_inactive_cells_at_zero(device):
    store, cells, points = with_points(waiting_store(device), [[1, 1, 1], [9, 9, 9], [2, 1, 1]])

    @kernel
    def checked(p: Row[Points]) -> None:
        assert p.pos.x < 5
        locate(Cells, p.pos.astype(Int32)).mass += 1

    with pytest.raises(KernelError, match="row 1 of Points"):
        checked(points)
    assert store.coordinates(cells).tolist() == [[1, 1, 1], [2, 1, 1]]


def test_a_graph_that_meets_an_unset_key_takes_back_its_cells():
    store, cells, points = with_points(Store(), [[1, 1, 1]])
    other = Field(Points, Row[Points])
    deposit(points)
    before = store.coordinates(cells), store[Cells.mass]
    store[Points.pos] = [1, 1, 3]

    @kernel
    def follow(p: Row[Points]) -> None:
        p.seen = other[p].pos.x

    graph = Graph(store)
    graph.call(deposit, points)
    graph.call(follow, points)
    with pytest.raises(DataError, match="never loaded"):
        graph.run()
    np.testing.assert_array_equal(store.coordinates(cells), before[0])
    np.testing.assert_array_equal(store[Cells.mass], before[1])


def test_a_bound_stencil_follows_new_blocks_and_finds_the_walls(device):
    store, cells = with_cells(Store(device), [[4, 4, 4]])
    for new, want in ([4, 4, 3], [1, 2]), ([4, 4, 0], [2, 1, 2]), ([3, 4, 3], [2, 2, 1, 2]):
        smooth(cells)
        store.activate(Cells, new)
        store[Cells.mass] = 1
        smooth(cells)
        assert store[Cells.next].tolist() == want


def test_positions_that_are_not_finite_go_where_a_dense_grid_has_them(device):
    store, cells, points = with_points(Store(device), [[0, np.nan, np.inf], [0, -np.inf, 1e30]])
    deposit(points)
    assert store.coordinates(cells).max() == 4095
    assert 0 < len(cells) <= 16


@pytest.mark.devices("cpu")
def test_memory_follows_the_blocks(device):
    box = np.indices((100, 100, 100)).reshape(3, -1).T + 2000
    tracemalloc.start()
    try:
        store, cells = with_cells(Store(device), box)
        store[Cells.mass] = store[Cells.next] = 1
        full = tracemalloc.get_traced_memory()[0]
        store.delete(cells.where(np.arange(10**6) >= 10**5))
        tenth = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert 8e6 < full < 12e6
    assert tenth < 2e6
    assert store[Cells.mass].sum() == 10**5


@pytest.mark.parametrize("fault", ["little", "refused"])
def test_a_grid_that_outgrows_memory_is_refused_and_nothing_is_lost(device, fault, monkeypatch):
    store, cells, points = with_points(Store(device), np.full((60, 3), 7.0))
    deposit(points)
    before = store.coordinates(cells), store[Cells.mass], store[Points.seen]
    store[Points.pos] = stray = np.random.default_rng(0).uniform(0, 4096, (60, 3))

    def refuse(*_):
        raise DeviceError("no memory")

    with monkeypatch.context() as patch:
        if fault == "little":
            patch.setattr(sparse, "_SURELY_FREE", 0)
            patch.setattr(sparse, "free_memory", lambda: 20_000)
        else:
            patch.setattr(sparse.SparseRows, "_moved", refuse)
        for grow in lambda: deposit(points), lambda: store.activate(Cells, stray.astype(int)):
            with pytest.raises(DataError, match=r"Cells would grow to \d+ blocks of 4 x 4 x 4"):
                grow()
    after = store.coordinates(cells), store[Cells.mass], store[Points.seen]
    for old, new in zip(before, after, strict=True):
        np.testing.assert_array_equal(old, new)
    deposit(points)
    assert len(cells) == 8 * 61


def test_a_resumed_run_gives_the_same_bits(device, tmp_path):
    rng, total = np.random.default_rng(2), Global(Float32)
    store, _, _ = with_points(eager_store(device), rng.uniform(40, 60, (10, 3)))

    @kernel
    def add_up(c: Row[Cells]) -> None:
        total.value += c.next

    def step(store):
        store[Points.pos] = store[Points.pos] - 3.3
        deposit(store.all(Points))
        smooth(store.all(Cells))
        add_up(store.all(Cells))
        return store.coordinates(store.all(Cells)), store[Cells.next], store[total]

    step(store), step(store)
    store.save(tmp_path / "saved")
    want = step(store)
    for resumed in eager_store(device), store:
        resumed.load(tmp_path / "saved", Cells, Points, total)
        for ours, theirs in zip(step(resumed), want, strict=True):
            np.testing.assert_allclose(
                ours, theirs, rtol=0 if device in ("cpu", "python") else 1e-5
            )


def test_a_checkpoint_must_fit_the_grid(tmp_path):
    store, _ = with_cells(Store(), [])
    store.save(tmp_path / "empty")
    store.activate(Cells, [[1, 2, 3]])
    store.load(tmp_path / "empty")
    assert len(store.all(Cells)) == 0
    other = Store()
    other.add(Cells, (8, 8, 8))
    with pytest.raises(DataError, match=r"has the shape \(8, 8, 8\) in the store"):
        other.load(tmp_path / "empty")
    with pytest.raises(DataError, match="Cells is a sparse grid in the checkpoint only"):
        Store().load(tmp_path / "empty", type("Cells", (Grid3,), {}))


def write_by_hand(path, relation, shape, origins, masks, values, **sparse):
    """A checkpoint as docs/checkpoints.md describes it. Such a file must open for ever."""
    names, kind = (["mass", "next"], "float32") if relation is Cells else (["count"], "int32")
    fields = [{"name": name, "type": kind} for name in names]
    fields[0] |= {"blocks": [1], "targets": []}
    table = {
        "name": relation.__name__,
        "class": "elsewhere",
        "shape": shape,
        "periodic": [relation is Plane] * len(shape),
        "sparse": {"blocks": len(masks), "block": 0} | sparse,
        "parts": [{"rows": len(values)}],
        "fields": fields,
    }
    listed = np.array(origins, "<i4").T.tobytes() + np.array(masks, "<u8").tobytes()
    blocks = [listed, np.array(values, kind).tobytes()]
    checkpoints.write(
        path, {"requires": ["sparse grids"], "tables": [table], "globals": [], "blocks": blocks}
    )
    return blocks


@pytest.mark.parametrize(
    ("field", "relation", "origins", "cells"),
    [
        (Cells.mass, Cells, [[8, 0, 4], [0, 0, 0], [8, 0, 0]], [[8, 0, 3], [8, 0, 5], [10, 1, 4]]),
        (Plane.count, Plane, [[8, 16], [0, 0], [8, 0]], [[8, 3], [8, 17], [12, 20]]),
    ],
)
def test_the_format_is_as_documented(field, relation, origins, cells, tmp_path):
    path, store, shape = tmp_path / "file", Store(), [30] * len(cells[0])
    blocks = write_by_hand(path, relation, shape, origins, [1 << 1 | 1 << 36, 0, 1 << 3], [5, 6, 7])
    store.load(path, relation)
    assert store.coordinates(store.all(relation)).tolist() == cells
    assert store[field].tolist() == [5, 6, 7]
    store.save(path)
    saved = checkpoints.read(path)
    assert (saved["requires"], saved["blocks"][:2]) == (["sparse grids"], blocks)


@pytest.mark.parametrize(
    ("x", "mask", "sparse", "why"),
    [
        (3, 1, {}, "outside"),
        (-4, 1, {}, "outside"),
        (8, 1, {}, "outside"),
        (4, 1 << 32, {}, "outside"),
        (0, 1, {}, "a block twice"),
        (4, 3, {}, "do not add up"),
        (4, 1, {"blocks": 2**40}, ""),
        (4, 1, {"blocks": -1}, ""),
        (4, 1, {"block": 2}, ""),
        (4, 1, {"block": None}, ""),
    ],
)
def test_a_damaged_list_of_blocks_is_refused(x, mask, sparse, why, tmp_path):
    path, store = tmp_path / "bad", Store()
    write_by_hand(path, Cells, [6, 6, 6], [[0, 0, 0], [x, 0, 0]], [1, mask], [5, 6], **sparse)
    cells = store.add(Cells, (6, 6, 6))
    store.activate(Cells, [5, 5, 5])
    with pytest.raises(DataError, match=f"damaged: .*{why}"):
        store.load(path)
    assert store.coordinates(cells).tolist() == [[5, 5, 5]]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ([[0, 0, 4096]], r"no cell \(0, 0, 4096\)"),
        ([[1, 1, 1], [-1, 0, 0]], r"no cell \(-1, 0, 0\)"),
        (np.array([[2**63 + 5, 0, 0]], np.uint64), "no cell"),
        ([[0.5, 0, 0]], r"integers shaped \(n, 3\), not float64"),
        ([[0, 0]], r"not int64 \(1, 2\)"),
        ([[0, 0, 0], [0]], "integers shaped"),
    ],
)
def test_bad_coordinates_activate_nothing(given, message):
    store, cells = with_cells(Store(), [])
    with pytest.raises(DataError, match=message):
        store.activate(Cells, given)
    assert len(cells) == 0


def test_what_a_sparse_grid_cannot_do_is_refused_by_name(tmp_path):
    store, cells, points = with_points(Store(), [[1, 1, 1]])
    deposit(points)

    def in_place(c: Row[Cells]) -> None:
        c.mass = c(1, 0, 0).mass

    @join
    def pairs(a: Row[Points], b: Row[Points]) -> None:
        a.seen += locate(Cells, b.pos.astype(Int32)).mass

    @operation
    def clear(c: Row[Cells]) -> None:
        c.mass = 0

    for use in (
        lambda: sweep(in_place)(cells),
        lambda: pairs(points, points),
        lambda: clear(cells[0]),
    ):
        with pytest.raises(StagingError, match="sparse grid Cells, which works only in a kernel"):
            use()
    with pytest.raises(EffectError, match=r"second field and swap\.$"):
        kernel(in_place)(cells)
    for use, message in [
        (lambda: store.borrow(Cells.mass).__enter__(), "cannot be borrowed"),
        (lambda: Worklist(cells), "sparse grid Cells cannot have a Worklist"),
        (lambda: store.append(Cells, 1), "store.activate"),
        (lambda: cells.grow([(0, 0, 1)]), "cannot follow offsets"),
        (lambda: smooth.reads(cells, Cells.mass), "cannot follow offsets"),
        (lambda: store[Field(Points, Row[Cells])], "key to the sparse grid Cells"),
        (lambda: store[Field(Cells, Row[Points])], "fields of the sparse grid Cells"),
        (lambda: store.activate(Points, []), "activate needs a sparse grid"),
        (lambda: store.coordinates(points), "coordinates needs a grid"),
        (lambda: Store().add(Cells, (2**30,) * 3), r"2\*\*62 cells"),
        (lambda: Module("m", store).write(tmp_path), "sparse grid Cells cannot be exported"),
    ]:
        with pytest.raises((DataError, SchemaError), match=message):
            use()


@pytest.mark.devices("cpu4", "cpu8", "cpu16")
def test_a_stencil_is_plain_loads_and_explain_says_when_it_is_not(device):
    store, cells = with_cells(eager_store(device), [[50, 50, 50]])
    assert "volatile" not in smooth.explain(cells, code="llvm")  # as a gather's indices are
    assert "1 blocks of 4 x 4 x 4 cells, 2% active" in smooth.explain(cells)
    assert "slow" not in smooth.explain(cells)
    store.activate(Cells, [[50, 50, 0]])
    assert "blocks at the walls of Cells" in smooth.explain(cells)


@pytest.mark.devices("cpu")
def test_rows_that_deposit_follow_the_blocks_and_resume_with_the_same_bits(device, tmp_path):
    rng = np.random.default_rng(4)
    store, cells, points = with_points(eager_store(device), rng.uniform(1, 60, (300, 3)))
    store[partner := Field(Points, Row[Points] | None)] = keys = rng.permutation(300)

    def is_sorted():
        blocks = store[Points.pos][store._context.storage.rows(table_of(Points)).order[:300]] // 4
        return blocks.tolist() == sorted(blocks.tolist())

    def run(store, moves):
        for positions in moves:
            store.delete(store.all(Cells))
            store[Points.pos] = positions
            deposit(store.all(Points))
        return store[Cells.mass], store._context.storage.rows(table_of(Points)).order

    deposit(points)
    assert is_sorted()
    moved = rng.uniform(1, 60, (300, 3)).astype(np.float32)
    run(store, [moved])
    assert not is_sorted()  # that has not paid yet
    store.save(tmp_path / "saved")
    want = run(store, [moved] * 3)
    assert is_sorted()
    np.testing.assert_array_equal(store[partner], keys)
    np.testing.assert_array_equal(store[Points.seen], 5)
    dense = np.zeros((62, 62, 62))
    for offset in itertools.product(range(2), repeat=3):
        np.add.at(dense, tuple((moved.astype(int) + offset).T), moved[:, 0] / 7)
    np.testing.assert_array_equal(store.coordinates(cells), np.argwhere(dense))
    np.testing.assert_allclose(want[0], dense[dense > 0], rtol=1e-5)
    resumed = eager_store(device)
    resumed.load(tmp_path / "saved", Cells, Points, partner)
    for ours, theirs in zip(run(resumed, [moved] * 3), want, strict=True):
        np.testing.assert_array_equal(ours, theirs)
