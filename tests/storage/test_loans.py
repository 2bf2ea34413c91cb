"""Borrowed arrays work with SciPy and DLPack."""

from __future__ import annotations

import numpy as np
import pytest
from scipy import fft, sparse
from scipy.sparse.linalg import LinearOperator, cg, spsolve
from support.devices import COMPILED, eager_store
from support.lent import assign, library, on_host

from relalg import (
    Field,
    Float64,
    Graph,
    Grid2,
    Int8,
    Mat2d,
    Query,
    Relation,
    Row,
    Store,
    Vec3f,
    kernel,
)

pytestmark = pytest.mark.devices(*COMPILED)


class Nodes(Relation):
    u: Field[Nodes, Float64]
    v: Field[Nodes, Float64]
    tag: Field[Nodes, Int8]
    pos: Field[Nodes, Vec3f]
    links: Query[Nodes, Links] = Query(lambda link: link.tail)


class Links(Relation):
    tail: Field[Links, Row[Nodes]]
    head: Field[Links, Row[Nodes]]


class Cells(Grid2, periodic=True):
    heat: Field[Cells, Float64]
    stress: Field[Cells, Mat2d]


@kernel
def multiply(n: Row[Nodes]) -> None:
    n.v = 3 * n.u - sum(link.head.u for link in n.links)


@kernel
def double(row, values) -> None:
    values[row] = 2 * values[row]


def ring(store, size=50):
    order = np.random.default_rng(0).permutation(size)
    tails, heads = np.r_[order, order], np.r_[np.roll(order, 1), np.roll(order, -1)]
    nodes, _ = store.add(Nodes, size), store.add(Links, 2 * size)
    store[Links.tail], store[Links.head] = tails, heads
    multiply(nodes)  # which renumbers the rows
    return nodes, 3 * sparse.eye(size) - sparse.csr_matrix((np.ones(2 * size), (tails, heads)))


@pytest.mark.parametrize("order", ["host", "storage"])
def test_scipy_iterates_with_a_kernel(order, device):
    store, b = eager_store(device, synchronous=False), np.arange(50.0)
    nodes, matrix = ring(store)
    with store.borrow(Nodes.u, order=order) as u, store.borrow(Nodes.v, order=order) as v:

        def apply(x):
            assign(u, x)
            multiply(nodes)
            return on_host(v)

        solution, failed = cg(LinearOperator((50, 50), apply, dtype=float), b, rtol=1e-12)
        assign(u, solution)
    assert not failed
    np.testing.assert_allclose(store[Nodes.u], spsolve(matrix.tocsr(), b))


def test_an_fft_transforms_a_grid(device):
    store, start = Store(device), np.random.default_rng(0).random((6, 21))
    store.add(Cells, start.shape)
    store[Cells.heat] = start
    with store.borrow(Cells.heat) as heat:
        transform = library(heat).fft if device == "cuda" else fft
        shift = library(heat).asarray(np.exp(-2j * np.pi * fft.fftfreq(21)))
        heat[...] = transform.ifft2(transform.fft2(heat) * shift).real
    np.testing.assert_allclose(store[Cells.heat], np.roll(start, 1, axis=1))


@pytest.mark.devices("cpu", "wgpu")  # NumPy cannot take in a CUDA array
@pytest.mark.parametrize("layout", [None, "aos", "soa", "blocks"])
@pytest.mark.parametrize("order", ["host", "storage"])
def test_dlpack_shares_a_borrowed_array(layout, order, device):
    store = eager_store(device, synchronous=False)
    ring(store)
    store.add(Cells, (3, 5))
    for relation in (Nodes, Cells) if layout else ():
        store.pin_layout(relation, layout)
    for field in (Nodes.pos, Nodes.tag, Cells.stress):
        shape = store[field].shape
        store[field] = values = np.arange(np.prod(shape)).reshape(shape) % 60
        with store.borrow(field, order=order) as array:
            shared = np.from_dlpack(array)
            assert np.shares_memory(shared, array)
            double(store.all(field.relation), field)
            assert np.array_equal(shared, 2 * values)
            if shared.flags.writeable:  # NumPy before 2.2.5 imports every tensor as read-only
                shared[...] = 7
            else:
                array[...] = 7
        assert (store[field] == 7).all()


@pytest.mark.devices("python", "cpu", "wgpu")  # a store loads no CUDA array
@pytest.mark.parametrize("layout", [None, "aos", "soa", "blocks"])
def test_a_field_is_loaded_from_a_view_of_itself(layout, device):
    store = eager_store(device)
    store.add(Nodes, 37), store.add(Cells, (21, 21))
    for relation in (Nodes, Cells) if layout else ():
        store.pin_layout(relation, layout)
    for field, view in [
        (Cells.heat, lambda a: a.T),
        (Cells.heat, lambda a: np.from_dlpack(a)[::-1, ::-1]),
        (Cells.heat, lambda a: a[:, 3]),
        (Cells.stress, lambda a: a.swapaxes(-1, -2)),
        (Cells.stress, lambda a: a[2, 2].T),
        (Nodes.u, lambda a: a[::-1]),
        (Nodes.pos, lambda a: a[:, ::-1]),
        (Nodes.pos, lambda a: a[0, ::-1]),
    ]:
        shape = store[field].shape
        store[field] = values = np.arange(np.prod(shape)).reshape(shape)
        with store.borrow(field, order="storage") as array:
            store[field] = view(array)
            assert np.array_equal(array, np.broadcast_to(view(values), shape))
        assert np.array_equal(store[field], np.broadcast_to(view(values), shape))


@pytest.mark.devices("python", "cpu", "wgpu")
def test_parts_graphs_and_swapped_fields_are_loaded_from_views(device):
    store, ramp = eager_store(device), np.arange(37.0)
    store.add(Nodes, 37)
    store[Nodes.u], graph = ramp, Graph(store)
    with store.borrow(Nodes.u, order="storage") as array:
        graph.call(store.__setitem__, Nodes.u, array[::-1])
        store.load_part(Nodes.u, np.arange(1, 37), array[:-1])
        assert array.tolist() == [0, *ramp[:-1]]
        graph.run()
    assert store[Nodes.u].tolist() == ramp[::-1].tolist()
    store.swap(Nodes.u, Nodes.v)  # so the array now shows the other field
    expected = array[::-1].tolist()
    store[Nodes.v] = array[::-1]
    assert store[Nodes.v].tolist() == expected
