"""relalg with adjoints written by hand, which show what generated ones could reach."""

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
    grid_size,
    index,
    inv,
    kernel,
    length,
    log,
    trace,
)

VARIANTS = {"wave": ("store", "checkpoint")}
SPAN = 20
loss = Global(Float64)


class Verts(Relation):
    pos: Field[Verts, Vec3f]
    vel: Field[Verts, Vec3f]
    force: Field[Verts, Vec3f]
    start: Field[Verts, Vec3f]
    target: Field[Verts, Vec3f]
    d_pos: Field[Verts, Vec3f]
    d_vel: Field[Verts, Vec3f]


class Tets(Relation):
    v: Field[Tets, tuple[Row[Verts], Row[Verts], Row[Verts], Row[Verts]]]
    inverse: Field[Tets, Mat3f]
    volume: Field[Tets, Float32]


@kernel
def total(t: Row[Tets], mu: float, lam: float, back: object) -> None:
    first, *others = t.v
    f = Mat3f.from_columns(*(v.pos - first.pos for v in others)) @ t.inverse
    log_j = log(det(f))
    loss.value += Float64(
        t.volume * (mu / 2 * (trace(f.T @ f) - 3) - mu * log_j + lam / 2 * log_j**2)
    )
    if back:
        h = t.volume * (mu * f + (lam * log_j - mu) * inv(f).T) @ t.inverse.T
        for j, v in enumerate(others):
            v.d_pos += h.column(j)
        first.d_pos -= h.column(0) + h.column(1) + h.column(2)


def _pair(store, record, result):
    graphs = Graph(store), Graph(store)
    for back, graph in enumerate(graphs):
        graph.call(store.__setitem__, loss, 0)
        record(graph, "back" if back else "")
    return lambda: (graphs[0].run(), store[loss])[1], lambda: (graphs[1].run(), store[result])[1]


@kernel
def clear(v: Row[Verts]) -> None:
    v.d_pos = Vec3f(0)


def energy(d):
    store = Store()
    verts, tets = store.add(Verts, len(d["pos"])), store.add(Tets, len(d["tets"]))
    store[Verts.pos], store[Tets.v], store[Tets.inverse], store[Tets.volume] = (
        d["pos"],
        d["tets"],
        d["inverse"],
        d["volume"],
    )

    def record(g, back):
        if back:
            g.call(clear, verts)
        g.call(total, tets, d["mu"], d["lam"], back)

    return _pair(store, record, Verts.d_pos)


class Edges(Relation):
    tail: Field[Edges, Row[Verts]]
    head: Field[Edges, Row[Verts]]
    rest: Field[Edges, Float32]
    d_rest: Field[Edges, Float32]


def _frames(relation, kind, count):
    """A tape, as spare fields that are swapped in and out."""
    return [Field(relation, kind) for _ in range(count)]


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
def move(v: Row[Verts], dt: float, damping: float, out: Field[Verts, Vec3f]) -> None:
    v.vel = damping * v.vel + dt * v.force
    out[v], v.force = v.pos + dt * v.vel, Vec3f(0)


@kernel
def finish(v: Row[Verts]) -> None:
    v.d_pos, v.d_vel = v.pos - v.target, Vec3f(0)
    loss.value += Float64(dot(v.d_pos, v.d_pos) / 2)


@kernel
def unmove(v: Row[Verts], dt: float, damping: float) -> None:
    v.d_vel = damping * v.d_vel + dt * v.d_pos


@kernel
def unpull(e: Row[Edges], scale: float) -> None:
    side, d_force = e.head.pos - e.tail.pos, scale * (e.tail.d_vel - e.head.d_vel)
    over = 1 / length(side)
    along = dot(d_force, side) * over
    e.d_rest -= along
    d_side = d_force - e.rest * over * (d_force - along * over * side)
    e.head.d_pos += d_side
    e.tail.d_pos -= d_side


