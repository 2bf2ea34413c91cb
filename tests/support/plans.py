"""Graphs as plain data, which can be recorded on one store and run one by one on another.

A plan is a list of blocks and of steps, which are called with a store.
"""

import itertools
from dataclasses import dataclass
from typing import Any

from relalg import Global, Graph, Int32
from support.steps import Borrow, Load

dial = Global(Int32)


def _turned(value, by):
    return (value * 5 + by) % 64


@dataclass
class Turn:
    """A scalar step that moves the dial, which decides the branches."""

    by: int

    def record(self, graph, store):
        def turn():
            dial.value = _turned(dial.value, self.by)

        graph.scalar(turn)

    def __call__(self, store):
        store[dial] = _turned(store[dial], self.by)


@dataclass
class Repeat:
    times: int
    body: list

    def record(self, graph, store):
        with graph.repeat(self.times):
            record(self.body, graph, store)

    def __call__(self, store):
        run(self.body * self.times, store)


@dataclass
class When:
    bit: int
    body: list
    otherwise: list | None

    def record(self, graph, store):
        with graph.when(lambda: dial.value & self.bit != 0):
            record(self.body, graph, store)
        if self.otherwise is not None:
            with graph.otherwise():
                record(self.otherwise, graph, store)

    def __call__(self, store):
        run(self.body if store[dial] & self.bit else self.otherwise or [], store)


@dataclass
class While:
    """Up to two turns, as the dial says."""

    left: Any
    body: list

    def record(self, graph, store):
        def start():
            self.left.value = dial.value % 3

        def count():
            self.left.value -= 1

        graph.scalar(start)
        with graph.loop_while(lambda: self.left.value > 0, limit=2):
            record(self.body, graph, store)
            graph.scalar(count)

    def __call__(self, store):
        run(self.body * (store[dial] % 3), store)


@dataclass
class Inner:
    """A graph of its own, which the outer one calls twice."""

    body: list

    def record(self, graph, store):
        inner = record(self.body, Graph(store), store)
        graph.call(inner)
        graph.call(inner.run)

    def __call__(self, store):
        run(self.body * 2, store)


def record(plan, graph, store):
    for step in plan:
        if hasattr(step, "record"):
            step.record(graph, store)
        else:
            if hasattr(step, "rows"):
                step.rows(store)
            graph.call(step, store)
    return graph


def run(plan, store):
    for step in plan:
        step(store)


def random_plan(rng, leaf, length, depth=2):
    """`leaf()` makes a step."""

    def body():
        return random_plan(rng, leaf, rng.randint(1, 2), depth - 1)

    makers = [
        leaf,
        lambda: Turn(rng.randrange(1, 64)),
        lambda: Repeat(rng.choice([0, 1, 2, 3]), body()),
        lambda: When(rng.choice([1, 2, 4]), body(), rng.choice([body, lambda: None])()),
        lambda: While(Global(Int32), body()),
        lambda: Inner(body()),
    ]
    weights = [6, 1.5, *[depth / 2] * 4]
    return [make() for make in rng.choices(makers, weights, k=length)]


def world_step(rng, world):
    """Any step that a graph can record."""
    if rng.random() < 0.6:
        return world.launch()
    step = next(s for s in (world.change() for _ in itertools.count()) if not isinstance(s, Borrow))
    if isinstance(step, Load) and step.data.size and rng.random() < 0.4:
        axes = len(world.schema.tables[step.target.relation.__name__].shape)
        return Load(step.target, step.data[(slice(1),) * axes])  # one value for all rows
    return step
