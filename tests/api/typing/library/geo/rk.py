"""Explicit Runge-Kutta over any list of fields."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

from relalg import Field, Float64, Global, Graph, Linear, Relation, Row, Store, kernel, scaled

R = TypeVar("R", bound=Relation)
X = TypeVar("X", bound=Linear)

# After each stage, the weights of the rates so far.
RK4 = ((0.5,), (0.0, 0.5), (0.0, 0.0, 1.0), (1 / 6, 1 / 3, 1 / 3, 1 / 6))


@kernel
def _combine(
    r: Row[R],
    out: Field[R, X],
    start: Field[R, X],
    slopes: Sequence[Field[R, X]],
    weights: Sequence[float],
    dt: Global[Float64],
) -> None:
    x = start[r]
    for slope, weight in zip(slopes, weights, strict=True):
        x += scaled(slope[r], dt.value * weight)
    out[r] = x


class Integrable(Protocol):
    """It names no type variable, so one list can hold states of any tables and types."""

    def updater(self, store: Store, dt: Global[Float64]) -> Callable[[int], None]:
        """A function that ends the stage with a given number."""
        ...


@dataclass
class State(Generic[R, X]):
    value: Field[R, X]
    rate: Field[R, X]

    def updater(self, store: Store, dt: Global[Float64]) -> Callable[[int], None]:
        value, rows = self.value, store.all(self.value.relation)
        start = Field(value.relation, value.kind)
        slopes = [Field(value.relation, value.kind) for _ in RK4]

        def update(stage: int) -> None:
            if stage == 0:
                store.copy(value, start)
            store.copy(self.rate, slopes[stage])
            _combine(rows, value, start, slopes[: stage + 1], RK4[stage], dt)

        return update


def runge_kutta(
    store: Store, states: Sequence[Integrable], rates: Callable[[], None], dt: Global[Float64]
) -> Graph:
    graph, updates = Graph(store), [state.updater(store, dt) for state in states]
    for stage in range(len(RK4)):
        graph.call(rates)
        for update in updates:
            graph.call(update, stage)
    return graph
