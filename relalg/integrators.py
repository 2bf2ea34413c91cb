"""Explicit Runge-Kutta methods, as graphs, over any list of fields."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, SupportsFloat, TypeAlias, TypeVar

from relalg import (
    DataError,
    Field,
    Float64,
    Global,
    Graph,
    Linear,
    Real,
    Relation,
    Row,
    SchemaError,
    Set,
    Store,
    Struct,
    fields_of,
    kernel,
    scalar_type,
    scaled,
)

__all__ = ["EULER", "HEUN", "MIDPOINT", "RK4", "SSP_RK3", "State", "Tableau", "runge_kutta"]

_R = TypeVar("_R", bound=Relation)
_X = TypeVar("_X", bound=Linear)
_F = TypeVar("_F", bound=Real)
_G = TypeVar("_G", bound=Real)
_Values: TypeAlias = Field[Any, Any]
_Weights: TypeAlias = tuple[float, ...]


@dataclass(frozen=True, init=False)
class Tableau:
    """The Butcher tableau of an explicit method.

    Row `i` of `a` has the weights of the `i` earlier stages, and may go on with zeros. `c` has the
    stages' times as fractions of the step. By default they are the sums of those rows.
    """

    a: tuple[_Weights, ...]
    b: _Weights
    c: _Weights

    def __init__(
        self,
        a: Iterable[Iterable[SupportsFloat]],
        b: Iterable[SupportsFloat],
        c: Iterable[SupportsFloat] | None = None,
    ) -> None:
        rows, weights = [*map(_weights, a if isinstance(a, Iterable) else [a])], _weights(b)
        times = tuple(map(math.fsum, rows)) if c is None else _weights(c)
        if not len(rows) == len(weights) == len(times):
            raise DataError(
                f"a tableau has a row of a, an entry of b and one of c for each stage, not "
                f"{len(rows)}, {len(weights)} and {len(times)}. The first row of a is empty"
            )
        for i, row in enumerate(rows):
            if len(row) < i or any(row[i:]):
                raise DataError(
                    f"row {i} of an explicit method's a has {i} weights and then only zeros, "
                    f"unlike {list(row)}"
                )
        if abs(math.fsum(weights) - 1) > 1e-6:
            raise DataError(f"the weights b of a tableau add up to 1, not {math.fsum(weights)}")
        vars(self).update(a=tuple(row[:i] for i, row in enumerate(rows)), b=weights, c=times)


def _weights(row: object) -> _Weights:
    found: list[Any] = list(row) if isinstance(row, Iterable) else [None]
    if not all(map(_is_finite, found)):
        raise DataError(f"a tableau holds lists of finite numbers, not {row!r}")
    return tuple(map(float, found))


def _is_finite(number: Any) -> bool:
    return isinstance(number, numbers.Real | Real) and math.isfinite(number)


EULER = Tableau([[]], [1])
MIDPOINT = Tableau([[], [1 / 2]], [0, 1])
HEUN = Tableau([[], [1]], [1 / 2, 1 / 2])
SSP_RK3 = Tableau([[], [1], [1 / 4, 1 / 4]], [1 / 6, 1 / 6, 2 / 3])
RK4 = Tableau([[], [1 / 2], [0, 1 / 2], [0, 0, 1]], [1 / 6, 1 / 3, 1 / 3, 1 / 6])


class State:
    """A field to advance, and the field that holds its derivative by time.

    With `rows`, the table's other rows keep their values. The class is not generic, so that one
    list can hold states of any tables and types.
    """

    def __init__(
        self, value: Field[_R, _X], rate: Field[_R, _X], rows: Set[_R] | None = None
    ) -> None:
        if not (isinstance(value, Field) and isinstance(rate, Field)):
            raise SchemaError(f"a State takes two fields, not {value!r} and {rate!r}")
        ours, theirs = value.relation, rate.relation
        if value.kind != rate.kind or not (issubclass(ours, theirs) or issubclass(theirs, ours)):
            raise SchemaError(
                f"a value and its rate are fields of one table and type, unlike {value!r} and "
                f"{rate!r}"
            )
        if not isinstance(rows, Set | None):
            raise SchemaError(f"the rows of a State are a set, not {rows!r}")
        kind: Any = value.kind
        is_linear = isinstance(kind, type) and hasattr(kind, "__rmul__")
        if not (is_linear and (issubclass(kind, Struct) or _holds_floats(kind))):
            raise SchemaError(
                f"{value!r} cannot be integrated. That takes floats, their vectors and matrices, "
                "or a struct with operators, such as a LinearStruct"
            )
        self._value: _Values = value
        self._rate: _Values = rate
        self._rows: Set[Any] | None = rows

    def __repr__(self) -> str:
        return f"State({self._value!r}, {self._rate!r})"


def _holds_floats(kind: Any) -> bool:
    return kind is not bool and issubclass(scalar_type(kind), Real)


def runge_kutta(
    store: Store,
    states: Iterable[State],
    rates: Callable[[], None],
    dt: float | Global[_F],
    *,
    method: Tableau = RK4,
    time: Global[_G] | None = None,
) -> Graph:
    """A graph that advances the states by one step of `dt`.

    At each stage, `rates()` sets the rates from the values. It finds the stage's own time in
    `time`, which ends the step `dt` later than it began.
    """
    graph = Graph(store)
    listed = list(states) if isinstance(states, Iterable) else []
    if not listed or not all(isinstance(state, State) for state in listed):
        raise SchemaError(
            f"the states are a list of one or more State(value, rate), not {states!r}"
        )
    if not isinstance(method, Tableau):
        raise SchemaError(f"the method is a Tableau, such as RK4, not {method!r}")
    clock, updates = _Clock(store, dt, time), _updates(store, listed)
    rows, times = _used_stages(method)
    clock.begin(graph)
    for stage, fraction in enumerate(times):
        clock.set(graph, fraction)
        graph.call(rates)
        for update in updates:
            update.record(graph, stage, rows, clock.dt)
    clock.set(graph, 1.0)
    return graph


def _used_stages(method: Tableau) -> tuple[list[_Weights], list[float]]:
    """For each stage that affects the result: the weights for the next values, and its time."""
    rows, used = [*method.a, method.b], [len(method.b)]
    for stage in reversed(range(len(method.b))):
        if not stage or any(rows[later][stage] for later in used):
            used.insert(0, stage)
    weights = [tuple(rows[i][j] for j in used if j < i) for i in used[1:]]
    return weights, [method.c[i] for i in used[:-1]]


class _Clock:
    """The step and the time as they were when the step began, in double precision."""

    def __init__(self, store: Store, dt: float | Global[Any], time: Global[Any] | None) -> None:
        if not (_is_finite(dt) or _holds_a_float(store, dt)):
            raise DataError(f"dt is a finite number, or a Global of one float, not {dt!r}")
        if time is not None and (time is dt or not _holds_a_float(store, time)):
            raise DataError(f"time is a Global of one float, other than dt, not {time!r}")
        self._given, self._time, self._fraction = dt, time, 0.0
        self.dt = _new_global(0.0 if isinstance(dt, Global) else float(dt))
        self._start = _new_global(0.0)

    def begin(self, graph: Graph) -> None:
        given, dt, time, start = self._given, self.dt, self._time, self._start

        def begin_step() -> None:
            if isinstance(given, Global):
                dt.value = Float64(given.value)
            if time is not None:
                start.value = Float64(time.value)

        if isinstance(given, Global) or time is not None:
            graph.scalar(begin_step)

    def set(self, graph: Graph, fraction: float) -> None:
        dt, time, start = self.dt, self._time, self._start

        def set_time() -> None:
            if time is not None:
                time.value = type(time.value)(start.value + fraction * dt.value)

        if time is not None and fraction != self._fraction:
            graph.scalar(set_time)
        self._fraction = fraction


def _holds_a_float(store: Store, thing: object) -> bool:
    return isinstance(thing, Global) and isinstance(store[thing], float)


def _new_global(value: float) -> Global[Float64]:
    scratch: Global[Float64] = Global(Float64, value)  # checkpoints leave out what has this name
    return scratch


def _like(field: _Values) -> _Values:
    scratch: _Values = Field(field.relation, field.kind)
    return scratch


class _Update:
    """Takes one state from each stage to the next.

    No rate is kept. Each is added at once to a sum for each later stage that uses it, so RK4 needs
    two work fields: the first value, and the sum for the result.
    """

    def __init__(self, store: Store, state: State) -> None:
        self.value, self.rate = state._value, state._rate
        self.rows = store.all(self.value.relation) if state._rows is None else state._rows
        if not issubclass(given := self.rows.__relation__(), self.value.relation):
            raise SchemaError(
                f"a State has rows of {given.__name__}, but {self.value!r} is a field of "
                f"{self.value.relation.__name__}"
            )
        self.saved: tuple[_Update, _Values, _Values] | None = None  # a rate that this overwrites
        self._start = self.value
        self._sums: dict[int, _Values] = {}

    def record(
        self, graph: Graph, stage: int, rows: Sequence[_Weights], dt: Global[Float64]
    ) -> None:
        if self.saved is not None:
            reader, source, target = self.saved
            graph.call(_copy, reader.rows, source, target)
        later = {i: row[stage] for i, row in enumerate(rows) if i > stage and row[stage]}
        continued = [(self._sums[i], weight) for i, weight in later.items() if i in self._sums]
        fresh = {i: _like(self.value) for i in later if i not in self._sums}
        begun = [(total, later[i]) for i, total in fresh.items()]
        self._sums |= fresh
        start, keep = self._start, None
        if not stage and len(rows) > 1:
            self._start = keep = _like(self.value)
        last = self._sums.get(stage), rows[stage][stage] or None
        graph.call(
            _stage, self.rows, self.value, self.rate, start, keep, last, begun, continued, dt
        )


def _updates(store: Store, states: Sequence[State]) -> list[_Update]:
    """In an order in which a value that is also a rate is read before it changes."""
    pending, ordered = [_Update(store, state) for state in states], []
    for i, update in enumerate(pending):
        if any(_is_same(store, update.value, other.value) for other in pending[:i]):
            raise SchemaError(f"{update.value!r} is the value of two states. Give it one rate")

    def readers(update: _Update) -> list[_Update]:
        return [x for x in pending if x is not update and _is_same(store, x.rate, update.value)]

    while pending:
        update = min(pending, key=lambda x: len(readers(x)))
        for reader in readers(update):  # they form a cycle, and this is the only one
            copy = _like(reader.rate)
            update.saved, reader.rate = (reader, reader.rate, copy), copy
        pending.remove(update)
        ordered.append(update)
    return ordered


def _is_same(store: Store, a: _Values, b: _Values) -> bool:
    """A base's field means that of its subclass in the store."""
    if a.relation is b.relation or store.all(a.relation) is not store.all(b.relation):
        return a is b
    theirs = fields_of(b.relation)
    return any(x is a and theirs.get(name) is b for name, x in fields_of(a.relation).items())


@kernel
def _copy(r: Row[_R], source: Field[_R, _X], target: Field[_R, _X]) -> None:
    target[r] = source[r]


@kernel
def _stage(
    r: Row[_R],
    value: Field[_R, _X],
    rate: Field[_R, _X],
    start: Field[_R, _X],
    keep: Field[_R, _X] | None,
    last: tuple[Field[_R, _X] | None, float | None],
    begun: Sequence[tuple[Field[_R, _X], float]],
    continued: Sequence[tuple[Field[_R, _X], float]],
    dt: Global[Float64],
) -> None:
    """Add the rate to the sums of later stages, and set the value from the sum that it ends."""
    x, slope, (earlier, weight) = start[r], rate[r], last
    if keep is not None:
        keep[r] = x
    for total, share in begun:
        total[r] = share * slope
    for total, share in continued:
        total[r] += share * slope
    terms = [] if earlier is None else [earlier[r]]
    terms += [] if weight is None else [weight * slope]
    value[r] = x + scaled(sum(terms[1:], terms[0]), dt.value) if terms else x
