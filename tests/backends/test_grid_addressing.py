"""A grid's ids, positions and coordinates, against NumPy's own indexing."""

import numpy as np
import pytest

from relalg import DataError, Grid2, Store, affine
from relalg.backends.grid import SHORT_LINE, GridAddressing, stepped
from relalg.staging.analysis.stencils import Affine

SHAPES = [(1, 1), (3, 16), (4, 17), (2, 3, 5), (3, 13), (2, 2, 150)]


@pytest.mark.parametrize("shape", SHAPES)
def test_ids_positions_and_coordinates_name_the_same_cells(shape):
    grid = GridAddressing(shape, (False,) * len(shape), 16)
    cells, ids = np.indices(shape).reshape(len(shape), -1), np.arange(np.prod(shape))
    positions = grid.without_padding(np.arange(grid.capacity)).ravel()
    np.testing.assert_array_equal(grid.positions_of(np.r_[ids, -1]), np.r_[positions, -1])
    np.testing.assert_array_equal(grid.ids_at(np.r_[positions, -1]), np.r_[ids, -1])
    np.testing.assert_array_equal(grid.cell_with_id(ids), cells)
    np.testing.assert_array_equal(grid.cell_at(positions), cells)
    np.testing.assert_array_equal(grid.id_of_cell(cells), ids)
    np.testing.assert_array_equal(grid.position_of_cell(cells), positions)


def test_lines_are_padded_to_whole_blocks_unless_they_are_short():
    for length in range(1, 200):
        pitch = GridAddressing((2, length), (False, False), 16).pitch
        assert length <= pitch <= min(length * 9 / 8, length + 15)
        assert pitch % 16 == 0 or pitch == length < SHORT_LINE


@pytest.mark.parametrize("periodic", [(False, False), (True, False), (False, True), (True, True)])
def test_coordinates_outside_are_wrapped_or_clamped(periodic):
    grid, modes = GridAddressing((3, 5), periodic, 16), ["wrap" if x else "clip" for x in periodic]
    cells = np.indices((30, 30)).reshape(2, -1) - 15
    wanted = np.ravel_multi_index(cells, (3, 5), modes)
    np.testing.assert_array_equal(grid.id_of_cell(cells), wanted)
    assert [grid.id_of_cell(cell) for cell in cells.T.tolist()] == wanted.tolist()


def test_an_offset_of_any_size_has_a_short_equivalent():
    grid, far = GridAddressing((3, 5), (True, False), 16), (10**30, -(10**30))
    assert grid.shortest(far) == (1, -5)
    assert grid.inside(far) == [1, 0]


def test_an_affine_step_is_a_matrix_product():
    step, cells = Affine(None, ((2, -1), (0, 3)), (4, -7)), np.indices((3, 4)).reshape(2, -1)
    wanted = np.array(step.matrix) @ cells + np.array(step.offset)[:, None]
    np.testing.assert_array_equal(stepped(step, cells), wanted)


class Fine(Grid2): ...


class Coarse(Grid2): ...


def test_the_host_finds_no_cell_in_an_empty_grid():
    store = Store("python")
    fine, _ = store.add(Fine, (2, 2)), store.add(Coarse)
    with pytest.raises(DataError, match="Coarse has no cells"):
        affine(Coarse, [[1, 0], [0, 1]], [0, 0], fine[0])
