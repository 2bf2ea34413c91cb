"""`argmin`: the writes of the pair with the least value, ties going to the lower id."""

from __future__ import annotations

import numpy as np
import pytest
from support.joins import (
    USUAL,
    Ball,
    Balls,
    Found,
    add_balls,
    brute_force,
    check_find,
    find,
    on_cpu,
    renumber,
    rows_of,
    touching,
    using,
    world,
)

from relalg import (
    Field,
    Float32,
    Float64,
    Int8,
    Int32,
    Int64,
    Query,
    Row,
    Store,
    UInt32,
    Vec3f,
    argmin,
    dot,
    emit,
    fields_of,
    join,
    kernel,
    row_id,
)


class Probes(Ball):
    best: Field[Probes, Float32]
    nearest: Field[Probes, Row[Balls] | None]
    peer: Field[Probes, Row[Probes] | None]
    step: Field[Probes, Vec3f]
    leader: Field[Probes, Row[Probes]]
    followers: Query[Probes, Probes] = Query(lambda p: p.peer)


def square(a, b):
    return dot(b.pos - a.pos, b.pos - a.pos)


@join
def nearest(probe: Row[Probes], ball: Row[Balls]):
    if touching(probe, ball):
        with argmin(Probes.best, probe, square(probe, ball)):
            probe.nearest = ball
            probe.step = ball.pos - probe.pos


def probed(device, balls, probes, *outputs):
    store, balls = world(device, balls, *outputs)
    probes = add_balls(store, Probes, probes, np.random.default_rng(1))
    store[Probes.best] = np.inf
    return store, probes, balls


def winners(store, pairs, others):
    """The least square and its row, for each probe. The earlier value holds against a tie."""
    p, q = store[Probes.pos], store[others.pos]
    best = [(value, -1) for value in store[Probes.best].tolist()]
    for a, b in pairs:
        best[a] = min(best[a], (((p[a] - q[b]) ** 2).sum().item(), b))
    return best


@pytest.mark.sampled
@pytest.mark.long
@pytest.mark.parametrize("traversal", USUAL)
def test_the_nearest_row_wins(device, traversal):
    store, probes, balls = probed(device, *((20, 12) if device == "python" else (300, 200)))
    store[Balls.pos] = store[Balls.pos] // 0.125 * 0.125  # many ties
    store[Probes.best] = np.resize([np.inf, np.inf, 2 / 256], len(probes))
    expected = winners(store, brute_force(store, probes, balls), Balls)
    for _ in range(2):
        using(nearest, traversal)(probes, balls)
        assert rows_of(store, Probes.best, Probes.nearest) == expected
    found = store[Probes.nearest]
    steps = (store[Balls.pos][found] - store[Probes.pos]) * (found >= 0)[:, None]
    np.testing.assert_array_equal(store[Probes.step], steps)
    assert found.min() < 0 < found.max()


@pytest.mark.long
@pytest.mark.parametrize("traversal", ["scan", "box3"])
def test_both_rows_of_a_self_join(device, traversal):
    @join
    def closest(a, b):
        if a != b and touching(a, b):
            for own, other in (a, b), (b, a):
                with argmin(Probes.best, own, square(a, b)):
                    own.peer = other

    store, probes, _ = probed(device, 0, 20 if device == "python" else 300)
    store[Probes.pos] = store[Probes.pos] // 0.125 * 0.125
    store[Probes.peer] = -1
    renumber(store, Probes)
    pairs = [(a, b) for a, b in brute_force(store, probes, probes | probes) if a != b]
    expected = winners(store, pairs, Probes)
    using(closest, traversal)(probes, probes)
    assert rows_of(store, Probes.best, Probes.peer) == expected


@on_cpu
@pytest.mark.parametrize(("side", "seen"), [(0, "higher"), (1, "lower")])
def test_a_one_sided_argmin_in_a_self_join_warns(device, side, seen):
    @join
    def half(a, b):
        own, other = (a, b)[side], (b, a)[side]
        with argmin(Probes.best, own, Float32(row_id(other))):
            own.peer = other

    store, probes, _ = probed(device, 0, 3)
    with pytest.warns(UserWarning, match=f"Probes.best sees only rows with {seen} ids") as caught:
        half(probes, probes)
    assert caught[0].filename == __file__
    assert store[Probes.peer].tolist() == [[0, 1, 2], [0, 0, 0]][side]
    half(probes, probes | probes)  # no self-join, so no warning
    assert store[Probes.peer].tolist() == [0, 0, 0]


@join
def least_radius(probe, ball):
    with argmin(Probes.best, probe, ball.radius):
        probe.nearest = ball
        if ball.count > 0:
            probe.count = ball.count


@pytest.mark.parametrize(
    ("values", "earlier", "best", "row"),
    [
        ([np.nan, 3, np.nan, 2, 2], np.inf, 2, 3),
        ([np.nan, np.nan], np.inf, np.inf, -1),
        ([np.inf, np.inf], np.inf, np.inf, -1),
        ([1, -np.inf, -np.inf], 0, -np.inf, 1),
        ([-2, -3, -3, -1], 0, -3, 1),
        ([0.0, -0.0], 1, 0, 0),
        ([-0.0, 0.0], 1, 0, 0),
        ([1, 2], 1, 1, -1),
        ([1, 2], np.nan, np.nan, -1),
    ],
)
def test_ties_infinities_and_nan(device, values, earlier, best, row):
    store, probes, balls = probed(device, len(values), 1)
    store[Balls.radius], store[Probes.best] = values, earlier
    least_radius(probes, balls)
    np.testing.assert_array_equal(store[Probes.best], [best])
    assert store[Probes.nearest].tolist() == [row]


