"""The generic kernels of misuse_generic.py run, and refuse what only staging can see."""

import numpy as np
import pytest
from misuse_generic import Flat, FlatEdges, Solid, SolidEdges, shrink, weigh

from relalg import RelalgError, Store


def add(store, verts, edges):
    store.add(verts, 3)
    store.add(edges, 2)
    store[edges.tail], store[edges.weight] = [2, 1], [10, 100]
    store[verts.heat], store[verts.pos] = [1, 2, 3], 4


def test_one_kernel_runs_on_each_subclass(device):
    store = Store(device)
    for verts, edges in (Flat, FlatEdges), (Solid, SolidEdges):
        add(store, verts, edges)
        weigh(store.all(edges), verts.heat, edges.flow)
        shrink(store.all(verts))
        assert store[edges.flow].tolist() == [30, 200]
    np.testing.assert_array_equal(store[Flat.pos], np.full((3, 2), 2, np.float32), strict=True)
    np.testing.assert_array_equal(store[Solid.pos], np.full((3, 3), 2.0), strict=True)


@pytest.mark.parametrize(
    ("out", "message"), [(Solid.heat, "a field of Edges"), (FlatEdges.flow, "FlatEdges.flow")]
)
def test_a_field_of_another_table_is_refused(out, message):
    store = Store("python")
    add(store, Flat, FlatEdges)
    add(store, Solid, SolidEdges)
    with pytest.raises(RelalgError, match=message):
        weigh(store.all(SolidEdges), Solid.heat, out)
