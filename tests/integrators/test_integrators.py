"""Runge-Kutta methods, against known solutions and a plain NumPy one."""

from __future__ import annotations

import gc
import math

import numpy as np
import pytest

from relalg import (
    Bool,
    DataError,
    Field,
    Float32,
    Float64,
    Global,
    Graph,
    Int32,
    LinearStruct,
    Relation,
    Row,
    SchemaError,
    Store,
    Transform,
    Vec2d,
    Vec2f,
    Vec2i,
    cos,
    integrators,
    kernel,
)
from relalg.integrators import EULER, HEUN, MIDPOINT, RK4, SSP_RK3, State, Tableau, runge_kutta

KUTTA_38 = Tableau([[], [1 / 3], [-1 / 3, 1], [1, -1, 1]], np.array([1, 3, 3, 1]) / 8)
# Its last stage serves only an estimate of the error.
BOGACKI_SHAMPINE = Tableau(
    [[0, 0, 0, 0], [1 / 2, 0, 0, 0], [0, 3 / 4, 0, 0], [2 / 9, 1 / 3, 4 / 9, 0]],
    [2 / 9, 1 / 3, 4 / 9, 0],
)


class Points(Relation):
    x: Field[Points, Float64]
    v: Field[Points, Float64]
    rate: Field[Points, Float64]


class Flow(LinearStruct):
    mass: Float32
    momentum: Vec2d


class Cells(Relation):
    source: Field[Cells, Row[Points]]
    flow: Field[Cells, Flow]
    change: Field[Cells, Flow]
    pos: Field[Cells, Vec2f]
    vel: Field[Cells, Vec2f]


@kernel
def forced(p: Row[Points], time: Global[Float64]) -> None:
    p.rate = p.x * p.x * cos(time.value)


def reference(method, f, y, dt, steps):
    for step in range(steps):
        slopes = []
        for row, c in zip(method.a, method.c, strict=True):
            at = y + dt * sum(w * k for w, k in zip(row, slopes, strict=True))
            slopes.append(f((step + c) * dt, at))
        y = y + dt * sum(w * k for w, k in zip(method.b, slopes, strict=True))
    return y


def repeated(store, step, times):
    graph = Graph(store)
    with graph.repeat(times):
        graph.call(step)
    return graph


@pytest.mark.parametrize(
    ("method", "order"),
    [
        (EULER, 1),
        (MIDPOINT, 2),
        (HEUN, 2),
        (SSP_RK3, 3),
        (BOGACKI_SHAMPINE, 3),
        (RK4, 4),
        (KUTTA_38, 4),
    ],
)
def test_the_order_of_convergence(method, order):
    store, time, dt = Store("python"), Global(Float64), Global(Float64)
    points = store.add(Points, 1)
    states = [State(Points.x, Points.rate)]
    step = runge_kutta(store, states, lambda: forced(points, time), dt, method=method, time=time)
    errors = []
    for count in (32, 64):
        store[Points.x], store[time], store[dt] = 0.5, 0, 1 / count
        repeated(store, step, count).run()
        assert store[time] == 1
        errors.append(abs(store[Points.x][0] - 1 / (2 - math.sin(1))))
    assert math.log2(errors[0] / errors[1]) == pytest.approx(order, abs=0.2)


@kernel
def feed(c: Row[Cells], time: Global[Float32]) -> None:
    c.change = Flow(time.value - c.flow.mass, Vec2d(c.source.x, -c.flow.momentum.x))


@kernel
def pull(p: Row[Points]) -> None:
    p.rate = -p.x


def test_unlike_tables_types_and_precisions(device):
    store = Store(device)
    points, cells, time = store.add(Points, 20), store.add(Cells, 20), Global(Float32)
    store[Points.x], store[Cells.source] = np.arange(20), np.arange(20)[::-1]
    store[Cells.vel] = [1, 2]

    def rates():
        pull(points)
        feed(cells, time)

    def slope(t, y):
        x, v, mass, first, _ = y
        return np.array([v, -x, t - mass, x[::-1], -first])

    states = [
        State(Points.v, Points.rate),
        State(Points.x, Points.v),
        State(Cells.flow, Cells.change),
        State(Cells.pos, Cells.vel),
    ]
    steps = repeated(store, runge_kutta(store, states, rates, 0.25, time=time), 4)
    gc.collect()
    steps.run()
    start = np.zeros((5, 20))
    start[0] = np.arange(20)
    x, v, mass, *momentum = reference(RK4, slope, start, 0.25, 4)
    np.testing.assert_allclose([store[Points.x], store[Points.v]], [x, v], rtol=1e-12)
    np.testing.assert_allclose(store[Cells.flow]["momentum"].T, momentum, rtol=1e-12)
    np.testing.assert_allclose(store[Cells.flow]["mass"], mass, rtol=1e-5)
    np.testing.assert_allclose(store[Cells.pos], store[Cells.vel], rtol=1e-6)


class Mine(Points): ...


@pytest.mark.parametrize("named", [Mine, Points])
@pytest.mark.parametrize("method", [EULER, SSP_RK3])
def test_values_that_are_each_others_rates(named, method):
    store = Store("python")
    store.add(Mine, 1)
    store[Mine.x], store[Mine.v], store[Mine.rate] = 1, 2, 3
    states = [State(Mine.x, Mine.v), State(named.v, named.x), State(Mine.rate, Mine.rate)]
    runge_kutta(store, states, lambda: None, -0.5, method=method).run()
    expected = reference(method, lambda _, y: y[[1, 0, 2]], np.array([1.0, 2, 3]), -0.5, 1)
    np.testing.assert_allclose([store[f][0] for f in (Mine.x, Mine.v, Mine.rate)], expected)


