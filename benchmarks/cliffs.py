"""Varies one thing at a time, and looks for a step at which the cost per unit of work doubles.

Each point of a sweep is checked against NumPy. The points then take turns, so that a slow spell of
the machine does not pass for a cliff. The exit status is 1 if the costs of two neighbouring points
differ by a factor of 2 or more, either way.
"""

import argparse
import itertools
import math
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Literal, NamedTuple

import numpy as np

from relalg import (
    Array,
    Field,
    Float32,
    Global,
    Grid1,
    Grid2,
    Grid3,
    Int32,
    Mat,
    Query,
    Relation,
    Row,
    Store,
    Vec,
    kernel,
)

F = np.float32
SIZES = range(2, 33)
BINS = 16, 17, 32, 33, 64, 65, 128, 256, 257, 512, 1024, 2048, 4096
LENGTHS = *range(1, 36), 40, 47, 48, 49, 63, 64, 65, 100, 128, 129, 255, 256, 257, 512, 513, 1024
SKEWS = 0, 1, 1.5, 2, 3, 4, 6, 10, 20, 50, 200, math.inf
SHORT_LINES = (1000,), (1, 1000), (4, 250)
LONG_LINES = (10**7,), (1, 10**7), (2500, 4000)
rng = np.random.default_rng(0)


class Point(NamedTuple):
    step: Callable[[], None]
    units: int
    result: Callable[[], np.ndarray]  # after one step
    expected: np.ndarray


def product(n):
    """A matrix product. The unit is a multiply-add."""
    square, count = Mat[Literal[n], Literal[n], Float32], 2**18 // n**2 // 16 * 16

    class Elements(Relation):
        a: "Field[Elements, square]"
        b: "Field[Elements, square]"
        c: "Field[Elements, square]"

    @kernel
    def multiply(e: Row[Elements]) -> None:
        e.c = e.a @ e.b

    store, (a, b) = Store(), rng.random((2, count, n, n), F)
    step = partial(multiply, store.add(Elements, count))
    store[Elements.a], store[Elements.b] = a, b
    return Point(step, count * n**3, lambda: store[Elements.c], a @ b)


def entries(n):
    """A matrix filled by two loops. The unit is an entry."""
    square, count = Mat[Literal[n], Literal[n], Float32], 2**20 // n**2 // 16 * 16
    vector = Vec[Literal[n], Float32]

    class Elements(Relation):
        x: "Field[Elements, vector]"
        k: "Field[Elements, square]"

    @kernel
    def assemble(e: Row[Elements]) -> None:
        k = square(0)
        for i in range(n):
            for j in range(n):
                k[i, j] = e.x[i] * e.x[j]
        e.k = k

    store, x = Store(), rng.random((count, n), F)
    step = partial(assemble, store.add(Elements, count))
    store[Elements.x] = x
    return Point(step, count * n**2, lambda: store[Elements.k], x[:, :, None] * x[:, None])


class Samples(Relation):
    bin: "Field[Samples, Int32]"


def histogram(bins):
    """A histogram in a global. The unit is a row."""
    counts, chosen = Global(Array[Literal[bins], Int32]), rng.integers(bins, size=2**21)

    @kernel
    def tally(s: Row[Samples]) -> None:
        counts.value[s.bin] += 1

    store = Store()
    step = partial(tally, store.add(Samples, len(chosen)))
    store[Samples.bin] = chosen
    return Point(step, len(chosen), lambda: store[counts], np.bincount(chosen, minlength=bins))


class Sheet(Grid2):
    u: "Field[Sheet, Float32]"
    v: "Field[Sheet, Float32]"


class Slab(Grid3, periodic=True):
    u: "Field[Slab, Float32]"
    v: "Field[Slab, Float32]"


@kernel
def five_points(c: Row[Sheet]) -> None:
    c.v = c.u + c(1, 0).u + c(-1, 0).u + c(0, 1).u + c(0, -1).u


@kernel
def seven_points(c: Row[Slab]) -> None:
    in_plane = c(1, 0, 0).u + c(-1, 0, 0).u + c(0, 1, 0).u + c(0, -1, 0).u
    c.v = c.u + in_plane + c(0, 0, 1).u + c(0, 0, -1).u


def _stencil(cells, launch, shape, mode):
    store, u = Store(), rng.random(shape, F)
    step = partial(launch, store.add(cells, shape))
    store[cells.u] = u
    around = (
        u.take(np.arange(size) + shift, axis, mode=mode)
        for axis, size in enumerate(shape)
        for shift in (-1, 1)
    )
    return Point(step, u.size, lambda: store[cells.v], u + sum(around))


