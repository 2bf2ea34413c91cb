"""What a gradient saves, how it runs again and in other graphs, and what it refuses."""

from __future__ import annotations

import contextlib
import gc
import itertools
import os
import re
import shutil
import signal
import warnings
import weakref
from typing import Literal

import numpy as np
import pytest

from relalg import (
    Array,
    DataError,
    DeviceError,
    Field,
    Float32,
    Float64,
    Global,
    Graph,
    Grid2,
    Int32,
    KernelError,
    Relation,
    Row,
    SchemaError,
    StagingError,
    StaleValueWarning,
    Store,
    Struct,
    Vec2d,
    VerificationError,
    export,
    floor,
    gradient,
    kernel,
    maximum,
    operation,
    sin,
    stop_gradient,
)
from relalg.executors.local import LocalExecutor
from relalg.gradients.counters import assign
from relalg.gradients.launches import LaunchRule
from relalg.gradients.rules import Derivation
from relalg.gradients.tape import Tape
from relalg.graphs.graph import steps_of
from relalg.graphs.runner import Runner
from relalg.runtime import steps
from relalg.runtime.context import context_of
from relalg.typed.fields import column_of, field_for
from relalg.typed.globals import global_for, global_kind, register_of


class Items(Relation):
    x: Field[Items, Float64]
    n: Field[Items, Int32]
    other: Field[Items, Row[Items] | None]


class Cells(Grid2, periodic=True):
    before: Field[Cells, Float32]
    u: Field[Cells, Float32]
    speed: Field[Cells, Float32]


loss = Global(Float64)
count = Global(Int32)
START = np.array([0.3, -0.7, 1.1])
RATE = 0.01


@kernel
def drift(r: Row[Items]) -> None:
    r.x += RATE * sin(r.x)


@kernel
def total(r: Row[Items]) -> None:
    loss.value += r.x


def expected(x, turns, rate=0.01):
    slope = np.ones_like(x)
    for _ in range(turns):
        x, slope = x + rate * np.sin(x), slope * (1 + rate * np.cos(x))
    return pytest.approx(slope, 1e-9)


def drifting(device, turns, start=START, step=drift):
    store = Store(device)
    items = store.add(Items, len(start))
    store[Items.x] = start
    graph = Graph(store)
    with graph.repeat(turns):
        graph.call(step, items)
    graph.call(total, items)
    return store, graph


def saved_bytes(d):
    return int(re.search(r"([\d,]+) bytes", d.explain())[1].replace(",", ""))


def field_bytes(store):
    tables = context_of(store).storage.tables.values()
    return sum(x.size * rows.capacity for rows in tables for x in rows.columns.values())


@kernel
def leap(c: Row[Cells]) -> None:
    bend = c(1, 0).u + c(-1, 0).u + c(0, 1).u + c(0, -1).u - 4 * c.u
    c.before = 2 * c.u - c.before + c.speed * bend


@kernel
def energy(c: Row[Cells]) -> None:
    loss.value += Float64(c.u**2)


def wave(device, turns, size=16):
    store = Store(device)
    cells = store.add(Cells, (size, size))
    bump = np.exp(-((np.indices((size, size)) - size / 2) ** 2).sum(axis=0) / 8)
    store[Cells.u], store[Cells.before], store[Cells.speed] = bump, bump, 0.2
    graph = Graph(store)
    with graph.repeat(turns):
        graph.call(leap, cells)
        graph.swap(Cells.before, Cells.u)
    graph.call(energy, cells)
    return store, graph


