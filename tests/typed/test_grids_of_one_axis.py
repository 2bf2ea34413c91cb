"""1D grids, with each feature that knows of grids, and kernels for any number of axes."""

from __future__ import annotations

from typing import Generic, Literal, TypeVar

import numpy as np
import pytest
from support.devices import eager_store
from support.grid_reads import GRIDS, shifted

from relalg import (
    AnyGrid,
    DataError,
    Field,
    Float32,
    Graph,
    Grid1,
    Grid2,
    Grid3,
    GridN,
    Int32,
    Relation,
    Row,
    SchemaError,
    StagingError,
    Store,
    Vec,
    Vec2f,
    Vec2i,
    Worklist,
    affine,
    grid_size,
    index,
    kernel,
    locate,
    row_id,
)

D = TypeVar("D", bound=int)
G = TypeVar("G", bound=AnyGrid)
rng = np.random.default_rng(0)


class Rod(Grid1):
    u: Field[Rod, Int32]
    v: Field[Rod, Int32]
    flow: Field[Rod, Vec2f]


class Ring(Grid1, periodic=True):
    u: Field[Ring, Int32]
    v: Field[Ring, Int32]


class Sheet(Grid2):
    u: Field[Sheet, Int32]


class Block(Grid3):
    u: Field[Block, Int32]


class Probes(Relation):
    at: Field[Probes, Int32]
    cell: Field[Probes, Row[Ring]]
    seen: Field[Probes, Int32]


class Medium(GridN[D]):
    u: Field[Medium[D], Int32]
    v: Field[Medium[D], Int32]


def filled(store, grid, size):
    cells = store.add(grid, size)
    store[grid.u] = values = rng.integers(99, size=size)
    return cells, values


@kernel
def slide(c: Row[Ring]) -> None:
    c.v = c(1).u + c(dx=-2).u


@pytest.mark.parametrize("size", [1, 5, (131,)])
def test_offsets_and_coordinates(device, size):
    @kernel
    def mix(c: Row[Rod]) -> None:
        far = c(c.u - 50).u + locate(Rod, grid_size(c) - 1 - index(c)).u + locate(Rod, 3).u
        c.v = c(-1).u + 2 * c(2).u + 3 * far + 5 * index(c).x + row_id(c(1))

    store = eager_store(device)
    cells, u = filled(store, Rod, size)
    mix(cells)
    x = np.arange(len(u))
    near, far = (
        [u.take(at, mode="clip") for at in each] for each in ([x - 1, x + 2], [x + u - 50, 3])
    )
    expected = near[0] + 2 * near[1] + 3 * (sum(far) + u[::-1]) + 5 * x + np.minimum(x + 1, x[-1])
    np.testing.assert_array_equal(store[Rod.v], expected)
    assert [(index(c).x, c(-1).u) for c in cells] == list(zip(x, near[0], strict=True))


def test_affine_joins_grids_of_any_numbers_of_axes(device):
    @kernel
    def project(c: Row[Sheet]) -> None:
        affine(Rod, [[1, 0]], [0], c).v += c.u
        affine(Ring, [[0, 1]], [2], c).v += c.u

    @kernel
    def look_up(c: Row[Block]) -> None:
        c.u = affine(Rod, [[0, 1, 0]], [0], c).u + 100 * affine(Ring, [[1, 0, 1]], [0], c).u

    @kernel
    def cut(c: Row[Ring]) -> None:
        c.u = affine(Sheet, [[0], [1]], [2, 0], c).u + 100 * affine(Sheet, [[1], [0]], [0, 3], c).u

    store = eager_store(device)
    (_, rod), (ring, around) = filled(store, Rod, 5), filled(store, Ring, 133)
    (sheet, u), (i, j, k) = filled(store, Sheet, (5, 133)), np.indices((2, 7, 140))
    project(sheet)
    look_up(store.add(Block, i.shape))
    cut(ring)
    np.testing.assert_array_equal(store[Rod.v], u.sum(axis=1))
    np.testing.assert_array_equal(store[Ring.v], np.roll(u.sum(axis=0), 2))
    np.testing.assert_array_equal(store[Block.u], rod[j.clip(0, 4)] + 100 * around[(i + k) % 133])
    np.testing.assert_array_equal(store[Ring.u], u[2] + 100 * u[np.arange(133).clip(0, 4), 3])