def springs(d):
    store, spare, tape = Store(), Field(Verts, Vec3f), _frames(Verts, Vec3f, STEPS)
    verts, edges = store.add(Verts, len(d["pos"])), store.add(Edges, len(d["edges"]))
    store[Verts.start], store[Verts.target], store[Edges.rest] = d["pos"], d["target"], d["rest"]
    store[Edges.tail], store[Edges.head] = d["edges"].T

    def record(g, back):
        g.call(begin, verts)
        for frame in tape:
            g.call(pull, edges, d["k"])
            g.call(move, verts, d["dt"], d["damping"], spare if back else Verts.pos)
            if back:
                g.swap(Verts.pos, frame), g.swap(Verts.pos, spare)
        g.call(finish, verts)
        if back:
            g.call(store.__setitem__, Edges.d_rest, 0)
            for frame in reversed(tape):
                g.swap(Verts.pos, frame)
                g.call(unmove, verts, d["dt"], d["damping"])
                g.call(unpull, edges, d["dt"] * d["k"])

    return _pair(store, record, Edges.d_rest)


class Cells(Grid2):
    start: Field[Cells, Float32]
    speed: Field[Cells, Float32]
    target: Field[Cells, Float32]
    weight: Field[Cells, Float32]
    before: Field[Cells, Float32]
    u: Field[Cells, Float32]
    after: Field[Cells, Float32]
    spare: Field[Cells, Float32]
    d_u: Field[Cells, Float32]
    d_later: Field[Cells, Float32]
    d_speed: Field[Cells, Float32]


def laplacian(f, c):
    return f(c(1, 0)) + f(c(-1, 0)) + f(c(0, 1)) + f(c(0, -1)) - 4 * f(c)


@kernel
def rest(c: Row[Cells], dt: float) -> None:
    i, n = index(c), grid_size(c)
    c.weight = (dt * c.speed) ** 2 if 0 < i.x < n.x - 1 and 0 < i.y < n.y - 1 else 0.0
    c.before, c.u = c.start, c.start


@kernel
def leap(c: Row[Cells], out: Field[Cells, Float32]) -> None:
    out[c] = 2 * c.u - c.before + c.weight * laplacian(lambda n: n.u, c)


@kernel
def keep(c: Row[Cells]) -> None:
    c.after, c.spare = c.before, c.u


@kernel
def miss(c: Row[Cells]) -> None:
    c.d_u, c.d_later, c.d_speed = c.u - c.target, 0.0, 0.0
    loss.value += Float64(c.d_u**2 / 2)


@kernel
def unleap(c: Row[Cells]) -> None:
    c.d_speed += c.d_u * laplacian(lambda n: n.before, c)
    c.d_later = 2 * c.d_u - c.d_later + laplacian(lambda n: n.weight * n.d_u, c)


@kernel
def scale(c: Row[Cells]) -> None:
    c.d_speed *= 2 * c.weight / c.speed


def wave(d, variant):
    store, span = Store(), STEPS if variant == "store" else SPAN
    cells, tape = store.add(Cells, d["u"].shape), _frames(Cells, Float32, span)
    marks = [_frames(Cells, Float32, 2) for _ in range(STEPS // span - 1)]
    store[Cells.start], store[Cells.speed], store[Cells.target] = d["u"], d["speed"], d["target"]

    def march(g, steps):
        with g.repeat(steps):
            g.call(leap, cells, Cells.before), g.swap(Cells.before, Cells.u)

    def taped(g):
        for frame in tape:
            g.call(leap, cells, Cells.after)
            g.swap(Cells.before, frame), g.swap(Cells.before, Cells.u), g.swap(Cells.u, Cells.after)

    def untaped(g):
        for frame in reversed(tape):
            g.call(unleap, cells), g.swap(Cells.d_u, Cells.d_later), g.swap(Cells.before, frame)

    def record(g, back):
        g.call(rest, cells, d["dt"])
        if not back:
            march(g, STEPS), g.call(miss, cells)
            return
        for a, b in marks:
            g.call(keep, cells), g.swap(Cells.after, a), g.swap(Cells.spare, b), march(g, span)
        taped(g), g.call(miss, cells), untaped(g)
        for a, b in reversed(marks):
            g.swap(Cells.before, a), g.swap(Cells.u, b), taped(g), untaped(g)
        g.call(scale, cells)

    return _pair(store, record, Cells.d_speed)
