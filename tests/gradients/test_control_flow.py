"""Random graphs, against complex-step derivatives of the same steps in NumPy."""

from __future__ import annotations

import contextlib
import random
import re
import warnings

import numpy as np
import pytest

from relalg import (
    DataError,
    Field,
    Float64,
    Global,
    Graph,
    Int32,
    Relation,
    Row,
    Store,
    cos,
    gradient,
    kernel,
    sin,
)

SIZE, SOME = 5, [1, 3]


class Beads(Relation):
    a: Field[Beads, Float64]
    b: Field[Beads, Float64]
    c: Field[Beads, Float64]
    next: Field[Beads, Row[Beads]]


Number = Field[Beads, Float64]
FIELDS = [Beads.a, Beads.b, Beads.c]
NEXT = np.array([2, 0, 0, 4, 3])
gain, loss, clock = Global(Float64), Global(Float64), Global(Int32)
COUNTERS = [Global(Int32) for _ in range(3)]


@kernel
def bend(r: Row[Beads], x: Number, y: Number) -> None:
    x[r] = 0.8 * x[r] + 0.3 * sin(x[r] * y[r])


@kernel
def fetch(r: Row[Beads], x: Number, y: Number) -> None:
    x[r] = cos(y[r.next] * gain.value)


@kernel
def push(r: Row[Beads], x: Number, y: Number) -> None:
    x[r.next] += 0.1 * sin(y[r])


@kernel
def mix(r: Row[Beads], x: Number, y: Number) -> None:
    x[r] = 0.5 * x[r] + 0.25 * y[r]


@kernel
def measure(r: Row[Beads], x: Number, y: Number) -> None:
    loss.value += 0.1 * x[r] * y[r]


def retune() -> None:
    gain.value = 0.9 * gain.value + 0.2 * sin(loss.value * gain.value)
    clock.value += 1


def generate(rng, depth=0):
    made = []
    for _ in range(rng.randint(1, 4)):
        x, y = rng.sample(FIELDS, 2)
        kinds = ["kernel"] * 6 + ["swap", "swap", "copy", "fill", "scalar"]
        match rng.choice(kinds + ["repeat", "repeat", "while", "when"] * (depth < 3)):
            case "kernel":
                k = rng.choice([bend, bend, fetch, push, mix, measure])
                made.append(("kernel", k, x, y, rng.random() < 0.25))
            case "repeat" | "while" as kind:
                times = rng.choice([0, 1, 2, 3, 5, 11, 23][: 7 - 2 * depth])
                made.append((kind, times, generate(rng, depth + 1), COUNTERS[depth]))
            case "when":
                made.append(("when", generate(rng, depth + 1), generate(rng, depth + 1)))
            case kind:
                made.append((kind, x, y))
    return made


def record(graph, store, steps):
    beads = store.all(Beads)

    def loop(times, body, count):
        def tick():
            count.value += 1

        graph.call(store.__setitem__, count, 0)
        with graph.loop_while(lambda: count.value < times - clock.value % 2, 40):
            record(graph, store, body)
            graph.scalar(tick)

    for step in steps:
        match step:
            case "kernel", k, x, y, is_part:
                graph.call(
                    k, beads.where(np.isin(np.arange(SIZE), SOME)) if is_part else beads, x, y
                )
            case "swap", x, y:
                graph.swap(x, y)
            case "copy", x, y:
                graph.call(store.copy, y, x)
            case "fill", x, _:
                graph.call(store.__setitem__, x, 0.7)
            case "scalar", *_:
                graph.scalar(retune)
            case "repeat", times, body, _:
                with graph.repeat(times):
                    record(graph, store, body)
            case "while", *rest:
                loop(*rest)
            case "when", body, otherwise:
                with graph.when(lambda: clock.value % 3 != 1):
                    record(graph, store, body)
                with graph.otherwise():
                    record(graph, store, otherwise)


def in_numpy(s, steps):
    for step in steps:
        match step:
            case "kernel", k, x, y, is_part:
                r = SOME if is_part else np.arange(SIZE)
                if k is bend:
                    s[x][r] = 0.8 * s[x][r] + 0.3 * np.sin(s[x][r] * s[y][r])
                elif k is fetch:
                    s[x][r] = np.cos(s[y][NEXT[r]] * s[gain])
                elif k is push:
                    np.add.at(s[x], NEXT[r], 0.1 * np.sin(s[y][r]))
                elif k is mix:
                    s[x][r] = 0.5 * s[x][r] + 0.25 * s[y][r]
                else:
                    s[loss] += 0.1 * (s[x][r] * s[y][r]).sum()
            case "swap", x, y:
                s[x], s[y] = s[y], s[x]
            case "copy", x, y:
                s[x] = s[y].copy()
            case "fill", x, _:
                s[x][:] = 0.7
            case "scalar", *_:
                s[gain] = 0.9 * s[gain] + 0.2 * np.sin(s[loss] * s[gain])
                s[clock] += 1
            case "repeat", times, body, _:
                for _ in range(times):
                    in_numpy(s, body)
            case "while", times, body, _:
                turns = 0
                while turns < times - s[clock] % 2:
                    in_numpy(s, body)
                    turns += 1
            case "when", body, otherwise:
                in_numpy(s, body if s[clock] % 3 != 1 else otherwise)


def complex_step(start, steps, x):
    found = np.zeros(np.shape(start[x]))
    for at in np.ndindex(found.shape):
        s = {k: v if k is clock else np.array(v, complex) for k, v in start.items()}
        s[x][at] += 1e-30j
        in_numpy(s, steps)
        found[at] = s[loss].imag * 1e30
    return found


def least_memory(make):
    with contextlib.suppress(DataError):
        make(0)
        return 0
    with pytest.raises(DataError) as refusal:
        make(0)
    return int(re.search(r"needs ([\d,]+) bytes", str(refusal.value))[1].replace(",", ""))


def compare(device, seed):
    rng, numbers = random.Random(seed), np.random.default_rng(seed)
    steps = [*generate(rng), ("repeat", rng.choice([2, 7, 19]), generate(rng, 1), None)]
    steps += [*generate(rng), ("kernel", measure, *rng.sample(FIELDS, 2), False)]
    wrt = rng.sample([*FIELDS, gain, loss], rng.randint(1, 4))
    store = Store(device)
    store.add(Beads, SIZE)
    store[Beads.next] = NEXT
    graph = Graph(store)
    record(graph, store, steps)

    def make(memory):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".* does not depend on")
            return gradient(store, graph, loss, wrt, memory=memory)

    least = least_memory(make)
    for d in make(None), make(rng.choice([least, least, least * 3 // 2, least * 3])):
        for turn in range(2):
            start = {x: numbers.uniform(-1, 1, SIZE) for x in FIELDS}
            start |= {gain: numbers.uniform(), loss: 0.3, clock: turn}
            ends = []
            for each in graph, d:
                for x, value in start.items():
                    store[x] = value
                each.run()
                ends.append([np.asarray(store[x]).tolist() for x in [*start, *COUNTERS]])
            if device in ("cpu", "python"):  # on a GPU, sums are taken in any order
                assert ends[0] == ends[1]
            for x in wrt:
                expected = complex_step(start, steps, x)
                np.testing.assert_allclose(store[d[x]], expected, 1e-8, 1e-12, err_msg=d.explain())


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_random_graphs_on_each_device(device, seed):
    compare(device, seed)


@pytest.mark.parametrize("seed", range(3, 30))
def test_random_graphs_in_the_interpreter(seed):
    compare("python", seed)
