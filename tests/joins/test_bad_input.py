"""Awkward data gives the scan's answer, or a quick error that loses nothing."""

from __future__ import annotations

import numpy as np
import pytest
from support.devices import COMPILED, eager_store
from support.joins import (
    GRID,
    TREE,
    UNIT,
    USUAL,
    Balls,
    Found,
    Others,
    Tiles,
    add_balls,
    box,
    brute_force,
    check_find,
    covered,
    find,
    on_cpu,
    point,
    rows_of,
    touching,
    using,
    world,
)

from relalg import (
    BVH,
    Box3,
    DataError,
    Global,
    Int32,
    KernelError,
    Scan,
    SpatialHash,
    VerificationError,
    emit,
    floor,
    join,
    row_id,
)
from relalg.spatial import log

met = Global(Int32)
WITH_FLOOR = SpatialHash(covered(), huge=lambda ball: ball.radius > 1)


def found(store):
    return rows_of(store, Found.a, Found.b)


@pytest.mark.parametrize("traversal", USUAL)
def test_empty_tables_and_subsets(device, traversal):
    store, balls = world(device, 5, Found, Others)
    store.add(Tiles, (0, 4))
    way, none = using(find, traversal), balls.where(balls.ids() < 0)
    for empty in store.all(Others), store.all(Tiles), none:
        for left, right in (empty, empty), (balls, empty), (empty, balls):
            way(balls, balls)
            assert len(store.all(Found)) >= 5
            way(left, right)
            assert found(store) == []
            if device != "cpu":
                return
    check_find(store, way, balls, balls)