def sheet(length):
    """A clamped 5-point stencil on a million cells, by the last axis. The unit is a cell."""
    return _stencil(Sheet, five_points, (2**20 // length, length), "clip")


def slab(length):
    """A periodic 7-point stencil on a million cells, by the last axis. The unit is a cell."""
    side = math.isqrt(2**20 // length)
    return _stencil(Slab, seven_points, (side, side, length), "wrap")


class Rod(Grid1):
    u: "Field[Rod, Float32]"
    v: "Field[Rod, Float32]"


def diffused(u):
    """A step of the heat equation. `u(k)` is the value `k` cells on."""
    return u(0) + 0.25 * (u(-1) - 2 * u(0) + u(1))


def advected(u):
    """A step of advection, with fifth-order WENO values at the faces."""

    def face(a, b, c, d, e):
        roughness = (
            13 / 12 * (a - 2 * b + c) ** 2 + (a - 4 * b + 3 * c) ** 2 / 4,
            13 / 12 * (b - 2 * c + d) ** 2 + (b - d) ** 2 / 4,
            13 / 12 * (c - 2 * d + e) ** 2 + (3 * c - 4 * d + e) ** 2 / 4,
        )
        p, q, r = (k / (1e-6 + x) ** 2 for k, x in zip((1, 6, 3), roughness, strict=True))
        total = p * (2 * a - 7 * b + 11 * c) + q * (5 * c - b + 2 * d) + r * (2 * c + 5 * d - e)
        return total / (6 * (p + q + r))

    near = [u(k) for k in range(-3, 3)]
    return near[3] - 0.25 * (face(*near[1:]) - face(*near[:-1]))


def _along_lines(scheme, shape):
    cells, before = (Rod, ()) if len(shape) == 1 else (Sheet, (0,))

    @kernel
    def advance(c: Row[cells]) -> None:
        c.v = scheme(lambda k: c(*before, k).u)

    store, u = Store(), 1 + rng.random(shape, F)
    step = partial(advance, store.add(cells, shape))
    store[cells.u] = u
    expected = scheme(lambda k: u.take(np.arange(shape[-1]) + k, -1, mode="clip"))
    return Point(step, u.size, lambda: store[cells.v], expected)


def short_heat(shape):
    """A 3-point stencil on 1,000 cells, in 1D and along the lines in 2D. The unit is a cell."""
    return _along_lines(diffused, shape)


def long_heat(shape):
    """The 3-point stencil on 10 million cells. The unit is a cell."""
    return _along_lines(diffused, shape)


def short_weno(shape):
    """A WENO step on 1,000 cells, in 1D and along the lines in 2D. The unit is a cell."""
    return _along_lines(advected, shape)


def long_weno(shape):
    """The WENO step on 10 million cells. The unit is a cell."""
    return _along_lines(advected, shape)


class Vertices(Relation):
    x: "Field[Vertices, Float32]"
    total: "Field[Vertices, Float32]"
    edges: "Query[Vertices, Edges]" = Query(lambda e: e.tail)


class Edges(Relation):
    tail: "Field[Edges, Row[Vertices]]"
    head: "Field[Edges, Row[Vertices]]"


@kernel
def gather(v: Row[Vertices]) -> None:
    v.total = sum(e.head.x for e in v.edges)


def degrees(skew):
    """A query loop over 2 million edges, from even degrees (0) to one hub. The unit is an edge.

    An edge's tail is a uniform number to the power `skew`, times the number of vertices.
    """
    vertices, edges = 2**17, 2**21
    place = rng.random(edges) ** skew if skew else rng.permutation(edges) / edges
    tail = rng.permutation(vertices)[(vertices * place).astype(int)]
    head, x = rng.integers(vertices, size=edges), rng.integers(8, size=vertices).astype(F)
    store = Store()
    step = partial(gather, store.add(Vertices, vertices))
    store.add(Edges, edges)
    store[Edges.tail], store[Edges.head], store[Vertices.x] = tail, head, x
    return Point(step, edges, lambda: store[Vertices.total], np.bincount(tail, x[head], vertices))


SWEEPS = {
    product: SIZES,
    entries: SIZES,
    histogram: BINS,
    sheet: LENGTHS,
    slab: LENGTHS,
    short_heat: SHORT_LINES,
    long_heat: LONG_LINES,
    short_weno: SHORT_LINES,
    long_weno: LONG_LINES,
    degrees: SKEWS,
}


def timed(step):
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


def measure(make, values, rounds):
    """For each value, the nanoseconds that a unit takes, and the seconds of the first call."""
    points, first = [make(value) for value in values], []
    for value, point in zip(values, points, strict=True):
        first.append(timed(point.step))
        np.testing.assert_allclose(point.result(), point.expected, 1e-5, err_msg=f"at {value}")
    best = [math.inf] * len(points)
    for _ in range(rounds):
        for i, point in enumerate(points):
            best[i] = min(best[i], *(1e9 * timed(point.step) / point.units for _ in range(4)))
    return best, first


def main():
    makers = {make.__name__: make for make in SWEEPS}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(makers)} (default: all)")
    parser.add_argument("--rounds", type=int, default=7, help="turns that each point gets")
    args = parser.parse_args()
    if unknown := [name for name in args.names if name not in makers]:
        parser.error(f"no such sweep: {', '.join(unknown)}")
    steepest = 1
    for name in args.names or makers:
        make, values = makers[name], SWEEPS[makers[name]]
        costs, first = measure(make, values, args.rounds)
        steps = [max(a / b, b / a) for a, b in itertools.pairwise(costs)]
        worst, steepest = int(np.argmax(steps)), max(steepest, *steps)
        print(f"{name}: {make.__doc__.splitlines()[0]}")
        print("  ns:", "  ".join(f"{v}={c:.3g}" for v, c in zip(values, costs, strict=True)))
        print(
            f"  from {min(costs):.3g} to {max(costs):.3g} ns; first call up to {max(first):.2f} s"
        )
        between = f"between {values[worst]} and {values[worst + 1]}"
        print(f"  steepest step: {steps[worst]:.2f} times, {between}", flush=True)
    return int(steepest >= 2)


if __name__ == "__main__":
    sys.exit(main())
