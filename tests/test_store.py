from __future__ import annotations

import gc
import tracemalloc
from typing import Literal

import numpy as np
import pytest
from support.devices import waiting_store
from support.lent import address, assign

from relalg import (
    Array,
    Bool,
    DataError,
    DeviceError,
    Field,
    Float32,
    Float64,
    Global,
    Grid2,
    Grid3,
    Int8,
    Int16,
    Int32,
    Int64,
    Mat2f,
    Query,
    Relation,
    Row,
    SchemaError,
    StagingError,
    Store,
    Struct,
    UInt8,
    UInt16,
    UInt32,
    UInt64,
    Vec2i,
    Vec3d,
    Vec3f,
    index,
    kernel,
    row_id,
)
from relalg.algebra.sets import data_of

NODES, LINKS = 37, 150


class Nodes(Relation):
    x: Field[Nodes, Float64]
    total: Field[Nodes, Float64]
    count: Field[Nodes, Int8]
    pos: Field[Nodes, Vec3f]
    old: Field[Nodes, Vec3f]
    parent: Field[Nodes, Row[Nodes] | None]
    links: Query[Nodes, Links] = Query(lambda link: link.tail)


class Links(Relation):
    tail: Field[Links, Row[Nodes]]
    head: Field[Links, Row[Nodes]]
    weight: Field[Links, Float64]
    number: Field[Links, Int32]


class Cells(Grid2):
    heat: Field[Cells, Float32]
    flow: Field[Cells, Vec3f]
    owner: Field[Cells, Row[Nodes]]


class Voxels(Grid3):
    heat: Field[Voxels, Float32]


class Sample(Struct):
    flag: Bool
    where: Vec3d
    node: Row[Nodes] | None


@kernel
def gather(n: Row[Nodes]):
    n.total = 0
    for link in n.links:
        n.total = n.total / 2 + link.weight * link.head.x  # the order of the links matters


@kernel
def double(row, field):
    field[row] = field[row] * 2


@pytest.fixture
def store(device):
    store = waiting_store(device)
    store.add(Nodes, NODES)
    return store


@pytest.fixture
def network(store):
    """What is loaded into a random network, whose tables a query loop will reorder."""
    random = np.random.default_rng(0)
    store.add(Links, LINKS)
    loaded = {
        Links.tail: random.integers(NODES, size=LINKS) ** 2 // NODES,
        Links.head: random.integers(NODES, size=LINKS),
        Links.weight: random.random(LINKS),
        Nodes.x: random.random(NODES),
        Nodes.parent: random.integers(-1, NODES, size=NODES),
        Nodes.pos: random.integers(100, size=(NODES, 3)),
    }
    for field, values in loaded.items():
        store[field] = values
    return loaded


def assert_holds(store, expected):
    for field, values in expected.items():
        np.testing.assert_array_equal(store[field], values, err_msg=repr(field))


def assert_gathers(store, data):
    expected = np.zeros(NODES)
    for tail, head, weight in zip(
        data[Links.tail], data[Links.head], data[Links.weight], strict=True
    ):
        expected[tail] = expected[tail] / 2 + weight * data[Nodes.x][head]
    gather(store.all(Nodes))
    np.testing.assert_allclose(store[Nodes.total], expected, rtol=1e-13)


