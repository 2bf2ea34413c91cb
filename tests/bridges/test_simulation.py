"""What the bridges share, which needs neither library."""

from __future__ import annotations

import subprocess
import sys

import numpy as np
import pytest
from support.bridges import (
    INPUTS,
    OUTPUTS,
    SHAPE,
    Cells,
    arguments,
    assert_close,
    damping,
    model,
    simulation,
    total,
)
from support.pages import ROOT

from relalg import (
    DataError,
    Field,
    Float64,
    Global,
    Graph,
    Int32,
    KernelError,
    Neighbours,
    RelalgError,
    Relation,
    Row,
    SchemaError,
    Store,
    Vec2d,
    Worklist,
    bridges,
    emit,
    kernel,
    sqrt,
)
from relalg.bridges.simulation import Simulation
from relalg.solvers import conjugate_gradients

SEEDS = [np.arange(12.0).reshape(SHAPE), np.array(0.5)]


def expected_slopes(store, given):
    """By complex steps."""
    f, slopes = model(np, store), [np.zeros(x.shape) for x in given]
    for k, slope in enumerate(slopes):
        for at in np.ndindex(slope.shape):
            moved = [x.astype(complex) for x in given]
            moved[k][at] += 1e-30j
            slope[at] = sum(map(np.vdot, SEEDS, f(*moved))).imag * 1e30
    return slopes


def contents(store):
    return [store[x] for x in (*INPUTS, total, Cells.rise, Cells.weight)]


def test_it_is_a_function(device):
    store, graph = simulation(device)
    f, before = Simulation(store, graph, INPUTS, OUTPUTS, None), contents(store)
    given = [arguments(seed) for seed in range(3)]
    made = [f.forward(x) for x in given]
    store[Cells.other] = 1
    slopes = [(k, f.backward(made[k][1], given[k], SEEDS)) for k in (2, 2, 0, 1)]
    _, call = f.forward(given[0])
    assert_close(f.evaluate(given[1]), model(np, store)(*given[1]))
    slopes.append((0, f.backward(call, given[0], SEEDS)))
    for k, found in slopes:
        assert_close(made[k][0], model(np, store)(*given[k]))
        assert_close(found, expected_slopes(store, given[k]))
    assert_close(contents(store), before, 0)


def test_only_inputs_may_change_before_the_backward_pass():
    store, graph = simulation()
    f, given = Simulation(store, graph, INPUTS, OUTPUTS, None), arguments(1)
    _, call = f.forward(given)
    for place, name in (Cells.rise, "Cells.rise"), (Cells.weight, "Cells.weight"), (total, "total"):
        old, store[place] = store[place], 7
        with pytest.raises(DataError, match=f"^{name} changed between"):
            f.backward(call, given, SEEDS)
        store[place] = old
    store[Cells.height] = store[Cells.speed] = store[damping] = 7
    assert_close(f.backward(call, given, SEEDS), expected_slopes(store, given))
    assert (store[Cells.height] == 7).all()


@pytest.mark.devices("cuda")
def test_arrays_may_stay_on_the_gpu(device):
    store, graph = simulation(device)
    import cupy

    f, given = Simulation(store, graph, INPUTS, OUTPUTS, None), arguments(1)
    on_gpu = list(map(cupy.asarray, given))
    (height, _), call = f.forward(on_gpu, on_device=True)
    slopes = f.backward(call, on_gpu, list(map(cupy.asarray, SEEDS)), on_device=True)
    f.evaluate(arguments(2))
    assert_close([height.get()], model(np, store)(*given)[:1])
    assert_close([x.get() for x in slopes[:2]], expected_slopes(store, given)[:2])


class Nodes(Relation):
    x: Field[Nodes, Float64]
    y: Field[Nodes, Float64]
    next: Field[Nodes, Nodes]
    after: Field[Nodes, Nodes]
    count: Field[Nodes, Int32]
    pair: Field[Nodes, tuple[Float64, tuple[Float64, Float64]]]


power = 2
steps = Global(Int32)


@kernel
def raise_next(n: Row[Nodes]) -> None:
    assert n.x >= 0
    n.y += n.next.x**power
    n.after = n.next.next
    steps.value += 1


def ring(device="cpu"):
    store = Store(device)
    nodes = store.add(Nodes, 3)
    store[Nodes.next] = store[Nodes.after] = [1, 2, 0]
    graph = Graph(store)
    with graph.repeat(2):
        graph.call(raise_next, nodes)
        graph.swap(Nodes.next, Nodes.after)
    return store, graph


X, FIRST = [np.array([1.0, 2, 3])], [np.array([1.0, 0, 0])]


def test_a_run_may_change_keys(device):
    store, graph = ring(device)
    f = Simulation(store, graph, [Nodes.x], [Nodes.y], None)
    (y,), call = f.forward(X)
    assert y.tolist() == [13, 10, 5]
    assert f.backward(call, X, FIRST)[0].tolist() == [0, 4, 6]
    assert store[Nodes.next].tolist() == store[Nodes.after].tolist() == [1, 2, 0]


def test_it_follows_names_and_rows_between_calls(monkeypatch):
    store, graph = ring()
    f = Simulation(store, graph, [Nodes.x], [Nodes.y], None)
    _, old = f.forward(X)
    monkeypatch.setitem(globals(), "power", 3)
    _, call = f.forward(X)
    assert f.backward(call, X, FIRST)[0].tolist() == [0, 12, 27]
    with pytest.raises(DataError, match="a name that a kernel reads changed"):
        f.backward(old, X, FIRST)
    store.append(Nodes, 1, {Nodes.next: 0, Nodes.after: 0})
    with pytest.raises(DataError, match="Nodes changed"):
        f.backward(call, X, FIRST)
    assert f.evaluate([np.arange(4.0)])[0].tolist() == [9, 8, 1, 1]