@pytest.mark.parametrize("fields", [12, 16, 30])
def test_checkpoints_change_no_bit_and_keep_to_the_memory(device, fields):
    found = []
    for memory in None, fields * 16 * 16 * 4 + 64:
        store, graph = wave(device, 13 if device == "python" else 29)
        own = 2 * field_bytes(store) + 1024  # the fields, their shadows and a shadow's spare
        d = gradient(store, graph, loss, [Cells.speed], memory=memory and memory + 3 * 1024)
        d.run()
        found.append([store[x].tolist() for x in (d[Cells.speed], Cells.u, Cells.before)])
        assert field_bytes(store) - own <= saved_bytes(d) <= (memory or np.inf) + 3 * 1024
    assert found[0] == found[1]


@pytest.mark.parametrize("margin", [0, 1, 5])
def test_a_stencil_in_place_over_a_box_of_its_grid(device, margin):
    store, _ = wave(device, 0, 12)
    is_inside = np.pad(np.ones((12 - 2 * margin,) * 2, bool), margin)
    cells, graph = store.all(Cells), Graph(store)
    with graph.repeat(4):
        graph.call(leap, cells.where(is_inside) if margin else cells)
        graph.swap(Cells.before, Cells.u)
    graph.call(energy, cells)
    way = np.random.default_rng(0).normal(size=(12, 12))
    u, before, speed = store[Cells.u] + 1e-30j * way, store[Cells.before], 0.2 + 1e-30j * way.T
    for _ in range(4):
        bend = sum(np.roll(u, by, axis) for by in (1, -1) for axis in (0, 1)) - 4 * u
        u, before = np.where(is_inside, 2 * u - before + speed * bend, before), u
    d = gradient(store, graph, loss, [Cells.u, Cells.speed])
    d.run()
    found = np.vdot(store[d[Cells.u]], way) + np.vdot(store[d[Cells.speed]], way.T)
    assert found == pytest.approx((u**2).sum().imag * 1e30, 1e-4)


def test_a_turn_of_the_wave_takes_one_launch_each_way_and_no_copy_or_fill():
    def launches(turns):
        store, graph = wave("cpu", turns)
        return sum(n for _, n in steps.runs(steps_of(gradient(store, graph, loss, [Cells.speed]))))

    assert launches(30) - launches(20) == 2 * 10


def test_explain_says_what_is_saved_and_recomputed():
    store, graph = wave("cpu", 100)
    assert gradient(store, graph, loss, [Cells.speed]).explain().splitlines()[1:] == [
        "  repeat 100: saves every turn, and recomputes none",
        "    leap saves Cells.before, by a swap",
        "  sets aside the final Cells.u, Cells.before, while it goes backwards",
    ]
    tight = gradient(store, graph, loss, [Cells.speed], memory=40_000).explain()
    assert re.search(r"checkpoints Cells.u, Cells.before every \d+ turns; .* at most once", tight)


def test_ten_thousand_steps_of_a_large_wave_fit_in_200_megabytes():
    store, graph = wave("cpu", 10_000, 512)
    d = gradient(store, graph, loss, [Cells.speed], memory=200_000_000)
    assert saved_bytes(d) <= 200_000_000
    assert "recomputes each at most twice" in d.explain()


def test_a_linear_loop_saves_no_turn():
    store, graph = wave("cpu", 10**9)
    assert (
        "repeat 1,000,000,000: saves nothing" in gradient(store, graph, loss, [Cells.u]).explain()
    )


@pytest.mark.slow
def test_a_million_turns():
    @kernel
    def shrink(r: Row[Items]) -> None:
        r.x -= 1e-6 * r.x * r.x

    store, graph = drifting("cpu", 10**6, np.abs(START), shrink)
    d = gradient(store, graph, loss, [Items.x])
    d.run()
    assert len(list(steps.leaves(steps_of(d)))) < 20_000
    assert store[d[Items.x]] == pytest.approx(1 / (1 + np.abs(START)) ** 2, 1e-5)