class TestTables:
    def test_add_and_all_give_one_set(self, store):
        assert store.add(Cells, (2, 3)) is store.all(Cells)
        assert (len(store.all(Cells)), len(store.add(Links))) == (6, 0)
        assert Cells in store
        assert Voxels not in store

    def test_values_start_at_zero_and_nullable_keys_at_none(self, store):
        assert_holds(store, {Nodes.pos: np.zeros((NODES, 3)), Nodes.parent: [-1] * NODES})

    def test_stores_share_nothing(self, store):
        other, level = Store(), Global(Float64, 0.5)
        other.add(Nodes, 2)
        other[Nodes.x] = other[level] = 3
        assert (store[Nodes.x].sum(), store[level], other[level]) == (0, 0.5, 3)

    @pytest.mark.parametrize(
        ("relation", "size"),
        [
            *((Links, size) for size in (-1, 2.5, "3", None, True, (2, 2), 3 * 10**9, 10**30)),
            *((Cells, size) for size in (4, (4,), (2, -1), (2, 2, 2), (60_000, 60_000))),
        ],
    )
    def test_a_bad_size_adds_nothing(self, store, relation, size):
        with pytest.raises(DataError):
            store.add(relation, size)
        assert relation not in store

    def test_mistakes_say_what_to_do(self, store):
        with pytest.raises(SchemaError, match=r"store\.all\(Nodes\)"):
            store.add(Nodes, 1)
        for missing in (lambda: store.all(Links), lambda: store[Links.weight]):
            with pytest.raises(SchemaError, match=r"store\.add\(Links"):
                missing()
        for wrong in (lambda: store.add(int), lambda: store["x"], lambda: store[Nodes.links]):
            with pytest.raises(SchemaError):
                wrong()

    @pytest.mark.parametrize("options", [{"device": "abacus"}, {"threads": 0}, {"threads": 1.5}])
    def test_a_bad_device_is_refused(self, options):
        with pytest.raises(DeviceError):
            Store(**options)

    def test_empty_tables_work(self, store):
        for relation, size, field in ((Links, 0, Links.weight), (Cells, (3, 0), Cells.heat)):
            rows = store.add(relation, size)
            store[field] = []
            double(rows, field)
            with store.borrow(field) as lent:
                assert lent.shape == store[field].shape == np.zeros(size).shape
        store[Links.tail] = store[Links.head] = []
        gather(store.all(Nodes))
        assert not store[Nodes.total].any()

    def test_the_store_is_out_of_a_kernels_reach(self, store):
        @kernel
        def peek(n: Row[Nodes]):
            n.total = store[Nodes.x][0]

        with pytest.raises(StagingError, match="belongs on the host"):
            peek(store.all(Nodes))