class Sparks(Relation):
    value: Field[Sparks, Float64]


@pytest.mark.slow
def test_a_run_may_search_and_emit(device):
    store, _ = ring(device)
    nodes, sparks = store.all(Nodes), store.add(Sparks)
    near = Neighbours(nodes, lambda n: Vec2d(n.x, 0), 1.5)

    @kernel
    def meet(n: Row[Nodes]) -> None:
        product = sum((n.x * other.x for other, _ in near.around(Vec2d(n.x, 0))), Float64(0))
        if product > 0:
            emit(Sparks).value = product

    @kernel
    def add_up(s: Row[Sparks]) -> None:
        total.value += s.value

    def run():
        meet(nodes)
        add_up(sparks)

    f = Simulation(store, run, [Nodes.x], [total], None)
    _, call = f.forward(X)
    assert f.evaluate([10 * X[0]]) == [1401]
    assert f.backward(call, X, [np.array(1.0)])[0].tolist() == [6, 12, 10]
    assert len(sparks) == 0
    with pytest.raises(SchemaError, match="may come and go"):
        Simulation(store, run, [Nodes.x], [Sparks.value], None)


def test_a_worklist_must_stay_as_it_was():
    store, _ = ring()
    some = Worklist(store.all(Nodes).where(np.array([True, False, False])))
    f = Simulation(store, lambda: raise_next(some), [Nodes.x], [Nodes.y], None)
    _, call = f.forward(X)
    assert f.backward(call, X, FIRST)[0].tolist() == [0, 4, 0]
    some.advance()
    with pytest.raises(DataError, match="changed between"):
        f.backward(call, X, FIRST)


def test_a_failed_call_leaves_the_store_alone(device):
    store, graph = ring(device)
    f = Simulation(store, graph, [Nodes.x], [Nodes.y], None)
    for attempt in (f.forward, f.evaluate):
        with pytest.raises(KernelError):
            attempt([np.array([1.0, -1, 1])])
        assert not any(np.any(store[x]) for x in (Nodes.x, Nodes.y, steps))
    assert f.evaluate(X)[0].tolist() == [13, 10, 5]


def test_a_warning_is_given_once():
    store, graph = ring()
    graph.warn(lambda: steps.value > 0, "it moved")
    f = Simulation(store, graph, [Nodes.x], [Nodes.y], None)
    with pytest.warns(UserWarning, match="it moved"):
        _, call = f.forward(X)
    assert f.backward(call, X, FIRST)[0].tolist() == [0, 4, 6]


def test_an_unused_output_adds_nothing_where_its_slope_is_infinite():
    @kernel
    def square_and_root(n: Row[Nodes]) -> None:
        n.y = n.x**2
        total.value += sqrt(n.x)

    store, _ = ring()
    f = Simulation(
        store, lambda: square_and_root(store.all(Nodes)), [Nodes.x], [Nodes.y, total], None
    )
    given = [np.array([0.0, 1, 4])]
    for seed, slopes in (0.0, [0, 2, 8]), (0.0, [0, 2, 8]), (1.0, [np.inf, 2.5, 8.25]):
        _, call = f.forward(given)
        assert f.backward(call, given, [np.ones(3), np.array(seed)])[0].tolist() == slopes


@pytest.mark.slow
def test_a_solver_may_run_before_the_backward_pass():
    @kernel
    def double(n: Row[Nodes], u: Field[Nodes, Float64], v: Field[Nodes, Float64]) -> None:
        v[n] = 2 * u[n]

    store, _ = ring()
    solver = conjugate_gradients(store, store.all(Nodes), double, Nodes.y, Nodes.x)
    f = Simulation(store, solver, [Nodes.x], [Nodes.y], None)
    _, call = f.forward(X)
    store[Nodes.x] = 5
    solver.run()
    store[Nodes.y] = 0
    assert_close(f.backward(call, X, FIRST), [FIRST[0] / 2])


def test_an_input_that_no_output_depends_on():
    with pytest.warns(UserWarning, match="no output depends on the starting value of damping"):
        f = Simulation(*ring(), [Nodes.x, damping], [Nodes.y, total], None)
    given = [*X, np.array(1.0)]
    slopes = f.backward(f.forward(given)[1], given, [*FIRST, np.array(1.0)])
    assert [x.tolist() for x in slopes] == [[0, 4, 6], 0]


@pytest.mark.parametrize(
    ("inputs", "outputs", "message"),
    [
        ([Nodes.x, Nodes.x], [Nodes.y], "inputs names a field or a global twice"),
        ([Nodes.x], Nodes.y, "outputs is a list"),
        ([Nodes.x], [Nodes.count], "only floats"),
        ([Nodes.pair], [Nodes.y], "no tensor"),
    ],
)
def test_bad_lists(inputs, outputs, message):
    with pytest.raises(SchemaError, match=message):
        Simulation(*ring(), inputs, outputs, None)


@pytest.mark.parametrize("name", ["torch", "jax"])
def test_a_missing_library_is_named(name, monkeypatch):
    monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(RelalgError, match=rf"pip install 'relalg-sim\[{name}\]'"):
        getattr(bridges, f"{name}_function")(*ring(), [Nodes.x], [Nodes.y])


@pytest.mark.slow
def test_neither_library_is_imported():
    code = "import sys, relalg.bridges; assert not {'torch', 'jax'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)