@pytest.mark.parametrize("turns", [0, 1, 33, 70])
def test_a_while_loop_with_a_huge_limit(device, turns):
    store, _ = drifting(device, 0)

    def tick():
        count.value += 1

    graph = Graph(store)
    with graph.loop_while(lambda: count.value < turns, 2**62):
        graph.call(drift, store.all(Items))
        graph.scalar(tick)
    graph.call(total, store.all(Items))
    d = gradient(store, graph, loss, [Items.x])
    d.run()
    assert store[d[Items.x]] == expected(START, turns)
    assert store[count] == turns


def test_the_same_branches_are_taken_though_other_values_are_recomputed(device, monkeypatch):
    noise, graph = Global(Int32), Graph(store := drifting(device, 0)[0])

    def tick():
        count.value += 1
        noise.value = 0

    def forward(rule, *, again):  # stands for a sum that rounds otherwise the second time
        is_noisy = again and register_of(noise) in rule.changes
        return usual(rule, again=again) + [assign(register_of(noise), 1)] * is_noisy

    usual = LaunchRule.forward
    monkeypatch.setattr(LaunchRule, "forward", forward)
    with graph.repeat(40):
        graph.scalar(tick)
        with graph.when(lambda: count.value % 3 == 0 and noise.value == 0):
            graph.call(drift, store.all(Items))
    graph.call(total, store.all(Items))
    d = gradient(store, graph, loss, [Items.x], memory=2000)
    assert "checkpoints" in d.explain()
    assert f"set {register_of(noise)}" in d.draw()
    d.run()
    assert store[d[Items.x]] == expected(START, 13)


@pytest.mark.parametrize("layout", [None, "aos", "blocks"])
def test_vectors_structs_with_keys_and_long_globals_in_any_layout(device, layout):
    class Link(Struct):
        to: Row[Items]
        weight: Float64

    link, v = Field(Items, Link), Field(Items, Vec2d)
    gains = Global(Array[Literal[20], Float64], np.linspace(1, 2, 20))

    @kernel
    def turn(r: Row[Items]) -> None:
        v[r] = Vec2d(v[r].y * link[r].weight, sin(v[r].x + link[r].to.x)) * gains.value[count.value]
        link[r] = Link(r, link[r].weight * v[r].y)

    @kernel
    def start(r: Row[Items]) -> None:
        link[r] = Link(r, r.x)

    @kernel
    def end(r: Row[Items]) -> None:
        r.x = v[r].x + v[r].y

    def retune():
        count.value += 1
        gains.value[count.value] *= gains.value[count.value - 1]

    store, _ = drifting(device, 0)
    store[v], items, graph = [0.9, 0.8], store.all(Items), Graph(store)
    if layout:
        store.pin_layout([v, Items.x], layout)
    graph.call(start, items)
    with graph.repeat(3):
        graph.call(turn, items)
        graph.scalar(retune)
    graph.call(end, items)
    graph.call(total, items)
    gradient(store, graph, loss, [v, gains, Items.x]).check()


@pytest.mark.slow
@pytest.mark.parametrize("size", [3000, 9000, 60_000])
def test_recomputed_sums_on_several_threads_have_the_same_bits(size):
    """The run is chaotic, so a difference in one bit would grow to all of them."""
    mean, pushed = Global(Float64), Field(Items, Float64)

    @kernel
    def stir(r: Row[Items]) -> None:
        r.x = 3 * sin(r.x + mean.value / size + pushed[r])
        pushed[r] = 0

    @kernel
    def push(r: Row[Items]) -> None:
        loss.value += r.x
        if (other := r.other) is not None:
            pushed[other] += r.x * r.x

    @kernel
    def fold(r: Row[Items]) -> None:
        r.x = sin(r.x) * 2

    @kernel
    def average(r: Row[Items]) -> None:
        mean.value += r.x

    random, store = np.random.default_rng(0), Store(threads=3)
    items, graph, start = store.add(Items, size), Graph(store), random.normal(size=size)
    store[Items.other] = random.integers(size, size=size)
    with graph.repeat(60):
        graph.call(stir, items)
        graph.call(store.__setitem__, mean, 0)
        graph.call(fold, items)
        graph.call(average, items)
        graph.call(push, items)
    found = []
    for memory in None, 30 * 8 * size:
        d = gradient(store, graph, loss, [Items.x], memory=memory)
        store[Items.x], store[pushed], store[mean], store[loss] = start, 0, 0, 0
        d.run()
        found.append(store[d[Items.x]])
    assert "checkpoints" in d.explain()
    np.testing.assert_allclose(*found, rtol=1e-6)


