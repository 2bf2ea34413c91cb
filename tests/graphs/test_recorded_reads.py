"""A graph warns when something that it froze has changed, and only then."""

import dataclasses
import functools
import gc
import weakref

import pytest
from support.scalars import Samples, samples

from relalg import Field, Float64, Graph, StaleValueWarning, kernel
from relalg.solvers import conjugate_gradients


@kernel
def add(r, amount: float):
    r.out += amount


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
        self.graph.call(lambda: add(self.rows, self.dt))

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
    @kernel
    def multiply(r, u, v, dt: float):
        v[r] = (1 + dt) * u[r]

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
