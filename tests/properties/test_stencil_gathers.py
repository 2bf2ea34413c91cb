"""A scatter at fixed offsets, which runs as a gather, equals the oracle and NumPy."""

import operator

import numpy as np
import pytest
from support.devices import WIDTHS, cpu_store, eager_store
from support.seeds import seeds
from support.stencils import Scatters

from relalg import (
    Field,
    Float32,
    Graph,
    Grid2,
    KernelError,
    Row,
    Store,
    exp,
    grid_size,
    index,
    kernel,
)

GATHERED = "a gather from the neighbouring cells"


@pytest.mark.parametrize("seed", seeds(24))
def test_random_paths_on_the_cpu(seed):
    case = Scatters(seed)
    case.check(Store("python"))
    rows = case.check(cpu_store(WIDTHS[seed // 3 % 3], scatter="gather"))
    assert "scattered" not in case.kernel.explain(rows, 3)


@pytest.mark.devices("wgpu", "cuda")
@pytest.mark.parametrize("seed", seeds(6))
def test_random_paths_on_a_gpu(device, seed):
    Scatters(seed).check(eager_store(device))


class Cells(Grid2):
    u: "Field[Cells, Float32]"
    du: "Field[Cells, Float32]"


@kernel
def spread(c: Row[Cells]) -> None:
    for cell in c(1, 0), c(-1, 0), c(0, 1), c(0, -1):
        cell.du += 0.25 * c.u


@kernel
def blur(c: Row[Cells]) -> None:
    for i in range(-2, 3):
        for j in range(-2, 3):
            c(i, j).du += c.u * (3 + i + 5 * j)


@kernel
def move(c: Row[Cells]) -> None:
    c(0, 1).du += c.u
    c.u = 0


@kernel
def costly(c: Row[Cells]) -> None:
    value = exp(-exp(-exp(-exp(-c.u))))
    for cell in c(1, 0), c(-1, 0), c(0, 1), c(0, -1):
        cell.du += value


@kernel
def checked(c: Row[Cells]) -> None:
    assert c.u < 100
    c(0, 1).du += c.u


def filled(store, shape=(9, 40)):
    cells = store.add(Cells, shape)
    store[Cells.u] = np.random.default_rng(0).integers(9, size=shape)
    return cells


@pytest.mark.devices("cpu", "wgpu", "cuda")
@pytest.mark.parametrize("push", [spread, blur, move, costly, checked], ids=lambda x: x.__name__)
def test_it_is_gathered_only_where_that_is_right_and_pays(device, push):
    store, oracle = eager_store(device), Store("python")
    push(cells := filled(store)), push(filled(oracle))
    np.testing.assert_allclose(store[Cells.du], oracle[Cells.du], rtol=1e-5)
    assert (GATHERED in push.explain(cells)) == (push not in (move, costly))


def test_a_failure_names_the_cell_that_sends():
    cells = filled(store := cpu_store())
    store[Cells.u] = 100 * (np.arange(360) == 47).reshape(9, 40)
    with pytest.raises(KernelError, match="row 47"):
        checked(cells)


def test_a_subset_is_gathered_only_if_it_is_a_large_box():
    box, small = np.pad(np.ones((6, 37), bool), ((1, 2), (3, 0))), np.zeros((9, 40), bool)
    holed, small[2:4, 5:9] = box.copy(), True
    holed[4, 20] = False
    for chosen in box, small, holed:
        store, oracle = cpu_store(), Store("python")
        spread(cells := filled(store).where(chosen)), spread(filled(oracle).where(chosen))
        np.testing.assert_array_equal(store[Cells.du], oracle[Cells.du])
        assert (GATHERED in spread.explain(cells)) == (chosen is box)


@pytest.mark.slow
def test_a_gathered_scatter_is_fused_and_tiled_in_time():
    @kernel
    def damp(c: Row[Cells]) -> None:
        c.du *= 0.5

    def run(store):
        cells, graph = filled(store, (64, 130)), Graph(store)
        with graph.repeat(4):
            graph.call(spread, cells), graph.call(damp, cells), graph.swap(Cells.u, Cells.du)
        graph.run()
        return graph

    store, oracle = cpu_store(), Store("python")
    text = run(store).explain()
    run(oracle)
    np.testing.assert_array_equal(store[Cells.u], oracle[Cells.u])
    assert "spread + damp" in text
    assert "tiled" in text


@pytest.mark.devices("cpu", "wgpu", "cuda")
def test_a_cell_and_its_neighbour_take_the_same_branch(device):
    kept = Field(Cells, Float32)

    @kernel
    def hand_on(c: Row[Cells]) -> None:
        kept[c] = square = c.u * c.u  # it is rounded for this use, which the neighbour drops
        if square - (1 + 2**-11) > 0:
            c.du -= 1
            c(0, 1).du += 1

    store = eager_store(device)
    cells = store.add(Cells, (2, 40))
    store[Cells.u] = 1 + 2**-12
    hand_on(cells)
    assert GATHERED in hand_on.explain(cells)
    assert not store[Cells.du].any()


@pytest.mark.parametrize("seed", seeds(12))
def test_a_test_for_a_wall_is_settled_rightly_in_the_interior(seed):
    rng, shape = np.random.default_rng(seed), (6, (40, 140)[seed // 6 % 2])
    compare = [operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne][
        seed % 6
    ]
    axis, moved, bound, from_end = rng.integers((2, 2, 3, 2)).tolist()

    def holds(at, size):
        return compare(at[axis] + moved, size[axis] - bound if from_end else bound)

    @kernel
    def mark(c: Row[Cells]) -> None:
        c.du = c(0, 1).u if holds(index(c), grid_size(c)) else -1.0

    store = cpu_store()
    cells, store[Cells.u] = store.add(Cells, shape), 1
    mark(cells)
    np.testing.assert_array_equal(store[Cells.du] > 0, holds(np.indices(shape), shape))