class TestLoads:
    @pytest.mark.parametrize(
        "kind", [Int8, Int16, Int32, Int64, UInt8, UInt16, UInt32, UInt64, Float32, Float64]
    )
    def test_every_dtype_that_fits(self, store, kind):
        field, dtype = Field(Nodes, kind), np.dtype(kind.__name__.lower())
        for shift, code in enumerate("bBhHiIlLqQefdgO"):
            for order in "<>"[: 1 if code in "gO" else 2]:
                values = np.arange(NODES) + shift
                store[field] = values.astype(np.dtype(code).newbyteorder(order))
                assert store[field].tolist() == values.tolist()
        limits = np.finfo(dtype) if dtype.kind == "f" else np.iinfo(dtype)
        for extreme in (limits.min, limits.max, True):
            store[field] = extreme
            assert store[field].dtype == dtype
            assert store[field][-1] == extreme

    def test_floats_keep_their_bits(self, store):
        values = np.resize([0.3, -0.0, np.inf, np.nan, 5e-324], NODES)
        store[Nodes.x] = values.tolist()
        assert store[Nodes.x].tobytes() == values.tobytes()

    def test_python_ints_beyond_64_bits_fit_a_float(self, store):
        store[Nodes.x] = 10**30
        assert store[Nodes.x][0] == 1e30

    @pytest.mark.parametrize(
        "arrange",
        [
            np.asfortranarray,
            lambda a: a[::-1, ::-1].copy()[::-1, ::-1],
            lambda a: np.repeat(a, 3, axis=0)[::3],
            lambda a: np.frombuffer(b"\0" + a.tobytes(), a.dtype, offset=1).reshape(a.shape),
            memoryview,
            np.ndarray.tolist,
            lambda a: [Vec3f(*row) for row in a],
        ],
        ids=["transposed", "reversed", "strided", "unaligned", "buffer", "lists", "vectors"],
    )
    def test_every_layout(self, store, arrange):
        values = np.arange(NODES * 3.0).reshape(-1, 3)
        store[Nodes.pos] = arrange(values)
        assert_holds(store, {Nodes.pos: values})

    @pytest.mark.parametrize("data", [2, [1, 2, 3], np.arange(NODES)[:, None], Vec3f(4, 5, 6)])
    def test_loads_broadcast(self, store, data):
        store[Nodes.pos] = data
        expected = [4, 5, 6] if isinstance(data, Vec3f) else data
        assert_holds(store, {Nodes.pos: np.broadcast_to(expected, (NODES, 3))})

    @pytest.mark.parametrize(
        ("kind", "shape"),
        [(Mat2f, (2, 2)), (tuple[Vec2i, Vec2i, Vec2i], (3, 2)), (Array[Literal[5], Int16], (5,))],
    )
    def test_values_add_axes(self, store, kind, shape):
        field = Field(Nodes, kind)
        values = np.arange(NODES * np.prod(shape)).reshape(NODES, *shape)
        store[field] = values
        assert store[field].tolist() == values.tolist()

    def test_structs_are_structured_arrays(self, store):
        field = Field(Nodes, Sample)
        assert store[field]["node"].tolist() == [-1] * NODES
        store[field] = {"flag": True, "where": [0.3, 0, 1], "node": np.arange(NODES)}
        store[field] = store[field][::-1]
        first = field[store.all(Nodes)[0]]
        assert (first.flag, float(first.where.x), int(row_id(first.node))) == (True, 0.3, NODES - 1)

    @pytest.mark.parametrize("data", [1.5, [1.5] * NODES, {"flag": True}, np.zeros(NODES), "abc"])
    def test_bad_data_for_a_struct_is_refused(self, store, data):
        with pytest.raises(DataError):
            store[Field(Nodes, Sample)] = data

    def test_grids_are_indexed_x_first(self, store):
        @kernel
        def label(v: Row[Voxels]):
            v.heat += 10_000 * index(v).x + 100 * index(v).y + index(v).z

        voxels = store.add(Voxels, (2, 3, 19))
        values = np.tensordot([10_000, 100, 1], np.indices((2, 3, 19)), 1)
        store[Voxels.heat] = values
        label(voxels)
        assert_holds(store, {Voxels.heat: 2 * values})

    def test_keys_into_a_grid_are_flat_indices(self, store):
        cell = Field(Nodes, Row[Cells])
        store.add(Cells, (8, 5))
        store[cell] = np.arange(NODES)
        assert store[cell].tolist() == list(range(NODES))
        assert index(cell[store.all(Nodes)[13]]) == Vec2i(2, 3)

    def test_keys_may_be_given_as_rows_and_none(self, store):
        nodes = store.all(Nodes)
        store[Nodes.parent] = [None, *list(nodes)[:-1]]
        assert store[Nodes.parent].tolist() == list(range(-1, NODES - 1))
        store[Nodes.parent] = nodes[5]
        assert store[Nodes.parent].tolist() == [5] * NODES

    def test_a_row_of_another_table_is_no_key(self, store):
        link = store.add(Links, 3)[1]
        with pytest.raises(DataError):
            store[Nodes.parent] = link

    @pytest.mark.parametrize(
        ("field", "data"),
        [
            (Nodes.x, np.ones(NODES + 1)),
            (Nodes.x, np.ones((NODES, 2))),
            (Nodes.x, []),
            (Nodes.x, "1"),
            (Nodes.x, None),
            (Nodes.x, [1.0] * (NODES - 1) + [None]),
            (Nodes.x, 1j),
            (Nodes.x, object()),
            (Nodes.x, np.ma.masked_equal(np.arange(NODES), 3)),
            (Nodes.pos, np.ones((3, NODES))),
            (Nodes.pos, [[1, 2, 3], [1]]),
            (Nodes.pos, [1, 2, 1e300]),
            (Nodes.pos, Vec3d(1)),
            (Nodes.count, [1] * (NODES - 1) + [128]),
            (Nodes.count, 0.5),
            (Nodes.count, np.nan),
            (Nodes.count, 10**30),
            (Nodes.parent, -2),
            (Nodes.parent, NODES),
            (Nodes.parent, 2**32),
            (Nodes.parent, True),
            (Links.tail, -1),
            (Links.tail, None),
            (Links.tail, [0] * (LINKS - 1) + [NODES]),
        ],
    )
    def test_bad_data_leaves_the_store_unchanged(self, store, network, field, data):
        with pytest.raises(DataError, match=r"(Nodes|Links)\.\w+"):
            store[field] = data
        assert_holds(store, network | {Nodes.count: 0})

    def test_reads_are_read_only_copies(self, store):
        source = np.ones(NODES)
        store[Nodes.x] = source
        before = store[Nodes.x]
        with pytest.raises(ValueError, match="read-only"):
            store[Nodes.x][0] = 5
        source[:] = 7
        double(store.all(Nodes), Nodes.x)
        assert (before.sum(), store[Nodes.x].sum()) == (NODES, 2 * NODES)

    def test_globals_read_as_python_numbers_or_arrays(self, store):
        for kind, value in ((Float64, 0.3), (Int64, 2**62 + 1), (Bool, True)):
            held = Global(kind)
            store[held] = value
            assert (store[held], type(store[held])) == (value, type(value))
        centre = Global(Vec3f, [1, 2, 3])
        with pytest.raises(DataError):
            store[centre] = [0, 0]
        assert store[centre].tolist() == [1, 2, 3]
        assert not store[centre].flags.writeable