@pytest.mark.slow
@pytest.mark.skipif(not (shutil.which("cc") or os.environ.get("CI")), reason="it needs a compiler")
@pytest.mark.parametrize("memory", [None, 30_000, 18_500])
def test_an_exported_gradient_equals_the_stores(tmp_path, memory):
    store, graph = wave("cpu", 50)
    d = gradient(store, graph, loss, [Cells.speed], memory=memory)
    module = export.Module("wave", store)
    module.graph("differentiate", d)
    module.name(slope=d[Cells.speed], misfit=loss)
    loaded = export.load(module.write(tmp_path)).store({"Cells": (16, 16)})
    for field in Cells.u, Cells.before, Cells.speed:
        loaded[str(column_of(field))] = store[field]
    for _ in range(2):
        loaded.run("differentiate")
        d.run()
        np.testing.assert_allclose(loaded["slope"], store[d[Cells.speed]], 1e-4, 1e-4)
        assert loaded["misfit"] == pytest.approx(store[loss])


@pytest.mark.slow
@pytest.mark.skipif(not (shutil.which("cc") or os.environ.get("CI")), reason="it needs a compiler")
def test_an_exported_gradient_follows_the_rows_chosen_for_what_was_a_box(tmp_path):
    @kernel
    def scale(c: Row[Cells]) -> None:
        c.u *= c(1, 0).speed

    @kernel
    def add(c: Row[Cells]) -> None:
        loss.value += Float64(c.u)

    cells = (store := Store()).add(Cells, (8, 8))
    box, graph = cells.where(cells.ids() >= 8), Graph(store)
    with graph.repeat(3):
        graph.call(scale, box)
    graph.call(add, cells)
    d, module = gradient(store, graph, loss, [Cells.speed]), export.Module("box", store)
    (outer := Graph(store)).call(d)
    with pytest.raises(DeviceError, match="Export the gradient by itself"):
        module.graph("descend", outer)
    module.graph("differentiate", d)
    module.name(free=box, slope=d[Cells.speed], misfit=loss)
    loaded = export.load(module.write(tmp_path)).store({"Cells": (8, 8)})
    loaded.choose("free", [1, 10])
    loaded["Cells.u"], loaded["Cells.speed"] = np.ones((8, 8)), np.full((8, 8), 2)
    loaded.run("differentiate")
    assert loaded["misfit"] == 62 + 2 * 2**3
    assert loaded["slope"].ravel().tolist() == [3 * 2**2 * (i in (9, 18)) for i in range(64)]


def test_loops_nested_eight_deep():
    graph = Graph(store := drifting("python", 0)[0])
    with contextlib.ExitStack() as blocks:
        for _ in range(8):
            blocks.enter_context(graph.repeat(2))
        graph.call(drift, store.all(Items))
    graph.call(total, store.all(Items))
    d = gradient(store, graph, loss, [Items.x])
    d.run()
    assert store[d[Items.x]] == expected(START, 256)


def test_the_halves_of_a_tape_run_apart_from_any_seeds(device):
    store, graph = drifting(device, 7)
    context, x, y = context_of(store), column_of(Items.x), register_of(loss)
    derivation = Derivation(context)
    tape = Tape(derivation, steps_of(graph), [x], [x, y])
    Runner(context, tape.forward).run([])
    final, shadow = store[Items.x], field_for(derivation.shadow(x))
    store[shadow], store[global_for(derivation.shadow(y), global_kind(loss))] = [1, 2, 3], 10
    Runner(context, tape.backward).run([])
    assert store[shadow] / [11, 12, 13] == expected(START, 7)
    assert (store[Items.x] == final).all()


