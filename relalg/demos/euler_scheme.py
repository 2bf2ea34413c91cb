"""Second-order finite volumes for a gas, on a mesh of any polygons."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import Literal

from relalg import (
    Bool,
    DataError,
    Field,
    Float64,
    Global,
    Graph,
    Mat2d,
    Row,
    Store,
    Vec2d,
    Vec4d,
    dot,
    inv,
    kernel,
    maximum,
    minimum,
    outer,
)
from relalg.demos import euler_gas as gas
from relalg.demos.euler_gas import Slopes
from relalg.domains import polymesh
from relalg.io import MeshData

COURANT = 0.9


class Vertices(polymesh.Vertices["Edges", "Faces", "Cells", Float64, Literal[2]]):
    pass


class Edges(polymesh.Edges[Vertices, "Faces"]):
    pass


class Faces(polymesh.Faces[Vertices, Edges, "Cells", Float64, Literal[2]]):
    open: Field[Faces, Bool]  # on the boundary, and no wall
    flux: Field[Faces, Vec4d]  # from the inside to the outside, through the whole face


class Cells(polymesh.Cells[Vertices, Faces, Float64, Literal[2]]):
    w: Field[Cells, Vec4d]
    start: Field[Cells, Vec4d]  # the conserved state before this step
    slopes: Field[Cells, Slopes]
    limiter: Field[Cells, Vec4d]  # how much of each slope is safe to use
    dt: Field[Cells, Float64]  # the longest stable step


time, end, dt = Global(Float64), Global(Float64), Global(Float64)
far = Global(Vec4d)  # the state beyond open faces
grip = Global(Float64)  # 1 if the gas sticks to walls, and 0 if it slides along them


def mirrored(w: Vec4d, normal: Vec2d) -> Vec4d:
    """The state behind a wall, which cancels the velocity that the wall forbids."""
    u = gas.velocity(w)
    u -= 2 * (grip.value * u + (1 - grip.value) * dot(u, normal) * normal)
    return Vec4d(w[0], u.x, u.y, w[3])


def across(c: Row[Cells], f: Row[Faces]) -> tuple[Vec2d, Vec4d]:
    """The way to the cell beyond a face, and its state. Beyond the boundary it is an image."""
    outside = f.outside
    if outside is None:
        way = 2 * dot(f.center - c.center, f.normal) * f.normal
        return way, far.value if f.open else mirrored(c.w, f.normal)
    other = outside if f.inside == c else f.inside
    return other.center - c.center, other.w


def at_face(c: Row[Cells], f: Row[Faces]) -> Vec4d:
    return c.w + c.limiter * (c.slopes @ (f.center - c.center))


@kernel
def set_open(f: Row[Faces]) -> None:
    f.open = True


@kernel
def find_step(c: Row[Cells], viscosity: float) -> None:
    diffusivity = gas.GAMMA / gas.PRANDTL * viscosity / c.w[0]  # heat's, which is the greatest
    rate = Float64(0)
    for f in c.faces:
        speed = abs(dot(gas.velocity(c.w), f.normal)) + gas.sound_speed(c.w)
        rate += f.area * (speed / 2 + 2 * diffusivity * f.area / c.volume)
    c.dt = COURANT * c.volume / rate
    c.start = gas.conserved(c.w)
    dt.value = minimum(dt.value, c.dt)


@kernel
def find_slopes(c: Row[Cells]) -> None:
    """Fit a plane to the neighbours, and limit it to their range in Venkatakrishnan's way."""
    spread, moments, low, high = Mat2d(0), Slopes(0), Vec4d(0), Vec4d(0)
    for f in c.faces:
        way, w = across(c, f)
        spread += outer(way, way / dot(way, way))
        moments += outer(w - c.w, way / dot(way, way))
        low, high = minimum(low, w - c.w), maximum(high, w - c.w)
    c.slopes = moments @ inv(spread)

    # Ripples smaller than this are left alone, so that smooth peaks keep the second order.
    ripple = 0.002 * Vec4d(c.w[0], gas.sound_speed(c.w), gas.sound_speed(c.w), c.w[3])
    limiter = Vec4d(1)
    for f in c.faces:
        rise = c.slopes @ (f.center - c.center)
        room = Vec4d(*[high[i] if rise[i] > 0 else low[i] for i in range(4)])
        both = room * (room + rise) + ripple * ripple
        limiter = minimum(limiter, (both + room * rise) / (both + 2 * rise * rise))
    c.limiter = limiter


