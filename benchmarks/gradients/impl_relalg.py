"""relalg as a user would first write it, with no hints. `gradient` does the rest."""

from __future__ import annotations

from workloads import STEPS

from relalg import (
    Field,
    Float32,
    Float64,
    Global,
    Graph,
    Grid2,
    Mat3f,
    Relation,
    Row,
    Store,
    Vec3f,
    det,
    dot,
    gradient,
    grid_size,
    index,
    kernel,
    length,
    log,
    trace,
)

loss = Global(Float64)


def _pair(store, simulation, parameter):
    d = gradient(store, simulation, loss, [parameter])

    def forward():
        store[loss] = 0
        simulation.run()
        return store[loss]

    def both():
        store[loss] = 0
        d.run()
        return store[d[parameter]]

    return forward, both


class Verts(Relation):
    pos: Field[Verts, Vec3f]
    vel: Field[Verts, Vec3f]
    force: Field[Verts, Vec3f]
    start: Field[Verts, Vec3f]
    target: Field[Verts, Vec3f]


class Tets(Relation):
    v: Field[Tets, tuple[Row[Verts], Row[Verts], Row[Verts], Row[Verts]]]
    inverse: Field[Tets, Mat3f]
    volume: Field[Tets, Float32]


@kernel
def total(t: Row[Tets], mu: float, lam: float) -> None:
    first, *others = t.v
    f = Mat3f.from_columns(*(v.pos - first.pos for v in others)) @ t.inverse
    log_j = log(det(f))
    density = mu / 2 * (trace(f.T @ f) - 3) - mu * log_j + lam / 2 * log_j**2
    loss.value += Float64(t.volume * density)


def energy(d):
    store = Store()
    store.add(Verts, len(d["pos"]))
    tets = store.add(Tets, len(d["tets"]))
    store[Verts.pos], store[Tets.v] = d["pos"], d["tets"]
    store[Tets.inverse], store[Tets.volume] = d["inverse"], d["volume"]
    simulation = Graph(store)
    simulation.call(total, tets, d["mu"], d["lam"])
    return _pair(store, simulation, Verts.pos)


class Edges(Relation):
    tail: Field[Edges, Row[Verts]]
    head: Field[Edges, Row[Verts]]
    rest: Field[Edges, Float32]


@kernel
def begin(v: Row[Verts]) -> None:
    v.pos, v.vel, v.force = v.start, Vec3f(0), Vec3f(0)


@kernel
def pull(e: Row[Edges], k: float) -> None:
    side = e.head.pos - e.tail.pos
    f = k * (1 - e.rest / length(side)) * side
    e.tail.force += f
    e.head.force -= f


@kernel
def move(v: Row[Verts], dt: float, damping: float) -> None:
    v.vel = damping * v.vel + dt * v.force
    v.pos += dt * v.vel
    v.force = Vec3f(0)


@kernel
def finish(v: Row[Verts]) -> None:
    loss.value += Float64(dot(v.pos - v.target, v.pos - v.target) / 2)


def springs(d):
    store = Store()
    verts, edges = store.add(Verts, len(d["pos"])), store.add(Edges, len(d["edges"]))
    store[Verts.start], store[Verts.target], store[Edges.rest] = d["pos"], d["target"], d["rest"]
    store[Edges.tail], store[Edges.head] = d["edges"].T
    simulation = Graph(store)
    simulation.call(begin, verts)
    with simulation.repeat(STEPS):
        simulation.call(pull, edges, d["k"])
        simulation.call(move, verts, d["dt"], d["damping"])
    simulation.call(finish, verts)
    return _pair(store, simulation, Edges.rest)


class Cells(Grid2):
    start: Field[Cells, Float32]
    speed: Field[Cells, Float32]
    target: Field[Cells, Float32]
    before: Field[Cells, Float32]
    u: Field[Cells, Float32]


@kernel
def rest(c: Row[Cells]) -> None:
    c.before, c.u = c.start, c.start


@kernel
def leap(c: Row[Cells], dt: float) -> None:
    i, n = index(c), grid_size(c)
    if 0 < i.x < n.x - 1 and 0 < i.y < n.y - 1:
        bend = c(1, 0).u + c(-1, 0).u + c(0, 1).u + c(0, -1).u - 4 * c.u
        c.before = 2 * c.u - c.before + (dt * c.speed) ** 2 * bend


@kernel
def miss(c: Row[Cells]) -> None:
    loss.value += Float64((c.u - c.target) ** 2 / 2)


def wave(d):
    store = Store()
    cells = store.add(Cells, d["u"].shape)
    store[Cells.start], store[Cells.speed], store[Cells.target] = d["u"], d["speed"], d["target"]
    simulation = Graph(store)
    simulation.call(rest, cells)
    with simulation.repeat(STEPS):
        simulation.call(leap, cells, d["dt"])
        simulation.swap(Cells.before, Cells.u)
    simulation.call(miss, cells)
    return _pair(store, simulation, Cells.speed)