def test_nothing_is_printed_or_warned_twice(device, capfd):
    @kernel
    def noisy(r: Row[Items]) -> None:
        print("step", r.n)
        r.x += 0.01 * sin(r.x)

    store, _ = drifting(device, 0, START[:1])
    graph = Graph(store)
    with graph.repeat(20):
        graph.call(noisy, store.all(Items))
        graph.warn(lambda: count.value == 0, "no count")
    graph.call(total, store.all(Items))
    d = gradient(store, graph, loss, [Items.x], memory=1400)
    assert "checkpoints" in d.explain()
    d.check()
    with pytest.warns(UserWarning, match="no count") as warned:
        d.run()
    assert store[d[Items.x]] == expected(START[:1], 20)
    assert (len(warned), capfd.readouterr().out) == (1, "step 0\n" * 20)


def test_it_follows_a_table_that_grows_and_shrinks(device):
    store, graph = drifting(device, 30)
    d = gradient(store, graph, loss, [Items.x], memory=30_000)
    d.run()
    assert "recomputes none" in d.explain()
    store.append(Items, 37)
    store[Items.x] = start = np.linspace(-1, 1, 40)
    d.run()
    assert store[d[Items.x]] == expected(start, 30)
    assert saved_bytes(d) <= 30_000
    store.delete(store.all(Items).where(start < 0))
    store[Items.x] = start[20:]
    d.run()
    assert store[d[Items.x]] == expected(start[20:], 30)
    store.append(Items, 1000)
    before = store[Items.x]
    with pytest.raises(DataError, match="memory=30,000 is too small"):
        d.run()
    assert (store[Items.x] == before).all()


def test_the_least_memory_still_serves_once_a_table_is_padded():
    class Ties(Relation):
        item: Field[Ties, Row[Items]]
        x: Field[Ties, Float64]

    @kernel
    def bend(t: Row[Ties]) -> None:
        t.x += 0.01 * sin(t.x)

    @kernel
    def gather(r: Row[Items]) -> None:
        for t in Ties.item.inverse(r):
            loss.value += t.x

    store, _ = drifting("cpu", 0, np.zeros(400))
    ties, graph, start = store.add(Ties, 2000), Graph(store), np.linspace(-1, 1, 2000)
    store[Ties.item] = np.random.default_rng(0).integers(400, size=2000)
    with graph.repeat(8):
        graph.call(bend, ties)
    graph.call(gather, store.all(Items))
    with pytest.raises(DataError) as refusal:
        gradient(store, graph, loss, [Ties.x], memory=0)
    least = int(re.search(r"needs ([\d,]+)", str(refusal.value))[1].replace(",", ""))
    d = gradient(store, graph, loss, [Ties.x], memory=least)
    for _ in range(3):
        store[Ties.x] = start
        d.run()
        assert store[d[Ties.x]] == expected(start, 8)
    assert saved_bytes(d) > least