@kernel
def find_flux(f: Row[Faces]) -> None:
    left, outside = at_face(f.inside, f), f.outside
    if outside is not None:
        right = at_face(outside, f)
    else:
        right = far.value if f.open else mirrored(left, f.normal)
    f.flux = f.area * gas.inviscid_flux(left, right, f.normal)


@kernel
def add_viscous_flux(f: Row[Faces], viscosity: float) -> None:
    c, outside = f.inside, f.outside
    way, w = across(c, f)
    if outside is not None:
        beyond = outside.slopes
    else:
        beyond = Slopes.from_columns(*[mirrored(c.slopes.column(j), f.normal) for j in range(2)])
    # The mean slope is blind to a chequerboard, so along the way use the two cells' difference.
    slopes = (c.slopes + beyond) / 2
    slopes += outer(w - c.w - slopes @ way, way / dot(way, way))
    if not f.open:
        f.flux += f.area * gas.viscous_flux((c.w + w) / 2, slopes, f.normal, viscosity)


@kernel
def update(c: Row[Cells], weight: float, steady: bool) -> None:
    """A stage of Heun's method."""
    outflow = sum(f.flux if f.inside == c else -f.flux for f in c.faces)
    q = gas.conserved(c.w) - (c.dt if steady else dt.value) / c.volume * outflow
    c.w = gas.primitive(c.start + weight * (q - c.start))


def propose_step() -> None:
    dt.value = end.value - time.value


def count_step() -> None:
    time.value = end.value if dt.value == end.value - time.value else time.value + dt.value


class Flow:
    """A gas in a 2D mesh. Its boundary is a wall, except at the markers in `farfield`."""

    def __init__(
        self,
        store: Store,
        source: MeshData | Path,
        viscosity: float = 0,
        farfield: Iterable[str] = (),
    ) -> None:
        self.store, self.viscosity = store, viscosity
        self.mesh = polymesh.load(store, (Vertices, Edges, Faces, Cells), source)
        self.walls = self.mesh.boundary_faces
        for name in farfield:
            markers = [name for name, group in self.mesh.groups.items() if len(group.faces)]
            if name not in markers:
                raise DataError(
                    f"the mesh has no marker {name!r} for the far field. "
                    f"It has {', '.join(map(repr, markers)) or 'no markers'}"
                )
            self.walls -= self.mesh.groups[name].faces
        set_open(self.mesh.boundary_faces - self.walls)

    def _step(self, graph: Graph, steady: bool) -> None:
        cells, faces = self.mesh.cells, self.mesh.faces
        graph.scalar(propose_step)
        graph.call(find_step, cells, self.viscosity)
        for weight in (1.0, 0.5):
            graph.call(find_slopes, cells)
            graph.call(find_flux, faces)
            if self.viscosity:
                graph.call(add_viscous_flux, faces, self.viscosity)
            graph.call(update, cells, weight, steady)

    def advance(self, until: float) -> None:
        """Follow the flow in time."""
        graph = Graph(self.store)
        with graph.loop_while(lambda: time.value < end.value, limit=10**9):
            self._step(graph, steady=False)
            graph.scalar(count_step)
        self.store[end] = until
        graph.run()
        self._check()

    def settle(self, steps: int) -> None:
        """Head for the steady state. Time does not matter, so each cell takes its longest step."""
        graph = Graph(self.store)
        with graph.repeat(steps):
            self._step(graph, steady=True)
        graph.run()
        self._check()

    def _check(self) -> None:
        if not (self.store[Cells.w][:, [0, 3]] > 0).all():
            raise DataError(
                "the flow is too violent for this scheme: a density or pressure fell below 0"
            )
