"""Nothing that a kernel does can crash the process, or spoil the launches that follow."""

from __future__ import annotations

from typing import Literal

import numpy as np
import pytest
from support.devices import EACH_WIDTH, GPUS, cpu_store, eager_store

from relalg import (
    Array,
    DataError,
    Field,
    Float32,
    Global,
    Grid2,
    Grid3,
    Int32,
    Int64,
    KernelError,
    Mat2f,
    Query,
    Relation,
    Row,
    StagingError,
    UInt64,
    Vec2f,
    Vec2i,
    Vec3f,
    Vec3i,
    affine,
    index,
    kernel,
    locate,
    row_id,
)

pytestmark = pytest.mark.devices("python", *EACH_WIDTH, *GPUS)

COUNT = 83
IDS = np.arange(COUNT)
CONSTANTS = np.array([10.0, 20.0, 30.0])


class Plane(Grid2, periodic=(True, False)):
    id: Field[Plane, Int32]
    seen: Field[Plane, Int32]


class Ring(Grid2, periodic=(False, True)):
    id: Field[Ring, Int32]
    seen: Field[Ring, Int32]


class Space(Grid3, periodic=True):
    id: Field[Space, Int32]


class Nodes(Relation):
    n: Field[Nodes, Int32]
    big: Field[Nodes, Int64]
    hits: Field[Nodes, Int32]
    x: Field[Nodes, Float32]
    at: Field[Nodes, Vec2f]
    v: Field[Nodes, Vec3f]
    m: Field[Nodes, Mat2f]
    slots: Field[Nodes, Array[Literal[3], Float32]]
    next: Field[Nodes, Row[Nodes]]
    unset: Field[Nodes, Row[Nodes]]
    pair: Field[Nodes, tuple[Row[Nodes], Row[Nodes]]]
    maybe: Field[Nodes, Row[Nodes] | None]
    cell: Field[Nodes, Row[Plane]]
    holders: Query[Nodes, Nodes] = Query(lambda p: p.unset)


total = Global(Int32)


@kernel
def tally(p):
    """It fails on the rows with n == 0, after it has reduced."""
    p.next.hits += 1
    total.value += row_id(p)
    assert p.n != 0, "no zeros"


@pytest.fixture
def store(device):
    store = eager_store(device, threads=5)
    store.add(Nodes, COUNT)
    store[Nodes.next] = IDS // 2
    yield store
    assert_healthy(store)