def test_keys_lead_to_cells_and_survive_a_checkpoint(device, tmp_path):
    @kernel
    def place(p: Row[Probes]) -> None:
        p.cell = locate(Ring, p.at)

    @kernel
    def measure(p: Row[Probes]) -> None:
        p.seen = p.cell(1).u
        p.cell(-1).v += 1

    first, store = eager_store(device), eager_store(device)
    (_, u), probes = filled(first, Ring, 130), first.add(Probes, 50)
    first[Probes.at] = at = rng.integers(-300, 300, 50)
    place(probes)
    first.save(tmp_path / "saved")
    store.load(tmp_path / "saved", Ring, Probes)
    measure(store.all(Probes))
    np.testing.assert_array_equal(store[Probes.cell], at % 130)
    np.testing.assert_array_equal(store[Probes.seen], u[(at + 1) % 130])
    np.testing.assert_array_equal(store[Ring.v], np.bincount((at - 1) % 130, minlength=130))


def test_a_worklist_spreads_along_the_line(device):
    @kernel
    def spread(c: Row[Ring], front: Worklist[Ring]) -> None:
        c.v += 1
        front.add(c(3))

    store = eager_store(device)
    cells = store.add(Ring, 140)
    front = Worklist(cells.where(np.isin(cells.ids(), [0, 133])))
    for _ in range(4):
        spread(front, front)
        front.advance()
    assert np.flatnonzero(store[Ring.v]).tolist() == [0, 2, 3, 6, 9, 133, 136, 139]


def test_kernels_fuse_in_a_graph(device):
    @kernel
    def double(c: Row[Ring]) -> None:
        c.v *= 2

    store = eager_store(device)
    (cells, u), graph = filled(store, Ring, 300), Graph(store)
    with graph.repeat(3):
        graph.call(slide, cells)
        graph.call(double, cells)
        graph.call(store.swap, Ring.u, Ring.v)
    graph.run()
    for _ in range(3):
        u = 2 * (np.roll(u, -1) + np.roll(u, 2))
    np.testing.assert_array_equal(store[Ring.u], u)
    assert device == "python" or "slide + double" in graph.explain()


@pytest.mark.parametrize("size", [7, 131])
def test_a_field_is_lent_in_place(size):
    store = Store("cpu")
    store.add(Rod, size)
    with store.borrow(Rod.flow) as flow:
        flow[:] = values = rng.random((size, 2), np.float32)
        assert not flow.flags.owndata
    np.testing.assert_array_equal(store[Rod.flow], values)


def test_sets_and_maps():
    islpy = pytest.importorskip("islpy")
    store = Store("cpu")
    cells = store.add(Ring, 200)
    ends = cells.where(np.isin(cells.ids(), [0, 199]))
    assert ends.grow([(1,), (-1,)]).ids().tolist() == [0, 1, 198, 199]
    assert store.coordinates(ends).tolist() == [[0], [199]]
    assert slide.reads(ends, Ring.u) == ends.shift((1,), (-2,))
    wanted = islpy.Set("{ Ring[0]; Ring[1]; Ring[197]; Ring[198] }")
    assert slide.isl_reads(ends, Ring.u).range().is_equal(wanted)
    with pytest.raises(DataError, match=r"a tuple such as \(1,\)"):
        ends.shift(1)


@pytest.mark.parametrize("size", [3, 100, 5000])
def test_no_length_makes_a_stencil_gather(size):
    cells = Store("cpu").add(Ring, size)
    assert "Ring.u" in (text := slide.explain(cells))
    assert "gathered" not in text


def test_a_sparse_line_may_be_very_long(device, tmp_path):
    class Track(Grid1, sparse=True):
        u: Field[Track, Int32]

    @kernel
    def push(c: Row[Track]) -> None:
        c(1).u += 1

    first, store = eager_store(device), eager_store(device)
    first.add(Track, 2**30)
    first.activate(Track, [2**30 - 1, 63, 64])
    first.save(tmp_path / "saved")
    store.load(tmp_path / "saved", Track)
    push(store.all(Track))
    assert store.coordinates(store.all(Track)).ravel().tolist() == [63, 64, 65, 2**30 - 1]
    assert store[Track.u].tolist() == [0, 1, 1, 1]