class TestKeysNeverLoaded:
    def test_following_one_leaves_the_store_unchanged(self, store):
        @kernel
        def follow(link: Row[Links]):
            link.number = 1
            link.weight = link.head.x

        links = store.add(Links, 3)
        with pytest.raises(DataError, match=r"Links\.head .*never loaded"):
            follow(links)
        with pytest.raises(DataError, match="never loaded"):
            _ = links[0].head
        assert store[Links.number].tolist() == [0, 0, 0]
        store[Links.head], store[Nodes.x] = [3, 1, 2], np.arange(NODES)
        follow(links)
        assert store[Links.weight].tolist() == [3, 1, 2]

    def test_inverting_one_is_refused(self, store):
        store.add(Links, 3)
        store[Links.head] = 0
        with pytest.raises(DataError, match=r"Links\.tail"):
            gather(store.all(Nodes))

    def test_one_written_on_some_rows_serves_those_rows(self, store):
        @kernel
        def point(link: Row[Links], node: Row[Nodes]):
            link.head = node

        @kernel
        def follow(link: Row[Links]):
            link.number = row_id(link.head)

        links = store.add(Links, 3)
        some = links.where(np.array([True, False, True]))
        point(some, store.all(Nodes)[4])
        follow(some)
        with pytest.raises(DataError, match="row 1"):
            follow(links)
        assert_holds(store, {Links.number: [4, 0, 4], Links.head: [4, -1, 4]})

    @pytest.mark.parametrize("move", [Store.swap, Store.copy])
    def test_a_swap_or_a_copy_may_unset_one(self, store, network, move):
        assert_gathers(store, network)
        move(store, Field(Links, Row[Nodes]), Links.head)
        with pytest.raises(DataError, match="never loaded"):
            gather(store.all(Nodes))


class TestSwapAndCopy:
    def test_kernels_see_them(self, store):
        nodes = store.all(Nodes)
        store[Nodes.pos], store[Nodes.old] = 1, 10
        for _ in range(3):
            double(nodes, Nodes.pos)
            store.swap(Nodes.pos, Nodes.old)
        assert_holds(store, {Nodes.pos: 20, Nodes.old: 4})
        store.copy(Nodes.old, Nodes.pos)
        double(nodes, Nodes.pos)
        assert_holds(store, {Nodes.pos: 8, Nodes.old: 4})

    def test_a_field_and_itself(self, store, network):
        store.swap(Nodes.pos, Nodes.pos)
        store.copy(Nodes.pos, Nodes.pos)
        assert_holds(store, network)

    def test_fields_that_are_laid_out_differently(self, store, network):
        @kernel
        def reach(link: Row[Links]):
            link.weight = Float64(link.head.pos.y)

        reach(store.all(Links))
        store[Nodes.old] = network[Nodes.pos] + 1
        store.swap(Nodes.pos, Nodes.old)
        reach(store.all(Links))
        expected = network[Nodes.pos][network[Links.head], 1] + 1
        assert_holds(store, {Links.weight: expected, Nodes.old: network[Nodes.pos]})

    @pytest.mark.parametrize("move", [Store.swap, Store.copy])
    @pytest.mark.parametrize("other", [Nodes.pos, Links.weight, "x"])
    def test_they_need_one_table_and_one_type(self, store, network, move, other):
        with pytest.raises(SchemaError):
            move(store, Nodes.x, other)
        assert_holds(store, network)