@pytest.mark.parametrize("memory", [None, 2200])
def test_keys_that_change_in_every_turn_and_between_runs(device, memory):
    @kernel
    def gather(r: Row[Items], out: Field[Items, Float64]) -> None:
        out[r] = r.x
        for s in Items.other.inverse(r):
            out[r] += 0.1 * sin(s.x)

    @kernel
    def repoint(r: Row[Items], out: Field[Items, Row[Items] | None]) -> None:
        s = r.other
        out[r] = None if s is None else s.other

    store, _ = drifting(device, 0)
    items, graph = store.all(Items), Graph(store)
    spare, keys = Field(Items, Float64), Field(Items, Row[Items] | None)
    with graph.repeat(9):
        graph.call(gather, items, spare)
        graph.call(repoint, items, keys)
        graph.swap(Items.x, spare)
        graph.swap(Items.other, keys)
    graph.call(total, items)
    d = gradient(store, graph, loss, [Items.x], memory=memory)
    for other in np.array([1, 2, 0]), np.array([1, 2, 2]):
        store[Items.x], store[Items.other] = START, other
        d.run()
        x, at = START + 1e-30j * np.eye(3), other
        for _ in range(9):
            x, at = x + 0.1 * np.sin(x) @ np.eye(3)[at], at[at]
        assert store[d[Items.x]] == pytest.approx(x.sum(axis=1).imag * 1e30)
        assert (store[Items.other] == at).all()
    store[Items.other] = store[keys] = 0
    store.delete(items.where(np.arange(3) > 0))  # no saved key still leads there


def test_it_nests_in_a_graph_that_descends(device):
    store, graph = drifting(device, 5)
    items, start = store.all(Items), Field(Items, Float64)
    store[start] = START
    d = gradient(store, graph, loss, [Items.x])

    @kernel
    def descend(r: Row[Items]) -> None:
        start[r] -= 0.1 * d[Items.x][r]

    outer = Graph(store)
    with outer.repeat(3):
        outer.call(store.copy, start, Items.x)
        outer.call(d)
        outer.call(descend, items)
    outer.run()
    x = START
    for _ in range(3):
        x = x - 0.1 * expected(x, 5).expected
    assert store[start] == pytest.approx(x)
    with pytest.raises(StagingError, match="a gradient cannot be differentiated"):
        gradient(store, outer, loss, [start])


@pytest.mark.filterwarnings("ignore::relalg.RestagingWarning")
def test_a_rebound_name_is_followed_and_an_outer_graph_warns_of_it(monkeypatch):
    store, graph = drifting("cpu", 5)
    d, outer = gradient(store, graph, loss, [Items.x]), Graph(store)
    outer.call(d)
    d.run()
    monkeypatch.setitem(globals(), "RATE", 0.5)
    store[Items.x] = START
    d.run()
    assert store[d[Items.x]] == expected(START, 5, 0.5)
    store[Items.x] = START
    with pytest.warns(StaleValueWarning, match="RATE"):
        outer.run()
    assert store[d[Items.x]] == expected(START, 5)


def test_hidden_fields_stay_out_of_checkpoints_and_are_freed(device, tmp_path):
    store, graph = drifting(device, 10)
    graph.run()
    store.save(tmp_path / "plain")
    own = field_bytes(store)
    d = gradient(store, graph, loss, [Items.x, loss])
    d.run()
    store.save(tmp_path / "with")
    assert (tmp_path / "with").stat().st_size == pytest.approx(
        (tmp_path / "plain").stat().st_size, abs=16
    )
    store.load(tmp_path / "plain")
    start = store[Items.x]
    d.run()
    assert store[d[Items.x]] == expected(start, 10)
    assert field_bytes(store) > 10 * START.nbytes + own
    reference = weakref.ref(d)
    del d
    assert reference() is None
    gc.collect()
    assert field_bytes(store) <= own + 2 * 16 * 4


def test_an_error_in_the_forward_half_is_the_runs_own(device):
    @kernel
    def checked(r: Row[Items]) -> None:
        assert r.x < 2, "too far"
        r.x += 0.01 * sin(r.x)

    store, graph = drifting(device, 10, START + 1, checked)
    d = gradient(store, graph, loss, [Items.x])
    with pytest.raises(KernelError, match="too far"):  # noqa: PT012
        d.run()
        store.synchronize()
    store[Items.x] = START
    d.run()
    assert store[d[Items.x]] == expected(START, 10)


def interrupt(store, d, start):
    """Whether a run was stopped in its backward half, in which case it checks the store."""
    store[Items.x], store[loss] = start, 0
    try:
        d.run()
    except KeyboardInterrupt as stop:
        return "as its forward run left it" in str(getattr(stop, "__notes__", ""))
    return False