def assert_healthy(store):
    store[Nodes.n], store[Nodes.hits], store[total] = 1, 0, 0
    tally(store.all(Nodes))
    assert store[Nodes.hits].tolist() == np.bincount(IDS // 2, minlength=COUNT).tolist()
    assert store[total] == IDS.sum()


def run(store, body, *arguments):
    kernel(body)(store.all(Nodes), *arguments)


def read(p):
    p.n = p.unset.hits + 1


def read_twice_removed(p):
    p.n = p.next.unset.next.hits + 1


def read_a_slot(p):
    p.n = p.pair[1].hits + 1


def scatter(p):
    p.next.n += 1
    total.value += 1
    p.unset.n += 1


def identify(p):
    p.n = row_id(p.unset)


def invert(p):
    for _ in p.holders:
        p.n += 1


def query_from(p):
    for _ in Nodes.next.inverse(p.unset):
        p.n += 1


def overwrite(p):
    p.next = p.unset


def offset(p):
    p.n = p.cell(1, 0).id + 1


@pytest.mark.parametrize(
    "body",
    [
        read,
        read_twice_removed,
        read_a_slot,
        scatter,
        identify,
        invert,
        query_from,
        overwrite,
        offset,
    ],
)
def test_an_unset_key_is_a_data_error_that_changes_nothing(store, body):
    store.add(Plane, (3, 4))
    store[Nodes.n] = 9
    with pytest.raises(DataError, match=r"Nodes\.(unset|pair|cell)"):
        run(store, body)
    assert (store[Nodes.n].tolist(), store[total]) == ([9] * COUNT, 0)


def test_a_key_that_is_set_on_some_rows_works_on_those(store):
    @kernel
    def link(p):
        p.unset = p.next

    follow, nodes = kernel(identify), store.all(Nodes)
    link(nodes.where(IDS != 70))
    with pytest.raises(DataError, match="row 70 "):
        follow(nodes)
    assert not store[Nodes.n].any()
    follow(nodes.where(IDS != 70))
    assert store[Nodes.n].tolist() == np.where(IDS != 70, IDS // 2, 0).tolist()
    link(nodes)
    follow(nodes)
    assert store[Nodes.n].tolist() == (IDS // 2).tolist()


@pytest.mark.parametrize("how", ["swap", "copy"])
@pytest.mark.parametrize("body", [read, scatter, invert])
def test_a_key_that_becomes_unset_again_is_noticed(store, how, body):
    spare, launch = Field(Nodes, Row[Nodes]), kernel(body)
    store[Nodes.unset] = IDS
    launch(store.all(Nodes))
    launch(store.all(Nodes))
    before = store[Nodes.n].tolist()
    getattr(store, how)(spare, Nodes.unset)
    with pytest.raises(DataError, match=r"Nodes\.unset"):
        launch(store.all(Nodes))
    assert store[Nodes.n].tolist() == before


def read_none(p):
    p.n = p.maybe.hits


def scatter_to_none(p):
    p.maybe.n += 1


def keep_none(p):
    p.unset = p.maybe


def walk_off_the_end(p):
    k = p.maybe
    for _ in range(row_id(p)):
        k = k.maybe
    p.n = k.hits


@pytest.mark.parametrize("body", [read_none, scatter_to_none, keep_none, walk_off_the_end])
def test_using_none_as_a_row_is_an_error(store, body):
    store[Nodes.maybe] = IDS - 1
    with pytest.raises((KernelError, StagingError), match="None"):
        run(store, body)


def test_a_list_is_walked_to_its_end(store):
    def walk(p):
        k = p.maybe
        while k is not None:
            p.n += 1
            k = k.maybe

    store[Nodes.maybe] = IDS - 1
    run(store, walk)
    assert store[Nodes.n].tolist() == IDS.tolist()


def read_vector(p):
    p.x = p.v[p.big]


def write_vector(p):
    p.v[p.big] = 1.0


def read_matrix(p):
    p.x = p.m[0, p.big]


def write_array(p):
    p.slots[p.big] = Float32(1)


def read_constant(p):
    p.x = CONSTANTS[p.big]


def pick_key(p):
    p.n = (p, p.next, p.next.next)[p.big].hits


@pytest.mark.parametrize(
    "body", [read_vector, write_vector, read_matrix, write_array, read_constant, pick_key]
)
def test_a_bad_index_names_its_row_and_line(store, body):
    launch, line = kernel(body), body.__code__.co_firstlineno + 1
    for bad in (3, -4, 2**31, 2**32, 2**32 + 1, 2**63 - 1, -(2**63)):
        store[Nodes.big] = np.where(IDS == 61, bad, 1)
        with pytest.raises(KernelError, match=rf"(?s)row 61 .*test_no_crash\.py:{line}\b"):
            launch(store.all(Nodes))
    launch(store.all(Nodes).where(IDS != 61))


def test_what_would_fail_is_harmless_on_rows_that_skip_it(store):
    def guarded(p):
        if p.n != 0:
            p.x = CONSTANTS[p.big] + Float32(100 // p.n) + p.v[p.big]

    store[Nodes.n], store[Nodes.big] = IDS % 2, np.where(IDS % 2, 2, 2**31 - 1)
    run(store, guarded)
    assert store[Nodes.x].tolist() == (IDS % 2 * 130).tolist()


def test_division_by_zero_names_its_row(store):
    def divide(p, divisor: int):
        if row_id(p) == 40:
            p.big = p.big % divisor

    with pytest.raises(KernelError, match=r"row 40 .*division by zero"):
        run(store, divide, 0)


@pytest.mark.parametrize("bad", [IDS, IDS[5::16], IDS[-1:]], ids=["all", "each thread", "last"])
def test_failures_on_several_threads_leave_nothing_behind(store, bad):
    for _ in range(10):
        store[Nodes.n] = np.where(np.isin(IDS, bad), 0, 1)
        with pytest.raises(KernelError, match="no zeros") as caught:
            tally(store.all(Nodes))
        assert any(f"row {row} of Nodes" in str(caught.value) for row in bad)
        assert_healthy(store)


def test_keys_written_before_a_failure_are_inverted_as_they_stand(store):
    def relink(p):
        p.unset = p.next
        assert row_id(p) != 50

    count = kernel(invert)
    store[Nodes.unset] = IDS
    count(store.all(Nodes))
    with pytest.raises(KernelError, match="row 50 "):
        run(store, relink)
    store[Nodes.n] = 0
    count(store.all(Nodes))
    assert store[Nodes.n].tolist() == np.bincount(store[Nodes.unset], minlength=COUNT).tolist()


def test_a_failure_stops_the_threads_that_would_never_end():
    def fail_or_spin(p):
        assert row_id(p) != 0
        while p.n == 0:
            p.big += 1

    store = cpu_store(threads=5)
    store.add(Nodes, COUNT)
    with pytest.raises(KernelError, match="row 0 "):
        run(store, fail_or_spin)


@pytest.mark.parametrize("shape", [(0, 0), (0, 5), (5, 0)])
def test_an_empty_grid_has_no_cell_to_locate(store, shape):
    @kernel
    def shift(c):
        c.seen = c(1, -1).id

    def find(p):
        locate(Plane, Vec2i(p.n, 0)).seen += 1

    shift(store.add(Plane, shape))
    assert store[Plane.seen].shape == shape
    with pytest.raises(DataError, match="Plane"):
        run(store, find)


def test_keys_and_queries_into_an_empty_grid_find_nothing(store):
    home, owner = Field(Nodes, Row[Plane] | None), Field(Plane, Row[Nodes])

    def search(p):
        p.n = 7
        if home[p] is not None:
            p.n += home[p].id + 1
        for c in owner.inverse(p):
            p.n += c.id + 1

    store.add(Plane, (0, 0))
    run(store, search)
    assert store[Nodes.n].tolist() == [7] * COUNT


def moved(ids, relation, dx, dy):
    """Python's ints do not overflow."""
    axes = [
        [(x + d) % size if wraps else min(max(x + d, 0), size - 1) for x in range(size)]
        for d, size, wraps in zip((dx, dy), ids.shape, relation.__periodic__, strict=True)
    ]
    return ids[np.ix_(*axes)].tolist()


def numbered(store, relation, shape):
    cells, ids = store.add(relation, shape), np.arange(np.prod(shape)).reshape(shape)
    store[relation.id] = ids
    return cells, ids


@kernel
def look(c, dx: int, dy: int):
    c.seen = c(dx, dy).id


@pytest.mark.sampled
@pytest.mark.parametrize("relation", [Plane, Ring])
def test_huge_offsets_clamp_or_wrap(store, relation):
    cells, ids = numbered(store, relation, (3, 53))
    for size in (52, 53, 54, 107, 2**30, 2**31 - 1, 2**31, 2**32, 2**32 + 1, 2**53 + 1, 2**62):
        for dx, dy in ((size, 0), (-size, 1), (0, size), (1, -size)):
            look(cells, dx, dy)
            assert store[relation.seen].tolist() == moved(ids, relation, dx, dy), (dx, dy)


@pytest.mark.parametrize("relation", [Plane, Ring])
def test_offsets_at_the_end_of_64_bits_clamp_or_wrap(store, relation):
    @kernel
    def look_unsigned(c, dy: UInt64):
        c.seen = c(0, dy).id

    cells, ids = numbered(store, relation, (3, 53))
    for dx, dy in ((0, -(2**63)), (0, 2**63 - 1), (2**63 - 1, 0)):
        look(cells, dx, dy)
        assert store[relation.seen].tolist() == moved(ids, relation, dx, dy), (dx, dy)
    look_unsigned(cells, 2**64 - 1)
    assert store[relation.seen].tolist() == moved(ids, relation, 0, 2**64 - 1)


@pytest.mark.parametrize("relation", [Plane, Ring])
def test_huge_literal_offsets_clamp_or_wrap(store, relation):
    cells, ids = numbered(store, relation, (3, 53))
    for dx, dy in ((2**30 - 1, 1 - 2**30), (-(2**31), 2**31 - 1), (2**40, -(2**32))):

        def look_far(c, dx=dx, dy=dy):
            c.seen = c(dx, dy).id

        kernel(lambda c: look_far(c))(cells)
        assert store[relation.seen].tolist() == moved(ids, relation, dx, dy), (dx, dy)


def test_coordinates_that_overflow_stay_in_the_grid(store):
    @kernel
    def stretch(c, by: int):
        far = affine(Ring, [[2**30 - 1, 0], [0, 2**30 - 1]], [0, 0], c)
        c.seen = far.id * 1000 + locate(Ring, index(c) + Vec2i(0, by)).id

    cells, ids = numbered(store, Ring, (3, 53))
    x, y = np.indices(ids.shape)
    for by in (2**31 - 20, -(2**31)):
        stretch(cells, by)
        far = ids[np.minimum(2 * x, 2), y * (2**30 - 1) % 53]
        assert store[Ring.seen].tolist() == (far * 1000 + ids[x, np.int32(y + by) % 53]).tolist()


def test_any_float_locates_a_cell(store):
    def find(p):
        at = p.at.astype(Int32)
        p.n = locate(Plane, at).id
        p.big = Int64(locate(Space, Vec3i(at.x, at.y, at.x)).id)

    (_, plane), (_, space) = numbered(store, Plane, (3, 5)), numbered(store, Space, (7, 3, 5))
    floats = np.resize([np.nan, np.inf, -np.inf, 1e30, -1e30, -0.9], COUNT)
    whole = np.resize([0, 2**31 - 1, -(2**31), 2**31 - 1, -(2**31), 0], COUNT)
    store[Nodes.at] = floats[:, None]
    run(store, find)
    assert store[Nodes.n].tolist() == plane[whole % 3, whole.clip(0, 4)].tolist()
    assert store[Nodes.big].tolist() == space[whole % 7, whole % 3, whole % 5].tolist()
