"""Recovers a hidden field of wave speeds from recordings, by full-waveform inversion.

Four pulses cross a square, each in its own component of the fields. Lengths are in cells, and the
speed is 1 outside the hidden shapes.
"""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage, optimize

from relalg import (
    DataError,
    Field,
    Float32,
    Float64,
    Global,
    Graph,
    Grid2,
    Int32,
    Relation,
    Row,
    Store,
    Vec4f,
    dot,
    gradient,
    kernel,
)
from relalg.demos import output
from relalg.demos.options import size

if TYPE_CHECKING:
    from matplotlib.figure import Figure

DT, RECEIVERS, RADIUS = 0.5, 48, 0.38  # the ring's radius is a share of the side
LIMIT = 0.3  # on a speed's distance from 1, which keeps the steps stable


class Cells(Grid2):
    height: Field[Cells, Vec4f]
    rise: Field[Cells, Vec4f]
    pulse: Field[Cells, Vec4f]
    speed: Field[Cells, Float32]
    damping: Field[Cells, Float32]


class Samples(Grid2):
    """A row for each receiver, and a column for each step."""

    heard: Field[Samples, Vec4f]
    recorded: Field[Samples, Vec4f]


class Receivers(Relation):
    cell: Field[Receivers, Cells]
    first: Field[Receivers, Samples]


tick = Global(Int32)
misfit = Global(Float64)


@kernel
def pull(c: Row[Cells]) -> None:
    bend = c(1, 0).height + c(-1, 0).height + c(0, 1).height + c(0, -1).height - 4 * c.height
    c.rise += DT * (c.speed**2 * bend - c.damping * c.rise)


@kernel
def move(c: Row[Cells]) -> None:
    c.height += DT * c.rise


@kernel
def listen(r: Row[Receivers]) -> None:
    r.first(0, tick.value).heard += r.cell.height


@kernel
def compare(s: Row[Samples]) -> None:
    misfit.value += Float64(dot(s.heard - s.recorded, s.heard - s.recorded))


def advance() -> None:
    tick.value += 1


def ring(count: int) -> NDArray[Any]:
    angles = 2 * np.pi * (np.arange(count) + 0.5) / count
    return np.array([0.5 + RADIUS * f(angles) for f in (np.cos, np.sin)])


def hidden_speeds(n: int) -> NDArray[Any]:
    """A fast disc, a slow one and a slow bar."""
    x, y = (np.indices((n, n)) + 0.5) / n
    fast, slow = np.hypot(x - 0.39, y - 0.61) < 0.09, np.hypot(x - 0.63, y - 0.6) < 0.06
    bar = (abs(x - 0.5) < 0.17) & (abs(y - 0.35) < 0.04)
    return ndimage.gaussian_filter(1 + 0.15 * fast - 0.15 * slow - 0.1 * bar, 1)


def survey(store: Store, n: int) -> Graph:
    """A graph that fires the pulses, and compares what is heard with what was recorded."""
    steps = round(n / DT)
    cells, samples = store.add(Cells, (n, n)), store.add(Samples, (RECEIVERS, steps))
    receivers = store.add(Receivers, RECEIVERS)
    store[Receivers.cell] = np.ravel_multi_index(tuple((n * ring(RECEIVERS)).astype(int)), (n, n))
    store[Receivers.first] = np.arange(RECEIVERS) * steps
    at = (np.indices((n, n)) + 0.5) / n
    squares = ((at[..., None] - ring(4)[:, None, None]) ** 2).sum(axis=0) / 0.03**2
    store[Cells.pulse] = (1 - squares) * np.exp(-squares)
    store[Cells.damping] = (8 * (abs(at - 0.5).max(axis=0) - 0.4).clip(0)) ** 2  # absorbs echoes

    def reset() -> None:
        store.copy(Cells.pulse, Cells.height)
        store[Cells.rise] = store[Samples.heard] = store[tick] = store[misfit] = 0

    graph = Graph(store)
    graph.call(reset)
    with graph.repeat(steps):
        graph.call(pull, cells)
        graph.call(move, cells)
        graph.call(listen, receivers)
        graph.scalar(advance)
    graph.call(compare, samples)
    return graph


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--size", type=size, default=96, metavar="N", help="cells along a side (default: 96)")
    add("--iterations", type=size, default=40, metavar="N", help="of L-BFGS (default: 40)")


def run(store: Store, options: argparse.Namespace) -> None:
    if (n := options.size) < 16:
        raise DataError("the pulses need a --size of 16 or more")
    graph, hidden = survey(store, n), hidden_speeds(n)
    store[Cells.speed] = hidden
    graph.run()
    store.copy(Samples.heard, Samples.recorded)

    d = gradient(store, graph, misfit, [Cells.speed])
    # Next to a source or a receiver, the gradient is large and says little.
    is_free = np.hypot(*(np.indices((n, n)) + 0.5) / n - 0.5) <= RADIUS - 0.05
    speed, history = np.ones((n, n)), list[float]()

    def evaluate(unknowns: NDArray[np.float64]) -> tuple[float, NDArray[np.float64]]:
        speed[is_free] = unknowns
        store[Cells.speed] = speed
        d.run()
        history.append(store[misfit])
        if len(history) % 5 == 1:
            print(f"{len(history):8,} {history[-1]:12.4e}", flush=True)
        return history[-1], store[d[Cells.speed]][is_free].astype(np.float64)

    print(f"{'gradient':>8} {'misfit':>12}")
    speed[is_free] = optimize.minimize(
        evaluate,
        speed[is_free],
        method="L-BFGS-B",
        jac=True,
        bounds=optimize.Bounds(1 - LIMIT, 1 + LIMIT),
        options={"maxiter": options.iterations, "ftol": 0, "gtol": 0},
    ).x
    before, after = (np.sqrt(np.mean((x - hidden) ** 2)) for x in (1, speed))
    print(f"The speeds' RMS error went from {before:.4f} to {after:.4f}.")

    def draw(figure: Figure) -> None:
        figure.set_size_inches(12, 4)
        left, middle, right = figure.subplots(1, 3)
        for ax, values, title in (left, hidden, "hidden speeds"), (middle, speed, "recovered"):
            image = ax.imshow(values.T, "RdBu_r", vmin=0.8, vmax=1.2, origin="lower")
            ax.plot(*n * ring(RECEIVERS), "k.", label="receivers")
            ax.plot(*n * ring(4), "*", color="orange", markersize=14, label="sources")
            ax.set(title=title, xticks=[], yticks=[])
        left.legend(loc="lower center", ncols=2)
        figure.colorbar(image, ax=middle)
        right.semilogy(history)
        right.set(title="misfit of the recordings", xlabel="gradients")

    fields, extra = {"speed": speed, "hidden": hidden}, {"misfit": history}
    output.write(options.out, store.all(Cells), fields, draw=draw, extra=extra)
