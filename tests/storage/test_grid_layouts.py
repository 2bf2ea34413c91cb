"""The layout of a grid's fields follows from their uses, and settles."""

from __future__ import annotations

from typing import Literal

import numpy as np
import pytest
from support.devices import COMPILED, eager_store
from support.lent import assign, on_host

from relalg import (
    Field,
    Float32,
    Float64,
    Graph,
    Grid2,
    Int8,
    Mat2d,
    Relation,
    Row,
    Store,
    Struct,
    Vec,
    Vec2i,
    Vec3f,
    kernel,
    locate,
)
from relalg.backends.memory import BLOCK, PAGE, plane_length

pytestmark = pytest.mark.devices(*COMPILED)

PLANES, SHAPE = "an array a slot", (9, 37)


class State(Struct):
    tag: Int8
    energy: Float64
    flow: Vec3f


class Cells(Grid2, periodic=True):
    a: Field[Cells, Vec3f]
    b: Field[Cells, Vec3f]
    wide: Field[Cells, Vec[Literal[9], Float32]]
    bytes: Field[Cells, Vec[Literal[3], Int8]]
    stress: Field[Cells, Mat2d]
    state: Field[Cells, State]
    large: Field[Cells, Vec[Literal[50], Float32]]
    p: Field[Cells, Float32]
    q: Field[Cells, Float32]


class Points(Relation):
    at: Field[Points, Vec2i]
    seen: Field[Points, Float32]


@kernel
def shift(c: Row[Cells]) -> None:
    c.b = c(1, -1).a + c(0, 1).wide[8] + c(1, 0).p


@kernel
def sample(point: Row[Points]) -> None:
    c = locate(Cells, point.at)
    point.seen = c.a.z + c.wide[7] + c.p + c.q


@kernel
def double(c, values) -> None:
    values[c] = values[c] + values[c]


@kernel
def look(c, values) -> None:
    values[c] = values[c]


@pytest.fixture
def store(device):
    store = eager_store(device)
    store.add(Cells, SHAPE), store.add(Points, 200)
    numbers = np.random.default_rng(0)
    for field in Cells.a, Cells.b, Cells.wide, Cells.bytes, Cells.stress, Cells.p, Cells.q:
        store[field] = numbers.integers(-50, 50, store[field].shape)
    store[Points.at] = numbers.integers(-50, 50, (200, 2))
    return store


def layout(store, field):
    text = look.explain(store.all(Cells), field)
    return text.split("layout        ")[1].splitlines()[0].split(": ")[1]


def shifted(store):
    a, wide, p = store[Cells.a], store[Cells.wide], store[Cells.p]
    return (
        np.roll(a, (-1, 1), (0, 1)) + (np.roll(wide[..., 8], -1, 1) + np.roll(p, -1, 0))[..., None]
    )


def sampled(store):
    at = tuple((store[Points.at] % SHAPE).T)
    parts = store[Cells.a][..., 2], store[Cells.wide][..., 7], store[Cells.p], store[Cells.q]
    return sum(parts)[at]


def test_a_stencil_gets_planes_and_computed_cells_get_records(store):
    assert {layout(store, field) for field in (Cells.a, Cells.wide, Cells.state)} == {PLANES}
    expected = sampled(store)
    sample(store.all(Points))
    assert (store[Points.seen] == expected).all()
    assert layout(store, Cells.wide).startswith("records, with")


@pytest.mark.parametrize("stencil_first", [False, True])
def test_a_field_used_both_ways_settles_whichever_comes_first(store, stencil_first):
    steps = [lambda: sample(store.all(Points)), lambda: shift(store.all(Cells))]
    steps = [*steps[:: -1 if stencil_first else 1], lambda: store.swap(Cells.a, Cells.b)]
    for turn in range(4):
        epoch = store._context.storage.epoch
        after, seen = shifted(store), sampled(store)
        for step in steps:
            step()
        assert (store[Cells.a] == after).all()
        assert (store[Points.seen] == seen).all()
        assert turn < 2 or epoch == store._context.storage.epoch
    found = [layout(store, field) for field in (Cells.a, Cells.b, Cells.wide, Cells.p)]
    assert found == ["records", "records", PLANES, "a plain array"]