def test_ctrl_c_at_any_swap_of_the_backward_half_leaves_the_results(monkeypatch):
    swap, due = LocalExecutor.swap, []

    def failing(executor, a, b):
        if due and due.pop():
            raise KeyboardInterrupt
        swap(executor, a, b)

    monkeypatch.setattr(LocalExecutor, "swap", failing)
    store, graph = drifting("python", 12)
    d = gradient(store, graph, loss, [Items.x], memory=1200)
    d.run()
    final, stopped = (store[Items.x].tolist(), store[loss]), 0
    for turn in range(60):
        due[:] = [True] + [False] * turn
        if interrupt(store, d, START):
            stopped += 1
            assert (store[Items.x].tolist(), store[loss]) == final
    due.clear()
    assert stopped > 10
    assert not interrupt(store, d, START)
    assert store[d[Items.x]] == expected(START, 12)


@pytest.mark.slow
def test_ctrl_c_in_a_native_backward_half_leaves_the_results():
    start = np.linspace(-1, 1, 5000)
    store, graph = drifting("cpu", 2000, start)
    d = gradient(store, graph, loss, [Items.x], memory=10**6)
    d.run()
    final, slope = store[Items.x], store[d[Items.x]]
    usual = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for delay in 0.002 * 1.3 ** np.arange(30):
            signal.setitimer(signal.ITIMER_REAL, delay)
            if was_stopped := interrupt(store, d, start):
                break
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, usual)
    assert was_stopped
    assert (store[Items.x] == final).all()
    assert not interrupt(store, d, start)
    assert (store[d[Items.x]] == slope).all()


@pytest.mark.parametrize("wrt", [[Cells.speed], [Cells.u, Cells.before]])
def test_check_passes_in_float32_and_changes_nothing(device, wrt):
    store, graph = wave(device, 3 if device == "python" else 50, 8)
    d = gradient(store, graph, loss, wrt)
    store[d[wrt[0]]], store[loss] = 7, 3
    every = [Cells.u, Cells.before, Cells.speed, loss, d[wrt[0]]]
    before = [np.asarray(store[x]).tolist() for x in every]
    d.check()
    assert [np.asarray(store[x]).tolist() for x in every] == before


@pytest.mark.parametrize(("real", "error"), [(Float32, 0.02), (Float64, 1e-4)])
def test_check_finds_a_slope_that_is_slightly_off(device, real, error):
    x, y = Field(Items, real), Global(real)

    @kernel
    def hidden(r: Row[Items]) -> None:
        y.value += sin(x[r]) + error * floor(x[r] * 2.0**60) / 2.0**60

    store, _ = drifting(device, 0)
    store[x] = START
    d = gradient(store, lambda: hidden(store.all(Items)), y, [x])
    with pytest.raises(VerificationError, match="disagrees with finite differences"):
        d.check()
    assert store[x] == pytest.approx(START)


@pytest.mark.parametrize("count", [1, 50])
def test_check_blames_no_right_gradient_for_the_rounding_of_float32(count):
    """Small steps leave such a loss as it was, and at the best fit its slope is all rounding."""
    x, v, k, aim = (Field(Items, Float32) for _ in range(4))
    drag, misfit = Global(Float32), Global(Float32)

    @kernel
    def swing(r: Row[Items]) -> None:
        v[r] -= 0.01 * (k[r] * sin(x[r]) + drag.value * v[r])
        x[r] += 0.01 * v[r]

    @kernel
    def compare(r: Row[Items]) -> None:
        misfit.value += (x[r] - aim[r]) ** 2

    store, random = Store(), np.random.default_rng(0)
    items, graph = store.add(Items, count), Graph(store)
    with graph.repeat(100):
        graph.call(swing, items)
    graph.call(compare, items)
    d = gradient(store, graph, misfit, [drag, k])
    for origin, friction, miss in itertools.product([0, 100], [1e-4, 0.3], [0, 1e-3]):
        store[k], store[drag] = random.uniform(1, 2, count), friction
        store[x] = start = origin + random.random(count)
        store[v] = 1
        graph.run()
        store[aim] = store[x] + miss
        store[x], store[v], store[misfit] = start, 1, 0
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "finite differences are too noisy")
            d.check()


