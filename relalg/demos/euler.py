"""Compressible flow by finite volumes: Sod's shock tube, or a steady stream through a 2D mesh.

The equations are Euler's, or with --viscosity those of Navier and Stokes. The stream has a density
and a speed of sound of 1. Forces are coefficients for a body of length 1.
"""

from __future__ import annotations

import argparse
import math
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from relalg import DataError, Store, plot
from relalg.demos import euler_tube, output
from relalg.demos.euler_gas import GAMMA
from relalg.demos.euler_scheme import Cells, Faces, Flow, far, grip
from relalg.demos.options import positive, size

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_TUBE: dict[str, object] = {"cells": 400, "time": 0.2}
_STREAM: dict[str, object] = {"farfield": ["farfield"], "mach": 0.8, "angle": 1.25, "steps": 6000}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("mesh", nargs="?", type=Path, help="a 2D mesh file (default: Sod's tube)")
    parser.add_argument(
        "--viscosity", type=positive, default=0.0, metavar="MU", help="dynamic (default: none)"
    )
    tube = parser.add_argument_group("in the tube").add_argument
    tube("--cells", type=size, metavar="N", help="along its length (default: 400)")
    tube("--time", type=positive, help="default: 0.2")
    stream = parser.add_argument_group("with a mesh").add_argument
    stream(
        "--farfield",
        action="append",
        metavar="MARKER",
        help="a boundary that is no wall; may be repeated (default: farfield)",
    )
    stream("--mach", type=positive, help="default: 0.8")
    stream("--angle", type=float, metavar="DEGREES", help="of attack (default: 1.25)")
    stream("--steps", type=size, metavar="N", help="default: 6000")


def run(store: Store, options: argparse.Namespace) -> None:
    given = {name: value for name, value in vars(options).items() if value is not None}
    used, unused = (_STREAM, _TUBE) if options.mesh else (_TUBE, _STREAM)
    if stray := sorted(given.keys() & unused.keys()):
        raise DataError(
            f"--{stray[0]} means nothing {'with' if options.mesh else 'without'} a mesh"
        )
    simulate = stream if options.mesh else shock_tube
    simulate(store, argparse.Namespace(**(vars(options) | used | given)))


def shock_tube(store: Store, options: argparse.Namespace) -> None:
    flow = Flow(store, euler_tube.tube(options.cells, 4), options.viscosity)
    x = store[Cells.center][:, 0]
    # The mean of the states either side of the centre, since the diaphragm may cut a cell in two.
    store[Cells.w] = (euler_tube.exact(x - 1e-9, 0) + euler_tube.exact(x + 1e-9, 0)) / 2
    mass = store[Cells.volume] @ store[Cells.w][:, 0]
    flow.advance(options.time)
    w, exact = store[Cells.w], euler_tube.exact(x, options.time)
    known = options.time <= euler_tube.ECHO
    print(f"Sod's tube, {options.cells:,} by 4 cells, at time {options.time:g}")
    print(f"change in mass: {store[Cells.volume] @ w[:, 0] / mass - 1:.1e}")
    if known:
        print(f"L1 error of density, against inviscid flow: {abs(w - exact)[:, 0].mean():.3e}")

    def draw(figure: Figure) -> None:
        figure.suptitle(f"Sod's tube at time {options.time:g}")
        for place, (name, i) in enumerate([("density", 0), ("velocity", 1), ("pressure", 3)], 1):
            ax = figure.add_subplot(1, 3, place, title=name, xlabel="x")
            ax.plot(x[::4], w[::4, i], ".", markersize=4, label="computed")
            if known:
                ax.plot(x[::4], exact[::4, i], "k", linewidth=0.7, label="exact, inviscid")
        ax.legend()

    output.write(options.out, flow.mesh, _fields(w), draw=draw)


def stream(store: Store, options: argparse.Namespace) -> None:
    if not math.isfinite(options.angle):
        raise DataError(f"--angle is a finite number of degrees, not {options.angle}")
    flow = Flow(store, options.mesh, options.viscosity, options.farfield)
    cos, sin = math.cos(math.radians(options.angle)), math.sin(math.radians(options.angle))
    store[far] = store[Cells.w] = 1, options.mach * cos, options.mach * sin, 1 / GAMMA
    store[grip] = 1 if options.viscosity else 0
    walls = flow.walls.ids()
    print(f"mesh: {len(flow.mesh.cells):,} cells, {len(walls):,} faces of wall\n")
    print(f"{'step':>8} {'lift':>9} {'drag':>9}")
    done = 0
    for goal in sorted({math.ceil(options.steps * tenth / 10) for tenth in range(1, 11)}):
        flow.settle(goal - done)
        done = goal
        # The momentum that leaves through the walls is the force on them. That of the pressure far
        # away, which cancels round a closed body, is left out.
        ambient = (store[Faces.area] / GAMMA)[walls] @ store[Faces.normal][walls]
        fx, fy = (store[Faces.flux][walls, 1:3].sum(axis=0) - ambient) / (options.mach**2 / 2)
        print(f"{done:8,} {fy * cos - fx * sin:9.4f} {fx * cos + fy * sin:9.4f}", flush=True)
    fields = _fields(store[Cells.w])

    def draw(figure: Figure) -> None:
        ax = figure.add_subplot()
        title = f"Mach {options.mach:g} at {options.angle:g} degrees"
        plot.field(flow.mesh, fields["mach"], title=title, label="Mach number", ax=ax, cmap="turbo")
        if len(walls):  # the far field is far, so look closely at the body
            body = store[Faces.center][walls]
            (x, y), reach = (body.min(axis=0) + body.max(axis=0)) / 2, np.ptp(body, axis=0).max()
            if 0 < reach < np.ptp(store[Faces.center], axis=0).max() / 4:
                ax.set(
                    xlim=(x - 1.2 * reach, x + 1.2 * reach), ylim=(y - 0.7 * reach, y + 0.7 * reach)
                )

    output.write(options.out, flow.mesh, fields, draw=draw)


def _fields(w: NDArray[np.float64]) -> dict[str, NDArray[np.float64]]:
    mach = np.hypot(w[:, 1], w[:, 2]) / np.sqrt(GAMMA * w[:, 3] / w[:, 0])
    return {"density": w[:, 0], "velocity": w[:, 1:3], "pressure": w[:, 3], "mach": mach}
