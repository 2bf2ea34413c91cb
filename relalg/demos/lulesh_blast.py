"""LULESH's state and its cycle: choose a step, push and move the nodes, and heat the zones."""

from __future__ import annotations

import time

import numpy as np

from relalg import (
    Field,
    Float64,
    Global,
    Graph,
    Int32,
    Row,
    Store,
    Vec3d,
    cbrt,
    dot,
    kernel,
    minimum,
    sqrt,
)
from relalg.demos import lulesh_gas as gas
from relalg.demos import lulesh_shapes as shapes
from relalg.domains import hexmesh

SIDE, END, NEVER = 1.125, 1e-2, 1e20
FOREVER = 10**9  # cycles


class Nodes(hexmesh.Vertices["Edges", "Zones", Float64]):
    vel: Field[Nodes, Vec3d]
    force: Field[Nodes, Vec3d]
    mass: Field[Nodes, Float64]
    free: Field[Nodes, Vec3d]  # 0 across a plane of symmetry, otherwise 1


class Edges(hexmesh.Edges[Nodes]):
    pass


class Zones(hexmesh.Hexes[Nodes, Edges]):
    # The neighbours along each direction. Across a plane of symmetry a zone sees itself.
    before: Field[Zones, tuple[Row[Zones], Row[Zones], Row[Zones]]]
    after: Field[Zones, tuple[Row[Zones] | None, Row[Zones] | None, Row[Zones] | None]]

    mass: Field[Zones, Float64]  # also the first volume, since the density starts at 1
    volume: Field[Zones, Float64]  # relative to the first
    energy: Field[Zones, Float64]
    pressure: Field[Zones, Float64]
    viscosity: Field[Zones, Float64]
    sound: Field[Zones, Float64]

    # What `measure` leaves for `heat`.
    next_volume: Field[Zones, Float64]
    thickness: Field[Zones, Float64]
    divergence: Field[Zones, Float64]
    gradient: Field[Zones, Vec3d]  # of the velocity, along each direction
    closing: Field[Zones, Vec3d]  # the speed at which opposite faces approach, as a negative


now, dt, cycles = Global(Float64), Global(Float64), Global(Int32)
courant_limit, volume_limit = Global(Float64, NEVER), Global(Float64, NEVER)


@kernel
def weigh(z: Row[Zones]) -> None:
    z.mass, z.volume = shapes.volume([n.pos for n in z.v]), Float64(1)
    for n in z.v:
        n.mass += z.mass / 8


def choose_step() -> None:
    if cycles.value > 0:
        goal = courant_limit.value / 2 if courant_limit.value < NEVER else Float64(NEVER)
        if volume_limit.value < goal:  # LULESH compares before it scales, so this is no minimum
            goal = volume_limit.value * 2 / 3
        if not 1 <= goal / dt.value < 1.1:
            dt.value = minimum(goal, 1.2 * dt.value)
    left = END - now.value
    if dt.value < left < 4 * dt.value / 3:  # avoids a sliver of a last step
        left = 2 * dt.value / 3
    dt.value = minimum(dt.value, left)
    now.value += dt.value
    cycles.value += 1
    courant_limit.value = volume_limit.value = Float64(NEVER)


@kernel
def push(z: Row[Zones]) -> None:
    """Pressure, and the damping of hourglass motions after Flanagan and Belytschko."""
    x, u, volume = [n.pos for n in z.v], [n.vel for n in z.v], z.mass * z.volume
    forces = [(z.pressure + z.viscosity) * area for area in shapes.corner_areas(x)]
    slopes = shapes.volume_gradient(x)
    damping = 0.03 * z.sound * z.mass / cbrt(volume)
    for signs in shapes.HOURGLASSES:
        skew = shapes.signed_sum(signs, x) * (1 / volume)
        mode = [signs[a] - dot(slopes[a], skew) for a in range(8)]
        drag = damping * shapes.total(mode[a] * u[a] for a in range(8))
        forces = [forces[a] - mode[a] * drag for a in range(8)]
    for n, force in zip(z.v, forces, strict=True):
        n.force += force