@pytest.mark.sampled
@pytest.mark.long
@pytest.mark.parametrize("traversal", USUAL)
@pytest.mark.parametrize("value", [0, np.nan, np.inf, -1e30, 3e38])
def test_every_row_at_one_place(device, traversal, value):
    count = 6 if device == "python" else 200
    store, balls = world(device, count, Found)
    store[Balls.pos] = value
    pairs = check_find(store, using(find, traversal), balls, balls)
    assert len(pairs) == (count * (count + 1) // 2 if np.isfinite(value) else 0)


@pytest.mark.long
@pytest.mark.parametrize("traversal", ["box3", "sphere"])
def test_a_volume_may_be_boundless(device, traversal):
    store, balls = world(device, 14, Found)
    store[Balls.radius] = [0, np.inf, 1e30, np.nan, 3e38, 1e19, UNIT] * 2
    assert len(check_find(store, using(find, traversal), balls, balls)) > 50


@pytest.mark.long
def test_cells_on_both_sides_of_zero(device):
    store, balls = world(device, 2, Found)
    store[Balls.pos], store[Balls.radius] = [[-0.3, 0, 0], [0.2, 0, 0]], 0.3
    near = SpatialHash(lambda b: (Int32(floor(b.pos.x - 0.6)), Int32(floor(b.pos.x + 0.6))))
    find.using(near, SpatialHash(lambda b: Int32(floor(b.pos.x))))(balls, balls)
    assert found(store) == [(0, 0), (0, 1), (1, 1)]


@pytest.mark.long
@pytest.mark.devices(*COMPILED)
@pytest.mark.parametrize("traversal", ["box3", "huge"])
@pytest.mark.parametrize("floor_id", [0, -1])
def test_one_row_that_meets_all_of_many(device, traversal, floor_id):
    count = 20_000
    store, balls = world(device, count, Found)
    pos, radius = np.indices((20, 25, 40)).reshape(3, -1).T, np.zeros(count)
    radius[floor_id] = 100
    store[Balls.pos], store[Balls.radius] = pos, radius
    index = TREE if traversal == "box3" else WITH_FLOOR
    find.using(index, index)(balls, balls)
    ids = np.arange(count)
    ends = np.sort([np.r_[ids, ids], np.r_[ids, np.full(count, ids[floor_id])]], axis=0)
    np.testing.assert_array_equal([store[Found.a], store[Found.b]], np.unique(ends, axis=1))


@pytest.mark.parametrize("radius", [7, 1e6, 1e30, np.inf])
def test_too_large_a_range_is_an_error_that_names_the_row(device, radius):
    store, balls = world(device, 8, Found)
    way = find.using(GRID, GRID)
    before = check_find(store, way, balls, balls)
    store[Balls.radius] = np.where(np.arange(8) >= 5, radius, 0)
    with pytest.raises(DataError, match=r"Balls\[5\] over 32,768 cells.*larger.*huge="):
        way(balls, balls)
    assert found(store) == before
    check_find(store, find.using(WITH_FLOOR, WITH_FLOOR), balls, balls)


@on_cpu
def test_too_many_cells_in_all(device, monkeypatch):
    store, balls = world(device, 100, Found)
    store[Balls.radius] = 4 * (np.arange(100) < 10)
    monkeypatch.setattr(log, "memory", lambda: 10**6)
    with pytest.raises(DataError, match=r"cells in all.*larger"):
        find.using(GRID, GRID)(balls, balls)


@pytest.mark.devices(*COMPILED)
@pytest.mark.parametrize("traversal", USUAL)
def test_too_many_pairs_leave_the_earlier_output_whole(device, traversal, monkeypatch):
    store, balls = world(device, 1500, Found)
    way, pos = using(find, traversal), store[Balls.pos]
    before = check_find(store, way, balls, balls)
    monkeypatch.setattr(log, "memory", lambda: 10**7)
    store[Balls.pos] = 0
    with pytest.raises(DataError, match=r"find acts on more than .* memory holds"):
        way(balls, balls)
    assert found(store) == before
    store[Balls.pos] = pos[::-1]
    check_find(store, way, balls, balls)


def test_too_many_rows_leave_everything_as_it_was(device, monkeypatch):
    @join
    def spray(a, b, count: int):
        met.value += 1
        a.count += 1
        for i in range(count):
            emit(Found).a = i

    store, balls = world(device, 2, Found)
    spray(balls, balls, 2)
    monkeypatch.setattr(log, "memory", lambda: 10**3)
    with pytest.raises(DataError, match=r"spray emits more than .* rows of Found"):
        spray(balls, balls, 200)
    assert store[Found.a].tolist() == [0, 1] * 3
    assert (store[met], store[Balls.count].tolist()) == (3, [2, 1])


def narrow(ball):
    return Box3.around(ball.pos, margin=ball.radius / 4)


@pytest.mark.long
@pytest.mark.parametrize("index", [BVH(narrow), SpatialHash(point())], ids=["tree", "hash"])
def test_verify_names_the_first_pair_that_is_missed(device, index):
    store, balls = world(device, 4, Found)
    store[Balls.pos], store[Balls.radius] = np.array([5, 0.1, 9, 0.05])[:, None], 0.25
    way = find.using(index, index, verify=True)
    before = check_find(store, way, balls, balls)
    store[Balls.pos] = np.array([5, 0.1, 4.8, -0.1])[:, None]
    with pytest.raises(VerificationError, match=r"Balls\[0\] and Balls\[2\].*and 1 more") as caught:
        way(balls, balls)
    assert repr(index) in str(caught.value)
    assert found(store) == before


@on_cpu
def test_verify_counts_nothing_twice_and_changes_nothing_if_it_fails(device, capfd):
    @join
    def count(a, b):
        if touching(a, b):
            met.value += 1
            print("pair")

    store, balls = world(device, 30)
    count.using(TREE, TREE, verify=True)(balls, balls)
    with pytest.raises(VerificationError):
        count.using(Scan(narrow), BVH(narrow), verify=True)(balls, balls)
    assert (
        store[met] == len(brute_force(store, balls, balls)) == capfd.readouterr().out.count("pair")
    )


@pytest.mark.long
@pytest.mark.parametrize("emits", [False, True])
def test_a_failed_assert_names_the_pair(device, emits):
    @join
    def apart(a, b):
        if touching(a, b):
            assert a.count + b.count != 3, f"gap {b.radius}"
            if emits:
                emit(Found).a = row_id(a)

    store, balls = world(device, 6, Found)
    others = add_balls(store, Others, 9, np.random.default_rng(0))
    store[Balls.radius], store[Others.radius] = 9, 0.5
    way = apart.using(TREE, TREE) if emits else apart
    way(balls, others)
    before = found(store)
    store[Balls.count], store[Others.count] = np.eye(6, dtype=int)[4], 2 * np.eye(9, dtype=int)[7]
    with pytest.raises(KernelError, match=r"Balls\[4\] and Others\[7\].*gap 0\.5") as caught:
        way(balls, others)
    assert "assert a.count + b.count != 3" in str(caught.value)
    assert found(store) == before


@pytest.mark.long
def test_a_failure_in_an_index_names_the_row(device):
    def checked(ball):
        assert ball.count == 0
        return box(ball)

    store, balls = world(device, 6, Found)
    way = find.using(TREE, BVH(checked))
    store[Balls.count] = np.eye(6, dtype=int)[3]
    for _ in range(2):
        with pytest.raises(KernelError, match=r"Balls\[3\]"):
            way(balls, balls)
    store[Balls.count] = 0
    check_find(store, way, balls, balls)


@pytest.mark.long
def test_what_a_guard_protects_is_not_computed_early(device):
    @join
    def guarded(a, b, divisor: int):
        for ball in a, b:
            if 0 < ball.count < 3:
                met.value += 12 // ball.count + Int32(ball.pos[ball.count]) + (1 << ball.count)
            if ball.count != -1 and divisor != 0:
                met.value += 12 % Int32(divisor)
            if ball.count > 0:
                met.value += Int32(-(2**31)) // ball.count % 2

    store = eager_store(device)
    balls = store.add(Balls, 4)
    store[Balls.count], store[Balls.pos] = [0, -1, 2, 2**30], (1, 2, 3)
    guarded(balls, balls | balls, 0)
    assert store[met] == 8 * (6 + 3 + 4)


@pytest.mark.devices(*COMPILED)
def test_a_point_does_not_search_far_for_a_few_wide_ranges(device):
    """With a look-up for each cell of the widest range, a software adapter would give up."""
    store, balls = world(device, 2, Found)
    points = store.add(Others, 3)
    store[Balls.pos], store[Balls.radius] = [[0], [1000]], 5.5
    store[Others.pos] = [[1001], [500], [-2]]
    assert check_find(store, find.using(GRID, Scan(point())), balls, points) == [(0, 2), (1, 0)]