@pytest.mark.parametrize(
    ("real", "f", "passes"),
    [
        (Float64, lambda x: Float64(sin(Float32(x))), True),
        (Float32, lambda x: maximum(x - 1.001, 0), True),
        (Float64, lambda x: x - stop_gradient(x), False),
    ],
)
def test_check_where_small_steps_leave_the_loss_as_it_was(real, f, passes):
    x, y, store = Global(real, 1), Global(real), Store()

    def step() -> None:
        y.value = f(x.value)

    (graph := Graph(store)).scalar(step)
    with contextlib.nullcontext() if passes else pytest.raises(VerificationError):
        gradient(store, graph, y, [x]).check()


def test_check_says_when_it_cannot_tell():
    x, y = Field(Items, Float32), Global(Float32, 1e9)

    @kernel
    def drowned(r: Row[Items]) -> None:
        y.value += sin(x[r])

    store, _ = drifting("cpu", 0)
    with pytest.warns(UserWarning, match="too noisy"):
        gradient(store, lambda: drowned(store.all(Items)), y, [x]).check()


def test_a_loss_that_ignores_an_input_gives_zeros_and_a_warning(device):
    store, graph = drifting(device, 2)
    unused = Field(Items, Float64)
    with pytest.warns(UserWarning, match="does not depend on the starting value of unused") as w:
        d = gradient(store, graph, loss, [Items.x, unused])
    assert w[0].filename == __file__
    store[d[unused]] = 5
    d.run()
    assert not store[d[unused]].any()


@operation
def bump(r: Row[Items]) -> None:
    r.x += 1


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"wrt": [Items.n]}, SchemaError, "Items.n holds Int32, and only floats"),
        ({"wrt": [Items.x, count]}, SchemaError, "count holds Int32"),
        ({"wrt": [Items.other]}, SchemaError, "only floats"),
        ({"wrt": Items.x}, SchemaError, "wrt is a list"),
        ({"wrt": []}, SchemaError, "wrt is a list"),
        ({"wrt": [0.5]}, SchemaError, "keep it in a Global"),
        ({"loss": count}, SchemaError, "a loss is a Global of Float32 or Float64"),
        ({"loss": Items.x}, SchemaError, "a loss is a Global"),
        ({"memory": 100}, DataError, r"memory=100 is too small: this gradient needs [\d,]+ bytes"),
        ({"memory": -1}, DataError, "memory is a whole number"),
        ({"memory": "1 GB"}, DataError, "memory is a whole number"),
    ],
)
def test_bad_input_is_refused_at_the_users_line(change, error, words):
    store, graph = drifting("cpu", 100)
    with pytest.raises(error, match=words) as refusal:
        gradient(store, graph, **{"loss": loss, "wrt": [Items.x]} | change)
    assert "test_gradient.py" in str(refusal.value)
    assert (store[Items.x] == START).all()


def test_an_operation_on_the_path_is_refused():
    store, graph = drifting("cpu", 1)
    row = store.all(Items)[0]
    with pytest.raises(StagingError, match="cannot be part of a graph"):
        gradient(store, lambda: (graph(), bump(row))[0], loss, [Items.x])
    assert (store[Items.x] == START).all()


def test_only_the_inputs_have_derivatives():
    store, graph = drifting("cpu", 1)
    with pytest.raises(SchemaError, match="Add loss to its `wrt`"):
        gradient(store, graph, loss, [Items.x])[loss]