@kernel
def move(n: Row[Nodes]) -> None:
    n.vel = Vec3d(*(gas.cut(u) for u in n.vel + dt.value / n.mass * n.free * n.force))
    n.pos += dt.value * n.vel
    n.force = Vec3d(0)


@kernel
def measure(z: Row[Zones]) -> None:
    x = [n.pos for n in z.v]
    volume = shapes.volume(x)
    assert volume > 0, "a zone has turned inside out"
    z.next_volume, z.thickness = volume / z.mass, volume / shapes.largest_face(x)

    spans, rates = shapes.differences(x), shapes.differences([n.vel for n in z.v])
    halfway = [spans[d] - dt.value / 2 * rates[d] for d in range(3)]
    areas = shapes.sections(halfway)
    z.divergence = sum(dot(areas[d], rates[d]) for d in range(3)) / dot(areas[0], halfway[0])

    for d, area in enumerate(shapes.sections(spans)):
        z.gradient[d] = dot(area, rates[d]) / (volume + gas.TINY)
        z.closing[d] = minimum(z.gradient[d] * volume / sqrt(dot(area, area) + gas.TINY), 0)


@kernel
def heat(z: Row[Zones]) -> None:
    """Apart from `measure`, because the limiter reads the gradients of the zones around."""
    linear = quadratic = Float64(0)
    if z.divergence <= 0:
        density = 1 / z.next_volume
        for d, (before, after) in enumerate(zip(z.before, z.after, strict=True)):
            ahead = Float64(0) if after is None else after.gradient[d]
            smooth = gas.limiter(before.gradient[d], z.gradient[d], ahead)
            linear -= 1 / 2 * density * z.closing[d] * (1 - smooth)
            quadratic += 2 / 3 * density * z.closing[d] ** 2 * (1 - smooth**2)

    stress, change = z.pressure + z.viscosity, z.next_volume - z.volume
    z.energy, z.pressure, z.viscosity, z.sound = gas.update(
        z.energy, stress, z.next_volume, change, linear, quadratic
    )
    z.volume = Float64(1) if abs(z.next_volume - 1) < 1e-10 else z.next_volume

    if z.divergence != 0:
        speed = sqrt(z.sound**2 + 256 * (z.thickness * minimum(z.divergence, 0)) ** 2)
        courant_limit.value = minimum(courant_limit.value, z.thickness / speed)
        volume_limit.value = minimum(volume_limit.value, 0.1 / (abs(z.divergence) + 1e-20))


class Blast:
    """The problem with `size` zones along each side. Both tables are numbered with x fastest."""

    def __init__(self, store: Store, size: int) -> None:
        self.store = store
        places = np.indices((size + 1,) * 3).reshape(3, -1).T[:, ::-1]
        strides = (size + 1) ** np.arange(3)
        cells = places[(places < size).all(axis=1)]
        corners = (cells @ strides)[:, None] + strides @ (np.array(shapes.SIDES) > 0)
        self.mesh = hexmesh.HexMesh(store, (Nodes, Edges, Zones), SIDE * places / size, corners)
        nodes, zones = self.mesh.vertices, self.mesh.hexes

        ids, steps = np.arange(size**3)[:, None], size ** np.arange(3)
        store[Zones.before] = np.where(cells > 0, ids - steps, ids)
        store[Zones.after] = np.where(cells < size - 1, ids + steps, -1)
        store[Nodes.free] = places > 0
        energy = 3.948746e7 * (size / 45) ** 3
        store[Zones.energy] = np.where(ids[:, 0] == 0, energy, 0)
        store[dt] = 0.5 * (SIDE / size) / np.sqrt(2 * energy)
        weigh(zones)

        self._last = last = Global(Int32)
        self._graph = graph = Graph(store)
        with graph.loop_while(lambda: now.value < END and cycles.value < last.value, FOREVER):
            graph.scalar(choose_step)
            graph.call(push, zones)
            graph.call(move, nodes)
            graph.call(measure, zones)
            graph.call(heat, zones)

    def advance(self, to_cycle: int = FOREVER) -> float:
        """Run to the end, or to that cycle if it comes first. Returns the seconds taken."""
        self.store[self._last] = to_cycle
        start = time.perf_counter()
        self._graph.run()
        return time.perf_counter() - start