def test_only_the_winners_conditional_write_lands(device):
    store, probes, balls = probed(device, 3, 2)
    store[Balls.radius], store[Balls.count], store[Probes.count] = [3, 1, 2], [30, 0, 20], -1
    least_radius(probes, balls)
    assert rows_of(store, Probes.nearest, Probes.count) == [(1, -1)] * 2
    store[Balls.radius] = [3, 1, 0]
    least_radius(probes, balls)
    assert rows_of(store, Probes.nearest, Probes.count) == [(2, 20)] * 2


@pytest.mark.long
def test_integers_and_doubles_to_their_limits(device):
    cases = {
        Int8: [126, -128, 5, -128],
        UInt32: [2**32 - 2, 2**31, 2**31 - 1, 2**31 - 1],
        Int64: [2**40 + 1, 2**40, 2**62, 2**40],
        Float64: [1 + 2**-50, 1 + 2**-51, 1 + 2**-52, 1 + 2**-52],
    }
    fields = [(Field(Balls, kind), Field(Probes, kind), Field(Probes, Int32)) for kind in cases]

    @join
    def argmins(ball, probe):
        for value, best, winner in fields:
            with argmin(best, probe, value[ball]):
                winner[probe] = row_id(ball)

    store, probes, balls = probed(device, 4, 1)
    for (value, best, _), values in zip(fields, cases.values(), strict=True):
        store[value], store[best] = values, max(values)
    argmins(balls, probes)
    for (_, best, winner), values in zip(fields, cases.values(), strict=True):
        assert rows_of(store, best, winner) == [(min(values), values.index(min(values)))]


def test_in_a_loop_and_beside_an_emit_and_a_sum(device):
    @join
    def busy(probe, ball):
        if touching(probe, ball):
            ball.count += 1
            for turn in range(row_id(ball) % 4):
                with argmin(Probes.best, probe, square(probe, ball) - turn // 2):
                    probe.nearest, probe.count = ball, turn
            row = emit(Found)
            row.a, row.b = row_id(probe), row_id(ball)

    store, probes, balls = probed(device, 25, 15, Found)
    busy(probes, balls)
    pairs, best = brute_force(store, probes, balls), [(np.inf, -1, 0)] * 15
    p, q = store[Probes.pos], store[Balls.pos]
    for a, b in pairs:
        for turn in range(b % 4):
            best[a] = min(best[a], (((p[a] - q[b]) ** 2).sum() - turn // 2, b, turn))
    assert rows_of(store, Probes.best, Probes.nearest, Probes.count) == best
    assert rows_of(store, Found.a, Found.b) == pairs
    assert store[Balls.count].sum() == len(pairs)


@on_cpu
def test_its_scratch_does_not_show(device, tmp_path):
    store, probes, balls = probed(device, 20, 10)
    declared = fields_of(Probes)
    nearest(probes, balls)
    assert fields_of(Probes) == declared
    assert "the least" not in probes._repr_html_() + repr(store) + repr(probes[0])
    store.save(tmp_path / "saved")
    other = Store(device)
    other.load(tmp_path / "saved", Balls, Probes)
    assert rows_of(other, Probes.nearest) == rows_of(store, Probes.nearest)
    store.load(tmp_path / "saved")
    store[Probes.best] = np.inf
    nearest(store.all(Probes), store.all(Balls))
    assert rows_of(other, Probes.best) == rows_of(store, Probes.best)


@pytest.mark.long
def test_queries_keys_and_indexes_see_what_it_wrote(device):
    @join
    def follow(a, b, sign: float):
        with argmin(Probes.best, a, sign * b.radius):
            a.peer, a.leader, a.pos = b, b, Vec3f(0)

    @kernel
    def count(probe):
        probe.count = sum(1 for _ in probe.followers) + 10 * row_id(probe.leader)

    store, probes, _ = probed(device, 0, 4, Found)
    store[Probes.radius], store[Probes.pos] = [0.1, 0, 0.15, 0.1], np.arange(4)[:, None]
    assert len(check_find(store, using(find, "box3"), probes, probes)) == 4
    for sign, expected in (1, [10, 14, 10, 10]), (-1, [20, 20, 24, 20]):
        follow(probes, probes | probes, sign)
        count(probes)
        assert store[Probes.count].tolist() == expected
    assert len(check_find(store, using(find, "box3"), probes, probes)) == 10


@pytest.mark.long
def test_on_the_rows_of_an_output_that_grows(device):
    least = Field(Found, Float32)

    @join
    def choose(row, ball):
        with argmin(least, row, -Float32((row_id(ball) + row.a) % 7) - 1):
            row.b = row_id(ball)

    store, balls = world(device, 7, Found)
    for scale in (8, 0, 1):
        store[Balls.pos] = np.arange(7)[:, None] * scale / 16
        find(balls, balls)
        choose(store.all(Found), balls)
        np.testing.assert_array_equal(store[Found.b], 6 - store[Found.a])
        assert store[least].tolist() == [-7] * len(brute_force(store, balls, balls))
