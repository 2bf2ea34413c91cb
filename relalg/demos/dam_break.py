"""A column of water collapses in a tank, by weakly compressible SPH in two dimensions.

The walls are particles that never move. Units are SI, but for a density of 1 at rest, and gravity
is along -y.
"""

from __future__ import annotations

import argparse
import math
from typing import TYPE_CHECKING

import numpy as np

from relalg import (
    Bool,
    Field,
    Float32,
    Graph,
    Neighbours,
    Relation,
    Row,
    Store,
    Vec2f,
    dot,
    kernel,
    length,
    maximum,
)
from relalg.demos import output
from relalg.demos.options import positive, size

if TYPE_CHECKING:
    from matplotlib.figure import Figure

WIDTH, HEIGHT, TANK = 1.0, 2.0, 4.0  # the column's sides, and the tank's
GRAVITY = 9.81
SOUND = 10 * math.sqrt(2 * GRAVITY * HEIGHT)  # so that the density varies by about 1%
VISCOSITY, DIFFUSION = 0.02, 0.1  # artificial, of momentum and of density
LAYERS = 3  # of particles in a wall


class Drops(Relation):
    pos: Field[Drops, Vec2f]
    vel: Field[Drops, Vec2f]
    acc: Field[Drops, Vec2f]
    density: Field[Drops, Float32]
    rate: Field[Drops, Float32]  # of the density
    is_wall: Field[Drops, Bool]

    def pressure(self) -> Float32:
        return SOUND**2 * (self.density - 1)


@kernel
def kick(a: Row[Drops], dt: float) -> None:
    a.vel += dt * a.acc


@kernel
def drift(a: Row[Drops], dt: float) -> None:
    a.pos += dt * a.vel
    a.density += dt * a.rate
    if a.is_wall:  # a wall never pulls
        a.density = maximum(a.density, 1)


class Tank:
    def __init__(self, store: Store, across: int) -> None:
        gap = WIDTH / across
        side, h = round(TANK / gap), 1.5 * gap
        x, y = np.indices((side + 2 * LAYERS,) * 2).reshape(2, -1) - LAYERS
        is_wall = (np.minimum(x, y) < 0) | (np.maximum(x, y) >= side)
        kept = is_wall | ((x < across) & (y * gap < HEIGHT - gap / 2))
        pos = (np.column_stack([x, y])[kept] + 0.5) * gap
        self.drops, self.dt = store.add(Drops, len(pos)), 0.3 * h / SOUND
        store[Drops.pos], store[Drops.is_wall], store[Drops.density] = pos, is_wall[kept], 1
        water = self.drops.where(lambda a: not a.is_wall)
        near = Neighbours(self.drops, lambda a: a.pos, 2 * h)

        def weight(r: Vec2f) -> Float32:
            """A particle's mass times the slope of Wendland's kernel, over the distance."""
            return gap**2 * 35 / (4 * math.pi * h**4) * (1 - length(r) / (2 * h)) ** 3

        @kernel
        def accelerate(a: Row[Drops]) -> None:
            a.acc = Vec2f(0, -GRAVITY)
            for b, r in near.around(a.pos):
                closing = dot(a.vel - b.vel, r) / (dot(r, r) + 0.01 * h * h)
                push = a.pressure() + b.pressure() + VISCOSITY * h * SOUND * closing
                a.acc -= push / (a.density * b.density) * weight(r) * r

        @kernel
        def compress(a: Row[Drops]) -> None:
            a.rate = Float32(0)
            for b, r in near.around(a.pos):
                mixing = 2 * DIFFUSION * h * SOUND * (b.density - a.density)
                a.rate += (dot(a.vel - b.vel, r) + mixing) * weight(r)

        self.step = Graph(store)
        self.step.call(accelerate, water)
        self.step.call(kick, water, self.dt)
        self.step.call(compress, self.drops)  # nothing has moved, so it uses the same cells
        self.step.call(drift, self.drops, self.dt)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--across", type=size, default=40, metavar="N", help="default: 40")
    parser.add_argument("--time", type=positive, default=1.8, metavar="T", help="default: 1.8")


def run(store: Store, options: argparse.Namespace) -> None:
    tank, frames = Tank(store, options.across), []
    is_water, steps = ~store[Drops.is_wall], math.ceil(options.time / tank.dt / 6)
    print(f"{is_water.sum():,} particles of water, and {(~is_water).sum():,} in the walls")
    print(*(f"{name:>14}" for name in ("time, s", "front, m", "energy, J/kg")))
    for frame in range(1, 7):
        for _ in range(steps):
            tank.step.run()
        time, pos = frame * steps * tank.dt, store[Drops.pos][is_water]
        speed = np.linalg.norm(store[Drops.vel][is_water], axis=1)
        frames.append((time, pos, speed))
        energy = np.mean(speed**2 / 2 + GRAVITY * pos[:, 1])
        print(f"{time:14.3f} {pos[:, 0].max():14.3f} {energy:14.3f}", flush=True)

    def draw(figure: Figure) -> None:
        panels = figure.subplots(2, 3, sharex=True, sharey=True)
        for ax, (time, pos, speed) in zip(panels.flat, frames, strict=True):
            dots = ax.scatter(*pos.T, c=speed, s=(50 / options.across) ** 2, lw=0, vmin=0, vmax=7)
            ax.set(xlim=(0, TANK), ylim=(0, TANK), aspect=1, title=f"{time:.2f} s")
        figure.colorbar(dots, ax=panels, label="speed, m/s")

    fields = {"density": store[Drops.density], "velocity": store[Drops.vel]}
    output.write(options.out, tank.drops, fields, at=store[Drops.pos], draw=draw)