def test_explain_says_why_a_layout_does_not_suit(store):
    cells, points = store.all(Cells), store.all(Points)
    assert "since" not in shift.explain(cells)
    assert "Cells.wide is gathered from an array for each slot, since st" in sample.explain(points)
    assert "Cells.a is read at offsets from records, since it is also" in shift.explain(cells)
    store.pin_layout(Cells.wide, "blocks")
    assert "Cells.wide is read at offsets from blocks, since it is pinned" in shift.explain(cells)


def test_a_probe_leaves_the_layout_to_the_stencil(store):
    expected = sampled(store)
    sample(store.all(Points).where(np.arange(200) < 9))
    assert (store[Points.seen][:9] == expected[:9]).all()
    assert (layout(store, Cells.a), layout(store, Cells.q)) == (PLANES, "a plain array")


@pytest.mark.parametrize("pin", [None, "aos", "soa", "blocks"])
@pytest.mark.parametrize("samples", [False, True])
def test_a_graph_swaps_buffers(store, pin, samples):
    if pin:
        store.pin_layout(Cells.a, pin)
    graph, expected = Graph(store), shifted(store)
    graph.call(shift, store.all(Cells))
    graph.swap(Cells.a, Cells.b)
    if samples:
        graph.call(sample, store.all(Points))
    graph.run()
    assert (store[Cells.a] == expected).all()
    assert store._column(Cells.a).style is store._column(Cells.b).style


@pytest.mark.parametrize("field", [Cells.a, Cells.wide, Cells.bytes, Cells.stress])
def test_planes_are_lent_as_they_lie(store, field):
    values, buffers = store[field], store._column(field).buffers
    with store.borrow(field) as array:
        assert (array.shape, array.dtype) == (values.shape, values.dtype)
        assert (on_host(array) == values).all()
        assign(array, values[::-1].copy())
        double(store.all(Cells), field)
        assert (on_host(array) == 2 * values[::-1]).all()
    assert store._column(field).buffers == buffers
    assert layout(store, field) == PLANES
    assert (store[field] == 2 * values[::-1]).all()


@pytest.mark.devices("cpu", "wgpu")
def test_a_large_value_lies_in_blocks_until_it_is_lent(store):
    store[Cells.large] = values = np.arange(np.prod(SHAPE) * 50).reshape(*SHAPE, 50)
    assert layout(store, Cells.large) == "lane blocks"
    with store.borrow(Cells.large) as array:
        double(store.all(Cells), Cells.large)
        assert (array == 2 * values).all()
    assert layout(store, Cells.large) == PLANES
    with store.borrow(Cells.large) as again:
        assert np.shares_memory(array, again)


@pytest.mark.devices("cpu", "wgpu")
def test_a_struct_moves_to_records_once_to_be_lent(store):
    store[Cells.state] = {"tag": 3, "energy": store[Cells.p], "flow": store[Cells.a]}
    values = store[Cells.state]
    with store.borrow(Cells.state) as array:
        assert array.dtype == values.dtype
        assert (array == values).all()
        array["tag"] = 5
    assert layout(store, Cells.state) == "records"
    with store.borrow(Cells.state) as again:
        assert np.shares_memory(array, again)
        assert (again["tag"] == 5).all()


def test_planes_are_filled_and_copied_on_the_device(store):
    shift(store.all(Cells))
    store[Cells.a] = (1, 2, 3)
    store.pin_layout(Cells.b, "aos")
    store.copy(Cells.a, Cells.b)
    double(store.all(Cells), Cells.b)
    store.copy(Cells.b, Cells.a)
    assert (store[Cells.a] == (2, 4, 6)).all()


def test_a_checkpoint_keeps_the_layouts(store, device, tmp_path):
    shift(store.all(Cells)), sample(store.all(Points))
    store.save(tmp_path / "state")
    other = Store(device)
    other.load(tmp_path / "state", Cells, Points)
    sample(other.all(Points))
    assert (layout(other, Cells.a), layout(other, Cells.wide)) == ("records", PLANES)
    assert (other[Cells.wide] == store[Cells.wide]).all()


@pytest.mark.parametrize("capacity", [2**14, 2**21, 1000 * 1008])
def test_planes_start_in_different_cache_sets(capacity):
    length = plane_length(capacity)
    assert capacity <= length < capacity + PAGE // 4
    assert length % BLOCK == 0
    assert len({4 * length * plane % PAGE for plane in range(64)}) == 64
