"""A round tower of bricks stands, is struck by a heavy block, and falls.

Units are SI, and gravity is along -z.
"""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from scipy.spatial.transform import Rotation

from relalg import Store, io, plot
from relalg.demos import output
from relalg.demos.options import count, finite, size
from relalg.demos.tower_bodies import DT, SWEEPS, Boxes, World

if TYPE_CHECKING:
    from matplotlib.figure import Figure

AROUND, RADIUS, BRICK = 8, 0.65, (0.1, 0.2, 0.1)  # bricks in a course, and half of a brick's sides
BRICKS = slice(2, None)  # the floor and the block come first
CORNERS = [(x, y, z) for z in (-1, 1) for x, y in ((-1, -1), (1, -1), (1, 1), (-1, 1))]


def build(
    store: Store, courses: int, speed: float, sweeps: int = SWEEPS, warm: bool = True
) -> World:
    """The floor, a block that is tossed towards the tower at `speed`, and the bricks."""
    course, place = np.divmod(np.arange(courses * AROUND), AROUND)
    angle = 2 * np.pi * (place + course / 2) / AROUND
    bricks = np.column_stack([RADIUS * np.cos(angle), RADIUS * np.sin(angle), 0.2 * course + 0.1])
    turns = Rotation.from_rotvec(np.outer([0, 0.3, *angle], [0, 0, 1]))
    shapes = {
        "centre": np.vstack([(0, 0, -1), (-5, 0.3, 0.45), bricks]),
        "axes": turns.inv().as_matrix(),
        "half": np.array([(50, 50, 1), (0.4, 0.4, 0.4), *[BRICK] * len(bricks)]),
    }
    mass = np.array([np.inf, 1500, *[30] * len(bricks)])
    world = World(store, shapes, mass, sweeps=sweeps, warm=warm)
    momentum = np.zeros((len(mass), 3))
    momentum[1] = mass[1] * np.array([speed, 0, 3])
    store[Boxes.momentum] = momentum
    return world


def mesh(shapes: NDArray[Any]) -> io.MeshData:
    """A hexahedron for each box."""
    points = shapes["centre"][:, None] + (shapes["half"][:, None] * CORNERS) @ shapes["axes"]
    corners = np.arange(8 * len(shapes)).reshape(-1, 8)
    return io.MeshData(points=points.reshape(-1, 3), cells={"hexahedron": corners})


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--courses", type=size, default=16, metavar="N", help="of 8 bricks each; default: 16")
    add("--speed", type=finite, default=9.0, metavar="M/S", help="of the block; default: 9")
    add("--steps", type=count, default=720, metavar="N", help="240 in a second; default: 720")
    add("--sweeps", type=size, default=SWEEPS, metavar="N", help="in a step; default: %(default)s")
    add("--cold", action="store_true", help="start each step's impulses from zero")


def run(store: Store, options: argparse.Namespace) -> None:
    world = build(store, options.courses, options.speed, options.sweeps, not options.cold)
    start = store[Boxes.shape]["centre"]
    print(f"{len(start[BRICKS]):,} bricks, {options.sweeps} sweeps in a step")
    print(*(f"{name:>12}" for name in ("step", "time, s", "contacts", "top, m", "fastest, m/s")))
    done, frames = 0, []
    for goal in sorted({options.steps * i // 10 for i in range(11)}):
        for _ in range(goal - done):
            world.step.run()
        done, boxes = goal, mesh(store[Boxes.shape][1:])
        top = boxes.points[8:, 2].max()
        fastest = np.linalg.norm(store[Boxes.vel][BRICKS], axis=1).max()
        frames.append((done * DT, boxes))
        line = f"{done:12,} {done * DT:12.3f} {len(world.contacts):12,} {top:12.4f} {fastest:12.4f}"
        print(line, flush=True)

    def draw(figure: Figure) -> None:
        shown = [frames[(len(frames) - 1) * tenths // 10] for tenths in (1, 3, 5, 10)]
        panels = figure.subplots(2, 2, sharex=True, sharey=True)
        for ax, (time, boxes) in zip(panels.flat, shown, strict=True):
            plot.field(boxes, ax=ax, view=(15, -85))
            ax.set_title(f"{time:.2f} s")

    moved = np.linalg.norm(store[Boxes.shape]["centre"] - start, axis=1)
    fields = {"moved": moved[1:], "velocity": store[Boxes.vel][1:]}
    output.write(options.out, boxes, fields, draw=draw, on="cells")
    standing = f"{(moved[BRICKS] < 0.05).sum():,} of {len(moved[BRICKS]):,} bricks"
    print(f"after {done * DT:.3g} s, {standing} are in place, and the top is at {top:.4f} m")