@pytest.mark.parametrize("order", ["host", "storage"])
class TestBorrow:
    def test_writes_land(self, store, network, order):
        assert_gathers(store, network)
        with store.borrow(Nodes.pos, order=order) as pos:
            assert (pos.shape, pos.dtype) == ((NODES, 3), np.float32)
            pos[:, 1] += 1
        network[Nodes.pos][:, 1] += 1
        assert_holds(store, network)
        assert_gathers(store, network)

    def test_launches_and_loads_in_the_block_stay_in_step(self, store, network, order):
        with (
            store.borrow(Links.weight, order=order) as weight,
            store.borrow(Nodes.total, order=order) as total,
        ):
            for _ in range(2):
                weight += 1
                network[Links.weight] += 1
                assert_gathers(store, network)
                assert sorted(total) == sorted(store[Nodes.total])
            store[Links.weight] = 3
            double(store.all(Links), Links.weight)
            assert weight.tolist() == [6] * LINKS

    def test_keys_are_read_only(self, store, network, order, device):
        def write():
            with store.borrow(Links.head, order=order) as head:
                assert sorted(head.tolist()) == sorted(network[Links.head])
                head[0] = 10**6

        assert_gathers(store, network)
        # CuPy cannot make an array read-only, so there the write is found afterwards.
        with pytest.raises(DataError if device == "cuda" else ValueError, match="read-only"):
            write()
        assert_holds(store, network)

    def test_arrays_of_one_table_line_up(self, store, network, order):
        assert_gathers(store, network)
        with (
            store.borrow(Nodes.x, order=order) as x,
            store.borrow(Nodes.total, order=order) as total,
        ):
            total[:] = x
        assert_holds(store, {Nodes.total: network[Nodes.x]})

    def test_a_grid_is_not_copied(self, store, order):
        cells = store.add(Cells, (3, 21))
        values = np.arange(3 * 21 * 3).reshape(3, 21, 3)
        with store.borrow(Cells.flow, order=order) as first:
            assign(first, values)
            double(cells, Cells.flow)
            assert first.tolist() == (2 * values).tolist()
        with store.borrow(Cells.flow, order=order) as second:
            assert address(first) == address(second)
        assert_holds(store, {Cells.flow: 2 * values})

    def test_the_loan_ends_with_its_block(self, store, order, device):
        def fail():
            with store.borrow(Nodes.x, order=order) as x:
                x[:] = 4
                raise KeyError(x)

        with pytest.raises(KeyError) as caught:
            fail()
        if device != "cuda":  # CuPy cannot make an array read-only
            with pytest.raises(ValueError, match="read-only"):
                caught.value.args[0][0] = 5
        store.swap(Nodes.x, Nodes.total)
        assert_holds(store, {Nodes.total: 4})

    def test_a_lent_field_is_neither_swapped_nor_lent_again(self, store, order):
        with store.borrow(Nodes.x, order=order):
            with pytest.raises(DataError, match="borrowed"):
                store.swap(Nodes.total, Nodes.x)
            with pytest.raises(DataError, match="borrowed"), store.borrow(Nodes.x):
                pass


@pytest.mark.smoke
def test_storage_order_is_not_copied(store, network):
    assert_gathers(store, network)
    with store.borrow(Links.weight, order="storage") as first:
        assert_gathers(store, network)
    with store.borrow(Links.weight, order="storage") as second:
        assert address(first) == address(second)
    with pytest.raises(DataError, match="order"):
        store.borrow(Links.weight, order="C")


