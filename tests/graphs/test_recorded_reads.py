"""A graph warns when something that it froze has changed, and only then."""

import dataclasses
import functools
import gc
import logging
import weakref
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
from support.scalars import Samples, samples

from relalg import Field, Float64, Graph, StaleValueWarning, kernel
from relalg.solvers import conjugate_gradients


@kernel
def add(r, amount: float):
    r.out += amount


@kernel
def multiply(r, u, v, dt: float):
    v[r] = (1 + dt) * u[r]


@dataclasses.dataclass
class Part:
    amount: float
    hits: int = 0


def push(simulation, part):
    add(simulation.rows, part.amount * simulation.options["gain"])


class Simulation:
    def __init__(self, device):
        self.store, self.rows = samples(device)
        self.dt, self.substeps, self.time, self.calls = 1.0, 2, 0.0, 0
        self.options, self.parts = {"gain": 1.0, "frames": 0}, [Part(10.0)]
        self.graph = Graph(self.store)
        self.graph.call(self.step)
        x = Field(Samples, Float64)
        self.solver = conjugate_gradients(self.store, self.rows, self.multiply, x, Samples.x)
        self.graph.call(lambda: add(self.rows, self.dt))

    def multiply(self, rows, u, v):
        multiply(rows, u, v, self.dt)

    def step(self):
        self.calls += 1
        for _ in range(self.substeps):
            add(self.rows, self.dt)
        for owner in [self]:
            push(owner, self.parts[0])


def test_changes_to_what_was_not_read_are_silent(device):
    simulation = Simulation(device)
    for _ in range(3):
        simulation.graph.run()
        simulation.time += 1
        simulation.calls += 1
        simulation.parts[0].hits += 1
        simulation.dt = float("1")
    assert simulation.store[Samples.out][0] == 39


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("dt", lambda s: setattr(s, "dt", 2.0)),
        ("substeps", lambda s: setattr(s, "substeps", 3)),
        ("amount", lambda s: setattr(s.parts[0], "amount", 3.0)),
        ("dict|gain", lambda s: s.options.update(gain=2.0)),
    ],
)
def test_a_change_is_named_and_the_old_value_is_used(name, change):
    simulation = Simulation("python")
    change(simulation)
    with pytest.warns(StaleValueWarning, match=name) as caught:
        simulation.graph.run()
    assert caught[0].filename == __file__
    assert simulation.store[Samples.out][0] == 13


@dataclasses.dataclass(slots=True)
class Load:
    rows: object
    amount: float

    def __call__(self):
        add(self.rows, self.amount)


@pytest.mark.parametrize("change", range(4))
def test_a_number_that_is_kept_beside_a_set(change):
    def step():
        add(space.rows, space.amount)
        for where, amount in pairs:
            add(where, amount)
        load()

    store, rows = samples("python")
    space, pairs, load = SimpleNamespace(rows=rows, amount=1.0), [[rows, 1.0]], Load(rows, 1.0)
    graph = Graph(store)
    graph.call(step)
    graph.run()
    if change == 3:
        load = dataclasses.replace(load, amount=9.0)
    else:
        space.amount, pairs[0][1], load.amount = np.where(np.arange(3) == change, 9.0, 1.0).tolist()
    with pytest.warns(StaleValueWarning):
        graph.run()


def test_reports_and_aliases_do_not_count_as_reads(capsys):
    def step():
        settings = state
        log.debug("at %s", settings.time)
        print(f"at {settings.time:.1f}")
        counts["steps"] += 1
        add(rows, settings.dt / len(points))

    (store, rows), log, counts = samples("python"), logging.getLogger("steps"), Counter()
    state, points = SimpleNamespace(dt=4.0, time=0.0), np.zeros((4, 3))
    graph = Graph(store)
    graph.call(step)
    state.time = points[0] = counts["steps"] = 7
    log.info("changed")
    graph.run()
    assert store[Samples.out][0] == 1


def test_a_function_that_advances_what_it_passes():
    def step():
        nonlocal time
        add(rows, time)
        time += 1

    (store, rows), time = samples("python"), 0.0
    graph = Graph(store)
    graph.call(step)
    with pytest.warns(StaleValueWarning, match="time"):
        graph.run()


def test_values_that_are_meant_to_be_frozen_are_silent():
    store, rows = samples("python")
    graph, amount = Graph(store), 100.0
    graph.call(add, rows, amount)
    graph.call(functools.partial(add, rows, amount))
    for amount in (1.0, 2.0):
        graph.call(lambda: add(rows, amount))  # noqa: B023
    for amount in (5.0, 6.0):  # noqa: B007
        graph.run()
    assert store[Samples.out][0] == 406


def test_a_solver_warns_also_inside_another_graph(device):
    (store, rows), dt, x = samples(device), 1.0, Field(Samples, Float64)
    solver = conjugate_gradients(store, rows, lambda r, u, v: multiply(r, u, v, dt), x, Samples.x)
    outer = Graph(store)
    outer.call(solver)
    outer.run()
    dt = 9.0
    for graph in (solver, outer):
        with pytest.warns(StaleValueWarning, match="dt has changed.*Global"):
            graph.run()


def test_what_is_watched_does_not_keep_the_owner_of_a_graph():
    gc.disable()
    try:
        simulation = Simulation("python")
        simulation.graph.run()
        reference = weakref.ref(simulation)
        del simulation
        assert reference() is None
    finally:
        gc.enable()
