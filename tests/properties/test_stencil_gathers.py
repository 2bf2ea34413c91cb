"""A scatter at fixed offsets, which runs as a gather, equals the oracle and NumPy."""

import numpy as np
import pytest
from support.devices import WIDTHS, cpu_store, eager_store
from support.grid_reads import GRIDS
from support.seeds import seeds

from relalg import (
    Field,
    Float32,
    Global,
    Graph,
    Grid2,
    Int32,
    KernelError,
    Row,
    Store,
    Vec2f,
    exp,
    index,
    kernel,
    minimum,
)

GATHERED = "a gather from the neighbouring cells"
total = Global(Int32)


def followed(cell, path):
    for step in path:
        cell = cell(*step)
    return cell


class Case:
    """Each cell sends small whole numbers along some paths, so every order gives one sum."""

    def __init__(self, seed):
        self.rng = rng = np.random.default_rng(seed)
        axes = int(rng.choice([1, 2, 2, 3]))
        self.shape = (*rng.choice([1, 2, 3, 7], axes - 1), rng.choice([1, 2, 4, 19, 70, 150]))
        self.periodic = tuple(bool(x) for x in rng.random(axes) < 0.3)

        def path():
            moves = [-1, 0, 1] if axes == 3 else [-2, -1, -1, 0, 0, 1, 1, 2]
            return rng.choice(moves, (rng.choice([1, 1, 2, 5 - axes]), axes)).tolist()

        self.sends = sends = [(path(), path(), int(rng.integers(4))) for _ in range(1 + seed % 3)]
        self.leaves = leaves = seed % 4 == 1

        class Cells(GRIDS[axes], periodic=self.periodic):
            u: "Field[Cells, Int32]"
            own: "Field[Cells, Int32]"
            least: "Field[Cells, Int32]"
            du: "Field[Cells, Vec2f]"

        @kernel
        def push(c: Row[Cells], factor: int) -> None:
            c.own = factor * c.u
            total.value += c.u
            c.du[0] -= 1
            if leaves and c.u == 5:
                return
            for k, (to, source, when) in enumerate(sends):
                value = c.own + followed(c, source).u + Int32(index(c)[k % axes])
                if when < 2 or (c.u > 1 if when == 2 else index(c)[-1] != 1):
                    followed(c, to).du[k % 2] += Float32(value)
                    if when == 1:
                        followed(c, to).least = minimum(followed(c, to).least, value)

        self.cells, self.kernel = Cells, push
        self.u = rng.integers(6, size=self.shape)
        self.chosen = np.ones(self.shape, bool)
        if seed % 5 == 0:
            self.chosen[..., : self.shape[-1] // 10] = self.chosen[..., 148:] = False
            self.chosen[6:7] &= axes == 1

    def reached(self, at, path):
        for step in path:
            moved = at + step
            at = np.where(self.periodic, moved % self.shape, moved.clip(0, np.add(self.shape, -1)))
        return tuple(at.T)

    def expected(self):
        du, least = np.zeros((*self.shape, 2)), np.full(self.shape, 9)
        du[self.chosen, 0] -= 1
        for k, (to, source, when) in enumerate(self.sends):
            tests = True, True, self.u > 1, np.indices(self.shape)[-1] != 1
            at = np.argwhere(self.chosen & tests[when] & ~(self.leaves & (self.u == 5)))
            value = 3 * self.u[tuple(at.T)] + self.u[self.reached(at, source)]
            value += at[:, k % len(self.shape)]
            np.add.at(du[..., k % 2], self.reached(at, to), value)
            if when == 1:
                np.minimum.at(least, self.reached(at, to), value)
        return du, least, np.where(self.chosen, 3 * self.u, -1), self.u[self.chosen].sum()

    def check(self, store):
        cells = self.cells
        rows = store.add(cells, self.shape)
        rows = rows if self.chosen.all() else rows.where(self.chosen)
        store[cells.u], store[cells.least], store[cells.own] = self.u, 9, -1
        self.kernel(rows, 3)
        found = store[cells.du], store[cells.least], store[cells.own], store[total]
        for each, expected in zip(found, self.expected(), strict=True):
            np.testing.assert_array_equal(each, expected)
        return rows


@pytest.mark.parametrize("seed", seeds(24))
def test_random_paths_on_the_cpu(seed):
    case = Case(seed)
    case.check(Store("python"))
    rows = case.check(cpu_store(WIDTHS[seed // 3 % 3], scatter="gather"))
    assert "scattered" not in case.kernel.explain(rows, 3)


@pytest.mark.devices("wgpu", "cuda")
@pytest.mark.parametrize("seed", seeds(6))
def test_random_paths_on_a_gpu(device, seed):
    Case(seed).check(eager_store(device))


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
