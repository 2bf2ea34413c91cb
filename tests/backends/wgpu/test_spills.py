"""Large local arrays in a scratch buffer, which batches of threads use in turn."""

from typing import Literal

import numpy as np
import pytest

from relalg import Array, Field, Float64, Global, Graph, Int8, Int32, Relation, Store, kernel
from relalg.backends.wgpu import spills

pytestmark = pytest.mark.wgpu
total = Global(Int32)


class Rows(Relation):
    n: "Field[Rows, Int32]"


@kernel
def sieve(r) -> None:
    marks, small = Array[Literal[101], bool](False), Array[Literal[67], Int8](0)
    wide = Array[Literal[99], Float64](0)
    for k in range(r.n % 7 + 1):
        marks[(r.n + k) % 101] = True
        small[(r.n + k) % 67] -= Int8(k)
        wide[(r.n + k) % 99] += 2**40 + k
    last = r.n + r.n % 7
    r.n = Int32(marks[last % 101]) + Int32(small[last % 67]) * 2 + Int32(wide[last % 99] - 2**40)
    total.value += r.n


@pytest.mark.parametrize("in_graph", [False, True])
def test_each_thread_has_its_own_arrays_in_every_batch(in_graph, monkeypatch):
    monkeypatch.setattr(spills, "_MOST_BYTES", 1 << 20)  # two workgroups
    store, numbers = Store("wgpu"), np.arange(1300)
    rows = store.add(Rows, len(numbers))
    store[Rows.n] = numbers
    if in_graph:
        (graph := Graph(store)).call(sieve, rows)
        graph.run()
    else:
        sieve(rows)
    assert np.array_equal(store[Rows.n], 1 - numbers % 7)
    assert store[total] == sum(1 - numbers % 7)
