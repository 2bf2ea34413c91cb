from __future__ import annotations

import numpy as np
import pytest

from relalg import (
    Field,
    Global,
    Grid2,
    Grid3,
    Int32,
    Int64,
    Row,
    SchemaError,
    StagingError,
    Store,
    UInt64,
    Vec2i,
    Vec3i,
    affine,
    grid_size,
    index,
    kernel,
    locate,
    row_id,
)


class Channel(Grid2, periodic=(True, False)):
    pass


class Plane(Channel):
    """Keeps its base's axes."""


class Block(Grid3, periodic=(False, False, True)):
    pass


X, Y = np.indices((5, 3))


def in_plane(x, y):
    return (x % 5 * 3 + np.clip(y, 0, 2)).tolist()


def reached(store, find, kind=Row[Plane]):
    """For each cell of a plane, what a function of it gives."""
    cells, out = store.add(Plane, (5, 3)), Field(Plane, kind)

    @kernel
    def look(c):
        out[c] = find(c)

    look(cells)
    return store[out].tolist()


@pytest.mark.parametrize(
    ("dx", "dy"),
    [(0, 0), (1, -1), (-7, 2), (2**31, -(2**31)), (2**61, 2**61)],
)
def test_offsets_wrap_or_clamp(store, dx, dy):
    expected = in_plane(X + dx % 5, Y + min(max(dy, -9), 9))
    assert reached(store, lambda c: c(dx, dy)) == expected
    assert [row_id(c(dx, dy)) for c in store.all(Plane)] == np.ravel(expected).tolist()


def test_offsets_may_vary_by_row(store):
    found = reached(store, lambda c: c(index(c).y * -(2**30), Int64(index(c).x - 2) << 40))
    assert found == in_plane(X - Y * 2**30, Y + (X - 2) * 9)


@pytest.mark.parametrize(
    ("scalar", "step"), [(Int64, 2**63 - 1), (Int64, -(2**63)), (UInt64, 2**64 - 1)]
)
def test_offsets_at_the_ends_of_64_bits(store, scalar, step):
    far = Global(scalar, step)
    found = reached(store, lambda c: c(far.value, far.value))
    assert found == in_plane(X + step % 5, Y + (9 if step > 0 else -9))


def test_each_step_clamps(store):
    assert reached(store, lambda c: c(0, 1)(0, -1)) == in_plane(X, np.minimum(Y, 1))


def test_locate_wraps_or_clamps(store):
    assert reached(store, lambda c: locate(Channel, 3 * index(c) - 4)) == in_plane(
        3 * X - 4, 3 * Y - 4
    )


def test_affine_maps_between_grids(store):
    store.add(Block, (2, 8, 4))
    found = reached(
        store, lambda c: index(affine(Block, [[0, 0], [2, -1], [0, 1]], [1, 1, -6], c)), Vec3i
    )
    assert found == np.stack([X * 0 + 1, np.clip(2 * X - Y + 1, 0, 7), (Y - 6) % 4], -1).tolist()


def test_the_size_is_each_store_s_own(store):
    size = Field(Plane, Vec2i)

    @kernel
    def measure(c):
        size[c] = grid_size(c) + grid_size(Channel)

    for each, shape in ((store, (2, 3)), (Store("cpu"), (4, 1))):
        measure(each.add(Plane, shape))
        assert each[size][0, 0].tolist() == [2 * n for n in shape]


def test_row_id_counts_through_the_flattened_array(store):
    assert reached(store, row_id, Int32) == np.arange(15).reshape(5, 3).tolist()


@pytest.mark.parametrize(
    "mistake",
    [
        lambda c: c(0.5, 0),
        lambda c: c(1),
        lambda c: c(2**63 - 1, 0),
        lambda c: locate(Plane, (1, 2)),
        lambda c: affine(Plane, [[1, 0]], [0], c),
        lambda c: affine(Plane, [[0.5, 0], [0, 1]], [0, 0], c),
    ],
)
def test_mistakes_are_refused(mistake):
    with pytest.raises(StagingError):
        reached(Store("python"), mistake)


def test_periodic_needs_a_truth_for_each_axis():
    with pytest.raises(SchemaError, match="tuple of 3"):

        class Wrong(Grid3, periodic=(True, False)):
            pass
