"""An inspector may round differently from its kernel, which must read the right cell or fail."""

from __future__ import annotations

import numpy as np
import pytest

from relalg import (
    Field,
    Float32,
    Grid2,
    Int32,
    KernelError,
    Relation,
    Row,
    Store,
    Vec2i,
    floor,
    kernel,
    locate,
)
from relalg.distributed import inspector
from relalg.staging import ir
from relalg.staging.passes.rebuild import rebuild

pytestmark = [pytest.mark.ranks(2), pytest.mark.parametrize("periodic", [False, True])]


class Dots(Relation):
    x: Field[Dots, Float32]
    speed: Field[Dots, Float32]
    step: Field[Dots, Float32]
    seen: Field[Dots, Int32]


def mover(store, periodic):
    """One rank has the dot and the other has the cells, each of which holds its own x."""

    class Cells(Grid2, periodic=periodic):
        x: Field[Cells, Int32]

    @kernel
    def look(dot: Row[Dots]) -> None:
        dot.step = step = dot.speed * 0.7  # a second use, which the inspector lacks, stops fusing
        dot.seen = locate(Cells, Vec2i(Int32(floor(dot.x + step)), 0)).x

    store.add(Cells, (64, 1))
    dots = store.add(Dots, 1)
    store.partition(Cells, np.full(64, int(store.comm is not None)))
    store.partition(Dots, [0])
    store[Cells.x] = np.arange(64)[:, None]

    def move(x, speed=0):
        store[Dots.x], store[Dots.speed] = x, speed
        look(dots)
        return store[Dots.seen].item()

    return move


def test_a_coordinate_that_rounds_across_the_edge_of_a_window(comm, periodic):
    moves = [mover(Store("cpu", comm=each), periodic) for each in (comm, None)]
    for place in (8, 0), (-57, 100):  # 13 if the product is rounded, and else just below
        assert moves[0](*place) == moves[1](*place)


def test_a_kernel_that_diverges_from_its_inspector(comm, periodic):
    original = inspector.Inspector.program

    def blind_to_speed(self, *, records):
        def replace(_, node):
            if isinstance(node, ir.LoadField) and node.column is Dots.speed._column:
                zero = ir.Const(node.type, np.float32(0))
                return [ir.Op(node.type, "add", args=(zero, zero))]
            return [node]

        return rebuild(original(self, records=records), replace)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(inspector.Inspector, "program", blind_to_speed)
        move = mover(Store("python", comm=comm), periodic)
        assert [move(20.5, cells / 0.7) for cells in (0, 5, -5)] == [20, 25, 15]
        for cells in 6, -6:
            with pytest.raises(KernelError, match=r"row 0 of Dots: .* rounding .* cell of Cells"):
                move(20.5, cells / 0.7)