def test_other_rows_keep_their_values(device):
    store = Store(device)
    points = store.add(Points, 4)
    store[Points.x] = [1, 2, 3, 4]
    states = [State(Points.x, Points.rate, points.where(lambda p: p.x > 2))]
    runge_kutta(store, states, lambda: pull(points), 0.5, method=HEUN).run()
    assert store[Points.x].tolist() == [1, 2, 3 * 0.625, 4 * 0.625]


def test_a_step_keeps_the_dt_that_it_began_with():
    store, dt, time = Store("python"), Global(Float32, 1), Global(Float64, 10)
    store.add(Points, 1)
    store[Points.rate] = 1

    def halve():
        dt.value /= 2

    rates = Graph(store)
    rates.scalar(halve)
    runge_kutta(store, [State(Points.x, Points.rate)], rates, dt, method=HEUN, time=time).run()
    assert (store[Points.x][0], store[time], store[dt]) == (1, 11, 0.25)


def test_stages_with_no_weights():
    store = Store("python")
    points = store.add(Points, 1)
    store[Points.x] = 1
    method = Tableau([[], [1], [0, 0]], [0, 1 / 2, 1 / 2])
    states = [State(Points.x, Points.rate)]
    runge_kutta(store, states, lambda: pull(points), 0.5, method=method).run()
    assert store[Points.x][0] == reference(method, lambda _, y: -y, 1, 0.5, 1)


@pytest.mark.parametrize(
    ("method", "stages", "fields"),
    [
        (EULER, 1, 0),
        (MIDPOINT, 2, 1),
        (HEUN, 2, 2),
        (SSP_RK3, 3, 3),
        (RK4, 4, 2),
        (BOGACKI_SHAMPINE, 3, 2),
    ],
)
def test_the_cost(monkeypatch, method, stages, fields):
    store, made, calls, like = Store("python"), [], [], integrators._like
    store.add(Points, 1)
    monkeypatch.setattr(integrators, "_like", lambda field: made.append(field) or like(field))
    runge_kutta(store, [State(Points.x, Points.rate)], lambda: calls.append(1), 1, method=method)
    assert (len(calls), len(made)) == (stages, fields)


def test_a_checkpoint_continues_a_run(tmp_path):
    def simulation():
        store = Store("python")
        points = store.add(Points, 1)
        return store, runge_kutta(store, [State(Points.x, Points.rate)], lambda: pull(points), 0.5)

    store, step = simulation()
    store[Points.x] = 1
    step.run()
    store.save(tmp_path / "run")
    loaded, again = simulation()
    loaded.load(tmp_path / "run")
    again.run()
    assert loaded[Points.x][0] == pytest.approx(reference(RK4, lambda _, y: -y, 1, 0.5, 2))


def _step(states=None, dt=0.1, **options):
    store = Store("python")
    store.add(Points, 1)
    given = [State(Points.x, Points.v)] if states is None else states
    runge_kutta(store, given, lambda: None, dt, **options)


def _step_over_cells():
    store = Store("python")
    store.add(Points, 1)
    runge_kutta(store, [State(Points.x, Points.v, store.add(Cells))], lambda: None, 0.1)


def _state_of(kind):
    return State(Field(Points, kind), Field(Points, kind))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: State(Points.x, 1.0), "takes two fields"),
        (lambda: State(Points.x, Field(Points, Float32)), "one table and type"),
        (lambda: State(Points.x, Field(Cells, Float64)), "one table and type"),
        (lambda: State(Points.x, Points.v, [0]), "are a set"),
        (lambda: State(Cells.source, Cells.source), "cannot be integrated"),
        (_step_over_cells, "rows of Cells, but .* is a field of Points"),
        (lambda: _state_of(Int32), "cannot be integrated"),
        (lambda: _state_of(Vec2i), "cannot be integrated"),
        (lambda: _state_of(Transform[Float32]), "cannot be integrated"),
        (lambda: _state_of(Bool), "cannot be integrated"),
        (lambda: _state_of(tuple[Float32, Float32]), "cannot be integrated"),
        (lambda: _step([]), "one or more State"),
        (lambda: _step([(Points.x, Points.v)]), "one or more State"),
        (lambda: _step([State(Points.x, Points.v)] * 2), "value of two states"),
        (lambda: _step([State(Cells.pos, Cells.vel)]), "the store has no Cells"),
        (lambda: _step(dt=math.nan), "dt is a finite number"),
        (lambda: _step(dt=Global(Int32)), "dt is a finite number"),
        (lambda: _step(time=0.0), "time is a Global"),
        (lambda: _step(method="rk4"), "is a Tableau"),
        (lambda: Tableau([[1 / 2]], [1]), "only zeros"),
        (lambda: Tableau([[1 / 2]], [0, 1]), "The first row of a is empty"),
        (lambda: Tableau([[], [1]], [1, 1]), "add up to 1"),
        (lambda: Tableau([0, 1], [0, 1]), "lists of finite numbers"),
    ],
)
def test_mistakes(mistake, message):
    with pytest.raises((SchemaError, DataError), match=message):
        mistake()
