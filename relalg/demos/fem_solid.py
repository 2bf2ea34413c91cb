"""An elastic solid of linear tetrahedra, by backward Euler and Newton's method.

The matrix lives on the mesh: each edge, and each vertex's self-loop, holds a 3 x 3 block.
"""

from __future__ import annotations

from relalg import (
    Field,
    Float64,
    Global,
    Graph,
    Mat3d,
    Row,
    Set,
    Store,
    Vec3d,
    det,
    inv,
    kernel,
    length,
    maximum,
    outer,
    solvers,
)
from relalg.demos.fem_materials import Material
from relalg.domains import tetmesh


class Vertices(tetmesh.Vertices["Edges", "Tets", Float64]):
    shift: Field[Vertices, Vec3d]  # from `pos`, the place at rest
    earlier: Field[Vertices, Vec3d]  # the shift before this step
    vel: Field[Vertices, Vec3d]
    mass: Field[Vertices, Float64]
    force: Field[Vertices, Vec3d]  # what is out of balance
    correction: Field[Vertices, Vec3d]
    diagonal: Field[Vertices, Mat3d]


class Edges(tetmesh.Edges[Vertices]):
    block: Field[Edges, Mat3d]


class Tets(tetmesh.Tets[Vertices, Edges]):
    volume: Field[Tets, Float64]
    to_local: Field[Tets, Mat3d]

    def slopes(self) -> list[Vec3d]:
        """The gradient of each corner's shape function."""
        a, b, c = (self.to_local.row(i) for i in range(3))
        return [-(a + b + c), a, b, c]

    def deformation(self) -> Mat3d:
        first, *others = self.v
        moved = Mat3d.from_columns(*(v.shift - first.shift for v in others))
        return Mat3d.identity() + moved @ self.to_local


Vectors = Field[Vertices, Vec3d]
SCHEMA = (Vertices, Edges, Tets)
rate = Global(Float64)  # 1 / dt. At zero there is no inertia, and a step finds the equilibrium
largest_correction = Global(Float64)


@kernel
def weigh(t: Row[Tets], density: float) -> None:
    first, *others = t.v
    sides = Mat3d.from_columns(*(v.pos - first.pos for v in others))
    t.volume, t.to_local = abs(det(sides)) / 6, inv(sides)
    assert t.volume > 0, "a tetrahedron is flat"
    for v in t.v:
        v.mass += density * t.volume / 4


@kernel
def add_inertia(v: Row[Vertices], gravity: float) -> None:
    acceleration = rate.value * (rate.value * (v.shift - v.earlier) - v.vel)
    v.force = v.mass * (Vec3d(0, 0, -gravity) - acceleration)
    v.correction = Vec3d(0)


@kernel
def start_matrix(e: Row[Edges]) -> None:
    e.block = e.tail.mass * rate.value**2 * Mat3d.identity() if e.head == e.tail else Mat3d(0)


@kernel
def add_elasticity(t: Row[Tets], material: Material) -> None:
    f, slopes = t.deformation(), t.slopes()
    assert det(f) > 0, "a tetrahedron has turned inside out: take shorter steps, or a stiffer solid"
    stress, axes = t.volume * material.stress(f), Mat3d.identity()
    for j in range(4):
        t.v[j].force -= stress @ slopes[j]
        # How the stress answers a move of corner j along each axis.
        changes = [material.change(f, outer(axes.row(k), t.volume * slopes[j])) for k in range(3)]
        for i in range(4):
            t.e[i][j].block += Mat3d.from_columns(*(change @ slopes[i] for change in changes))


@kernel
def find_diagonal(v: Row[Vertices]) -> None:
    v.diagonal = sum((e.block for e in v.edges if e.head == v), Mat3d(0))


@kernel
def multiply(v: Row[Vertices], x: Vectors, y: Vectors) -> None:
    y[v] = sum((e.block @ x[e.head] for e in v.edges), Vec3d(0))


@kernel
def correct(v: Row[Vertices]) -> None:
    v.shift += v.correction
    largest_correction.value = maximum(largest_correction.value, length(v.correction))


@kernel
def finish_step(v: Row[Vertices]) -> None:
    v.vel, v.earlier = rate.value * (v.shift - v.earlier), v.shift


class Solid:
    """The store's mesh, which needs self-loops, under gravity along -z."""

    def __init__(
        self,
        store: Store,
        clamped: Set[Vertices],
        material: Material,
        density: float = 1000,
        gravity: float = 9.81,
    ) -> None:
        vertices, edges, tets = store.all(Vertices), store.all(Edges), store.all(Tets)
        weigh(tets, density)
        # A file may have unused points.
        self.free = vertices.where(lambda v: v.mass > 0) - clamped
        points = store[Vertices.pos]
        tolerance = 1e-11 * float((points.max(axis=0) - points.min(axis=0)).max())
        self.store = store
        self.solver = solvers.conjugate_gradients(
            store,
            self.free,
            multiply,
            Vertices.correction,
            Vertices.force,
            diagonal=Vertices.diagonal,
            limit=20_000,
        )

        # One Newton iteration. From rest and with no inertia, it is small-strain elasticity.
        self.newton = Graph(store)
        self.newton.call(add_inertia, vertices, gravity)
        self.newton.call(start_matrix, edges)
        self.newton.call(add_elasticity, tets, material)
        self.newton.call(find_diagonal, vertices)
        self.newton.call(self.solver)
        self.newton.call(store.__setitem__, largest_correction, 0)
        self.newton.call(correct, vertices)

        self.advance = Graph(store)  # by one over `rate`
        self.advance.call(store.__setitem__, largest_correction, 2 * tolerance)
        with self.advance.loop_while(lambda: largest_correction.value > tolerance, limit=50):
            self.advance.call(self.newton)
        self.advance.call(finish_step, vertices)

    def step(self, dt: float) -> None:
        """Advance by `dt`, or to equilibrium if that is infinite."""
        self.store[rate] = 1 / dt
        self.advance.run()
