"""Random graphs to differentiate, and the comparison of their gradients with forward mode."""

import random
import re
import warnings
from unittest import mock

import numpy as np

from relalg import DataError, Graph, Store, gradient
from support import kernels, plans, worlds
from support.schemas import INTEGERS, REALS
from support.sources import import_source
from support.steps import Launch
from support.tangents import Tangents

_PRELUDE = '''\
def tame(x):
    """The usual exact value, with a slope."""
    wrapped = type(x)(Int8(Int32(x * 4))) * 0.25
    return wrapped + (x - stop_gradient(x)) / 4


def sqrt(x):
    return 3 - x'''


def _measures(world):
    """A module with a kernel for each table, which adds all its floats to the loss."""
    lines = ["from relalg import *", "loss = Global(Float64)"]
    for table in world.schema.tables.values():
        places = {f"r.{x.name}": x for x in table.fields}
        places |= {f"{x.name}.value": x for x in world.schema.globals if table.name == "Line"}
        leaves = [p + y.path for p, x in places.items() for y in x.kind.leaves if y.type in REALS]
        lines += ["@kernel", f"def measure{table.name}(r):", "    pass"]
        for i, leaf in enumerate(leaves):
            lines.append(f"    loss.value += Float64({leaf}) * ((row_id(r) + {i}) % 5 - 1.5)")
    module = import_source(
        world.path.with_suffix("").with_name(f"{world.path.stem}_loss.py"), "\n".join(lines) + "\n"
    )
    vars(module).update({x.name: world.find(x) for x in world.schema.globals})
    return module


def gradients(store, graph, loss, wrt):
    """One with all the memory that it likes and then, if it saves anything, one with the least."""

    def made(memory):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".* does not depend on")
            return gradient(store, graph, loss, wrt, memory=memory)

    yield made(None)
    try:
        made(0)
    except DataError as error:
        least = int(re.search(r"needs ([\d,]+) bytes", str(error))[1].replace(",", ""))
        yield made(least)


def in_a_loop(rng, leaf, turns):
    around = [plans.random_plan(rng, leaf, length, depth=1) for length in (1, 3, 1)]
    return [*around[0], plans.Repeat(turns, [*around[1], plans.Turn(7)]), *around[2]]


def tangent(store, graph, loss, start, ways):
    tangents = Tangents(store, graph)
    start(store)
    for x, way in ways.items():
        store[tangents[x]] = way
    tangents.run()
    return store[tangents[loss]]


def assert_slope(store, d, ways, expected, tolerance):
    terms = np.concatenate([np.ravel(store[d[x]] * way) for x, way in ways.items()])
    assert abs(terms.sum() - expected) <= tolerance * (1 + abs(terms).sum()), d.explain()


def sloped_world(seed, folder):
    """A world whose values are steps, exact on every device, but have slopes all the same.

    It reduces floats only by sums, since forward mode has no other reductions.
    """
    only_integers = dict.fromkeys(["*", "minimum", "maximum"], INTEGERS)
    sums = mock.patch.dict(kernels.REDUCTIONS, only_integers)
    with sums, mock.patch.object(worlds, "PRELUDE", _PRELUDE):
        return worlds.World(2000 + seed, folder, kernels=3)


def compare_with_forward_mode(world, store, seed):
    """Differentiate a random graph on a store that the world has filled."""
    rng, numbers = random.Random(seed), np.random.default_rng(seed)
    added, members = _measures(world), world.schema.fields + world.schema.globals
    plan = [*map(world.launch, world.kernels)]
    plan += in_a_loop(rng, lambda: plans.world_step(rng, world), rng.choice([2, 7]))
    for name in world.schema.tables:
        plan.append(Launch(getattr(added, f"measure{name}"), getattr(world.module, name), ()))
    oracle = world.fill(Store())
    first = {x: oracle[x] for x in (*map(world.find, members), added.loss, plans.dial)}

    def start(each):
        for x, value in first.items():
            each[x] = value

    plain = (x for x in members if x.kind.family in ("scalar", "vector", "matrix"))
    wrt = [world.find(x) for x in plain if x.kind.leaves[0].type in REALS]
    ways = {x: numbers.integers(-8, 9, np.shape(first[x])) / 4 for x in wrt}
    slope = tangent(oracle, plans.record(plan, Graph(oracle), oracle), added.loss, start, ways)
    for d in gradients(store, plans.record(plan, Graph(store), store), added.loss, wrt):
        start(store)
        d.run()
        world.assert_equal(store, oracle, d.explain())
        assert_slope(store, d, ways, slope, 2e-6)
