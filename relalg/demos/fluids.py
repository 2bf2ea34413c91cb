"""Stable fluids: a jet in a periodic square rolls up into vortices, and carries tracers along."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from relalg import Field, Float32, Graph, Row, Store, Vec2f, kernel, plot
from relalg.demos import output
from relalg.demos.options import count, positive, size
from relalg.domains import grid, particles

if TYPE_CHECKING:
    from matplotlib.figure import Figure


# Lengths are in cells and times in steps. A cell's vel.x lies on its left side, and its vel.y on
# its lower side: on such a staggered grid the pressure can remove all the divergence.
class Cells(grid.Cells2, periodic=True):
    vel: Field[Cells, Vec2f]
    carried: Field[Cells, Vec2f]
    next_vel: Field[Cells, Vec2f]
    pressure: Field[Cells, Float32]
    inflow: Field[Cells, Float32]
    next_pressure: Field[Cells, Float32]


class Vertices(grid.Vertices2, periodic=True):
    pass


class Duals(grid.Duals2, periodic=True):
    pass


class Tracers(particles.Particles2[Cells]):
    pass


Box: TypeAlias = grid.Grid[Cells, Vertices, Duals]
RIGHT, UP = Vec2f(0.5, 0), Vec2f(0, 0.5)


def velocity(box: Box, at: Vec2f) -> Vec2f:
    return Vec2f(box.sample(Cells.vel, at + RIGHT).x, box.sample(Cells.vel, at + UP).y)


@kernel
def advect(c: Row[Cells], box: Box) -> None:
    left, lower = (side - velocity(box, side) for side in (c.center - RIGHT, c.center - UP))
    c.carried = Vec2f(velocity(box, left).x, velocity(box, lower).y)


@kernel
def measure_inflow(c: Row[Cells]) -> None:
    c.inflow = c.vel.x - c(1, 0).vel.x + c.vel.y - c(0, 1).vel.y


@kernel
def project(c: Row[Cells]) -> None:
    c.vel -= Vec2f(c.pressure - c(-1, 0).pressure, c.pressure - c(0, -1).pressure)


@kernel
def trace(t: Row[Tracers], box: Box) -> None:
    t.pos += velocity(box, t.pos + velocity(box, t.pos) / 2)


# Viscosity and pressure both solve `mass * x - spread * laplacian(x) = b`.
@kernel
def relax(
    c: Row[Cells],
    x: Field[Cells, Any],
    new: Field[Cells, Any],
    b: Field[Cells, Any],
    mass: float,
    spread: float,
) -> None:
    around = x[c(1, 0)] + x[c(-1, 0)] + x[c(0, 1)] + x[c(0, -1)]
    # Undamped, Jacobi would flip a checkerboard of pressure for ever.
    new[c] = 0.1 * x[c] + 0.9 * (b[c] + spread * around) / (mass + 4 * spread)


class Fluid:
    """`sweeps` is the number of Jacobi sweeps in a solve. With None, the FFT solves exactly."""

    def __init__(self, store: Store, n: int, viscosity: float, sweeps: int | None) -> None:
        self.store, self.n, self.viscosity, self.sweeps = store, n, viscosity, sweeps
        self.box = grid.Grid(store, (Cells, Vertices, Duals), (n, n))
        self.cells = self.box.cells
        self._graphs: dict[Field[Cells, Any], Graph] = {}
        self._gains: dict[Field[Cells, Any], NDArray[np.float32]] = {}

    def step(self) -> None:
        advect(self.cells, self.box)
        self._solve(Cells.vel, Cells.next_vel, Cells.carried, 1.0, self.viscosity)
        measure_inflow(self.cells)
        self._solve(Cells.pressure, Cells.next_pressure, Cells.inflow, 0.0, 1.0)
        project(self.cells)

    def _solve(
        self,
        x: Field[Cells, Any],
        new: Field[Cells, Any],
        b: Field[Cells, Any],
        mass: float,
        spread: float,
    ) -> None:
        if self.sweeps is None:
            # These arrays are the grid's own memory. On CUDA they are CuPy's, and NumPy's
            # functions hand them to CuPy's: the transform is cuFFT, and nothing visits the host.
            with self.store.borrow(b) as known, self.store.borrow(x) as unknown:
                if x not in self._gains:
                    self._gains[x] = np.asarray(self._gain(mass, spread), like=known)
                # Transposed, a vector's axis broadcasts.
                spectrum = (np.fft.rfft2(known, axes=(0, 1)).T * self._gains[x].T).T
                unknown[...] = np.fft.irfft2(spectrum, (self.n, self.n), axes=(0, 1))
            return
        if x not in self._graphs:
            graph = self._graphs[x] = Graph(self.store)
            with graph.repeat(self.sweeps):
                graph.call(relax, self.cells, x, new, b, mass, spread)
                graph.swap(x, new)
        self._graphs[x].run()

    def _gain(self, mass: float, spread: float) -> NDArray[np.float32]:
        """What a solve multiplies each wave by."""
        wave = 4 * np.sin(np.pi * np.arange(self.n) / self.n) ** 2
        factor = mass + spread * (wave[:, None] + wave[: self.n // 2 + 1])
        factor[0, 0] = mass or np.inf  # the mean pressure is free
        return np.asarray(1 / factor, np.float32)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--size", type=size, default=192, metavar="N", help="cells along a side (default: 192)")
    add("--steps", type=count, default=240, metavar="N", help="default: 240")
    add("--solver", choices=("jacobi", "fft"), default="jacobi", help="default: jacobi")
    add("--sweeps", type=size, default=200, metavar="N", help="of Jacobi a solve (default: 200)")
    add("--viscosity", type=positive, default=0.01, metavar="X", help="default: 0.01")
    add("--tracers", type=count, default=40_000, metavar="N", help="default: 40000")


def run(store: Store, options: argparse.Namespace) -> None:
    n = options.size
    fluid = Fluid(store, n, options.viscosity, options.sweeps if options.solver != "fft" else None)
    x, y = (np.indices((n, n)) + 0.5) / n
    jet, ripple = np.tanh(50 * (0.25 - abs(y - 0.5))), 0.05 * np.sin(4 * np.pi * x)
    store[Cells.vel] = np.stack([jet, ripple], axis=-1)
    start = np.random.default_rng(0).uniform((0, n / 4), (n, 3 * n / 4), (options.tracers, 2))
    tracers = particles.Cloud(store, Tracers, fluid.box, start)

    print(f"{'step':>8} {'energy':>12} {'divergence':>12}")
    for step in range(options.steps + 1):
        if step:
            fluid.step()
            trace(tracers.particles, fluid.box)
            tracers.update()
        if step == options.steps or step % max(options.steps // 10, 1) == 0:
            measure_inflow(fluid.cells)
            energy, worst = np.mean(store[Cells.vel] ** 2), np.abs(store[Cells.inflow]).max()
            print(f"{step:8,} {energy:12.5e} {worst:12.2e}", flush=True)

    def draw(figure: Figure) -> None:
        left, right = figure.subplots(1, 2, sharex=True, sharey=True)
        plot.field(fluid.box, Cells.vel, ax=left, title="velocity", label="cells a step")
        plot.field(tracers, start[:, 1], ax=right, cmap="turbo", label="first y")
        right.set(title="tracers", xlim=(0, n), ylim=(0, n))

    fields = {"vel": store[Cells.vel], "pressure": store[Cells.pressure]}
    output.write(options.out, fluid.cells, fields, draw=draw, extra={"tracers": store[Tracers.pos]})