@kernel
def by_type_argument(c: Row[Medium[D]]) -> None:
    axes = range(len(index(c)))
    steps = [Vec[D, Int32](*(int(k == axis) for k in axes)) for axis in axes]
    c.v = sum(c(step).u - 2 * c(-step).u for step in steps)


@kernel
def by_bound(c: Row[G], u: Field[G, Int32], v: Field[G, Int32]) -> None:
    axes = range(len(index(c)))
    steps = [Vec(*(Int32(k == axis) for k in axes)) for axis in axes]
    v[c] = sum(u[locate(type(c), index(c) + step)] - 2 * u[c(-step)] for step in steps)


@pytest.mark.parametrize("shape", [(37,), (3, 130), (3, 4, 20)])
def test_one_kernel_serves_any_number_of_axes(device, shape):
    axes = len(shape)
    periodic = (True, False, True)[:axes]

    class Open(Medium[Literal[axes]], periodic=periodic): ...

    class Plain(GRIDS[axes], periodic=periodic):
        u: Field[Plain, Int32]
        v: Field[Plain, Int32]

    store = eager_store(device)
    for grid, step, fields in (Open, by_type_argument, ()), (Plain, by_bound, (Plain.u, Plain.v)):
        cells, u = filled(store, grid, shape)
        step(cells, *fields)
        units = np.eye(axes, dtype=int)
        expected = sum(shifted(u, x, periodic) - 2 * shifted(u, -x, periodic) for x in units)
        np.testing.assert_array_equal(store[grid.v], expected)
        around = cells.shift(*units.tolist(), *(-units).tolist())
        assert step.reads(cells, grid.u, *fields) == around  # so the offsets are constants


def test_a_subclass_takes_its_axes_and_their_wrapping_from_its_bases():
    class Wrapped(GridN[D], periodic=True): ...

    class Mixin(AnyGrid): ...

    class Torus(Wrapped[Literal[2]]): ...

    class Mixed(Wrapped[Literal[2]], Grid2): ...

    class Tagged(Generic[D], Mixin, Grid2, periodic=True): ...

    for grid in Torus, Mixed, Tagged:
        assert row_id(Store("python").add(grid, (2, 3))[0](-1, -1)) == 5
    for grid in Wrapped, Mixin:
        with pytest.raises(SchemaError, match="leaves its number of axes open"):
            Store("python").add(grid, 4)
    with pytest.raises(SchemaError, match="bases of Four say 4"):

        class Four(GridN[Literal[4]]): ...

    with pytest.raises(SchemaError, match="bases of Both say 1 and 2"):

        class Both(Wrapped[Literal[2]], Grid1): ...

    with pytest.raises(SchemaError, match="tuple of 1"):

        class Wrong(Grid1, periodic=(True, True)): ...


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda c: c(1, 0), "which makes 1, not 2"),
        (lambda c: c(), "which makes 1, not 0"),
        (lambda c: c(Vec2i(1, 0)), "which makes 1, not 2"),
        (lambda c: c(dy=1), "not dy"),
        (lambda c: c(Vec(0.5)), "an integer"),
        (lambda c: locate(Rod, Float32(c.u)), r"write Int32\(floor\(x\)\)"),
        (lambda c: locate(Rod, Vec2i(0)), "a vector of one"),
        (lambda c: affine(Rod, [[1, 0]], [0], c), "1 x 1 matrix"),
    ],
)
def test_mistakes_are_refused(mistake, message):
    @kernel
    def wrong(c: Row[Rod]) -> None:
        c.v = mistake(c).u

    with pytest.raises(StagingError, match=message):
        wrong(Store("python").add(Rod, 3))


def test_a_line_has_one_size():
    with pytest.raises(DataError, match="Rod needs a number of rows"):
        Store("python").add(Rod, (3, 3))
    store = Store("cpu")
    slide(store.add(Ring, 0))
    assert store[Ring.v].shape == (0,)