class TestHiddenOrder:
    def test_the_network_is_reordered(self, store, network, device):
        """Otherwise the tests below would show nothing."""
        assert_gathers(store, network)
        assert (data_of(store.all(Links)).rows.order is not None) == (device != "python")

    def test_it_shows_in_no_array_row_id_or_set(self, store, network):
        @kernel
        def number(link: Row[Links]):
            link.number = 1000 * row_id(link) + row_id(link.head)

        links = store.all(Links)
        row, heavy = links[100], links.where(network[Links.weight] > 0.5)
        number(heavy)
        assert_gathers(store, network)
        assert_holds(store, network)
        store[Links.number] = -1
        number(heavy)
        numbers = 1000 * np.arange(LINKS) + network[Links.head]
        assert_holds(store, {Links.number: np.where(network[Links.weight] > 0.5, numbers, -1)})
        assert row == links[100]
        assert float(row.weight) == network[Links.weight][100]
        assert int(row_id(row.head)) == network[Links.head][100]
        with store.borrow(Links.weight) as weight:
            assert weight.tolist() == network[Links.weight].tolist()

    def test_later_fields_and_tables_agree_with_it(self, store, network):
        assert_gathers(store, network)
        store.add(Cells, (5, 7))
        favourite = Field(Nodes, Row[Links])
        later = {favourite: np.arange(NODES) * 4, Cells.owner: np.arange(35).reshape(5, 7)}
        for field, values in later.items():
            store[field] = values
        assert float(favourite[store.all(Cells)[9].owner].weight) == network[Links.weight][36]
        assert_holds(store, later)

    def test_indices_follow_loads_swaps_and_copies(self, store, network):
        for seed in range(4):
            assert_gathers(store, network)
            tails = np.random.default_rng(seed).integers(NODES, size=LINKS)
            store[Links.tail] = network[Links.tail] = tails
        assert_gathers(store, network)
        store.swap(Links.tail, Links.head)
        network[Links.tail], network[Links.head] = network[Links.head], network[Links.tail]
        assert_gathers(store, network)
        store.copy(Links.head, Links.tail)
        network[Links.tail] = network[Links.head]
        assert_gathers(store, network)
        assert_holds(store, network)

    def test_indices_follow_kernels(self, store, network):
        @kernel
        def reverse(link: Row[Links]):
            link.tail, link.head = link.head, link.tail

        for _ in range(4):
            assert_gathers(store, network)
            held = [int(row_id(link)) for link in store.all(Nodes)[4].links]
            assert held == np.flatnonzero(network[Links.tail] == 4).tolist()
            reverse(store.all(Links))
            network[Links.tail], network[Links.head] = network[Links.head], network[Links.tail]


class Bodies(Relation):
    mass: Field[Bodies, Float32]


class Planets(Bodies):
    pass


class Moons(Bodies):
    host: Field[Moons, Row[Planets]]


class TestSubclasses:
    def test_each_has_its_own_fields(self, store):
        @kernel
        def grow(body: Row[Bodies]):
            body.mass += 1

        planets, moons = store.add(Planets, 2), store.add(Moons, 3)
        store[Planets.mass] = 10
        grow(planets)
        grow(moons)
        assert_holds(store, {Planets.mass: [11, 11], Moons.mass: [1, 1, 1]})
        with pytest.raises(SchemaError, match="Planets or Moons"):
            store[Bodies.mass]

    def test_a_base_means_its_one_subclass(self, store):
        planets = store.add(Planets, 2)
        store[Bodies.mass] = [1, 2]
        assert store.all(Bodies) is planets
        assert store[Planets.mass].tolist() == [1, 2]

    @pytest.mark.parametrize(("first", "second"), [(Bodies, Moons), (Moons, Bodies)])
    def test_a_relation_and_its_subclass_are_refused_together(self, store, first, second):
        store.add(first, 1)
        with pytest.raises(SchemaError, match="subclass"):
            store.add(second, 1)


@pytest.mark.devices("python", "cpu", "wgpu")  # the stand-in for CUDA would be counted too
def test_a_field_takes_memory_from_its_first_use_until_it_is_dropped(device):
    def megabytes():
        gc.collect()
        arrays = tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)
        traces = tracemalloc.take_snapshot().filter_traces([arrays]).traces
        return sum(trace.size for trace in traces) // 10**6

    store = Store(device)
    few = store.add(Nodes, 10**6).where(np.arange(10**6) < 3)
    double(few, Field(Nodes, Float64))  # what it imports would be slow to trace
    tracemalloc.start()
    try:
        scratch = Field(Nodes, Float64)
        assert megabytes() == 0
        store[scratch] = 1
        double(few, scratch)
        assert megabytes() == 8
        del scratch
        assert megabytes() == 0
    finally:
        tracemalloc.stop()
