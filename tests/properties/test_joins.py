"""Every traversal gives brute force's rows, in its order, as the rows move and go astray."""

import numpy as np
import pytest
from support.devices import DEVICES, EACH_WIDTH, eager_store
from support.joins import (
    TRAVERSALS,
    UNIT,
    USUAL,
    WIDTH,
    Balls,
    Found,
    Others,
    Tiles,
    add_balls,
    check_find,
    find,
    load,
    mostly_long,
    positions,
    renumber,
    scattered,
    using,
)
from support.seeds import seeds

ARRANGEMENTS = ("self", "tables", "subsets", "own-subset", "grid", "renumbered", "copies")
FAR = (np.nan, np.inf, -np.inf, 1e30, -1e30, 3e38, -3e38, 2**31 * WIDTH, -(2**31) * WIDTH)


def arrange(store, arrangement, count, rng):
    """The two sets, and the relations that they are of."""
    balls = add_balls(store, Balls, count, rng)
    some, more = (balls.where(rng.random(count) < share) for share in (0.6, 0.8))
    match arrangement:
        case "tables":
            size = int(count * rng.choice([0.3, 1.5]))
            return balls, add_balls(store, Others, size, rng), (Balls, Others)
        case "grid":
            tiles = add_balls(store, Tiles, (count // 5, 5), rng)
            return tiles, (tiles, balls)[rng.integers(2)], (Tiles, Balls)
        case "subsets":
            return some, more, (Balls,)
        case "own-subset":
            return more, more, (Balls,)
        case "copies":  # equal, but not one object, so this is no self-join
            return balls, balls | some, (Balls,)
    return balls, balls, (Balls,)


def nudged(rng, pos):
    return pos + rng.integers(-1, 2, pos.shape) * UNIT


def jumbled(rng, pos):
    return scattered(rng, len(pos))


def clustered(rng, pos):
    """Too sparse for a bin to each cell."""
    return scattered(rng, len(pos)) + rng.choice([-4096, 0, 4096], (len(pos), 1))


def astray(rng, pos):
    pos = scattered(rng, len(pos))
    for value in rng.choice(FAR, 5, replace=False):
        twins = rng.choice(len(pos), 2)
        pos[twins] = np.where(rng.random(3) < 0.6, value, 0)
    return pos


def collinear(rng, pos):
    return scattered(rng, len(pos))[:, :1] * rng.integers(0, 3, 3)


def coincident(rng, pos):
    return np.where(rng.random((len(pos), 1)) < 0.5, -UNIT, pos)


MOTIONS = (nudged, nudged, clustered, astray, astray, jumbled, collinear, coincident)


def check_motion(store, traversal, arrangement, count, rng, motions):
    store.add(Found)
    left, right, relations = arrange(store, arrangement, count, rng)
    way, found = using(find, traversal), 0
    for step, move in enumerate((None, *motions)):
        if arrangement == "renumbered" and step % 2 == 0:
            renumber(store, Balls, step)
        for relation in relations if move else ():
            load(store, relation.pos, move(rng, positions(store, store.all(relation))))
        found += sum(a != b for a, b in check_find(store, way, left, right))
    assert found


@pytest.mark.sampled
@pytest.mark.slow("python")
@pytest.mark.parametrize("seed", seeds(1))
@pytest.mark.parametrize("traversal", mostly_long(TRAVERSALS, [*USUAL, "point-range3"]))
def test_a_traversal_finds_what_brute_force_does(device, traversal, seed):
    numbers = seed, DEVICES.index(device), list(TRAVERSALS).index(traversal)
    rng, arrangement = np.random.default_rng(numbers), sum(numbers) % len(ARRANGEMENTS)
    count, motions = int(rng.integers(40, 300)), MOTIONS
    if device == "python":
        count, motions = 15, (nudged, astray, (clustered, collinear, coincident)[rng.integers(3)])
    check_motion(eager_store(device), traversal, ARRANGEMENTS[arrangement], count, rng, motions)


@pytest.mark.sampled
@pytest.mark.parametrize("seed", seeds(1))
@pytest.mark.parametrize("traversal", USUAL)
@pytest.mark.parametrize("width", EACH_WIDTH)
def test_every_vector_width_and_several_threads(width, traversal, seed):
    rng = np.random.default_rng([seed, EACH_WIDTH.index(width)])
    store = eager_store(width, threads=int(rng.integers(2, 8)))
    check_motion(store, traversal, ARRANGEMENTS[seed % len(ARRANGEMENTS)], 700, rng, MOTIONS[1:4])


@pytest.mark.sampled
@pytest.mark.devices("cpu")
@pytest.mark.parametrize("traversal", USUAL)
def test_sizes_about_the_powers_of_four(device, traversal):
    for count in (1, 2, 3, 4, 5, 15, 16, 17, 63, 64, 65, 255, 256, 257, 1023, 1025):
        store = eager_store(device)
        store.add(Found)
        balls = add_balls(store, Balls, count, np.random.default_rng(count))
        assert len(check_find(store, using(find, traversal), balls, balls)) >= count
