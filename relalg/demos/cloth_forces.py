"""The forces on a sheet of cloth. Units are SI, and gravity is along -z.

Each is worked out from the vertices' places on the flat sheet, so it suits any mesh of that sheet.
"""

from __future__ import annotations

from collections.abc import Sequence

from relalg import (
    Box3,
    Field,
    Float32,
    Row,
    Vec2f,
    Vec3f,
    View,
    clamp,
    cross,
    dot,
    emit,
    join,
    kernel,
    length,
    maximum,
    minimum,
    row_id,
    viewdef,
)
from relalg.domains import remesh

DT = 4e-4
DENSITY, STRETCH, BENDING = 0.2, 40.0, 1e-4  # in kg/m^2, N/m and N m
VISCOSITY = 2e-4  # a stress heeds the strain this many seconds ahead, which damps it
GRAVITY, DRAG, FRICTION = 9.81, 1.0, 0.5
GAP, IMPACT = 0.02, 1.2e-3  # layers repel within this distance, and on this time scale
RADIUS = 0.15  # of the ball, which lies on the floor over the origin


class Vertices(remesh.Vertices["Edges", "Tris"]):
    """A split interpolates all of these."""

    rest: Field[Vertices, Vec2f]  # its place on the flat sheet
    vel: Field[Vertices, Vec3f]
    force: Field[Vertices, Vec3f]
    mass: Field[Vertices, Float32]
    bend: Field[Vertices, Float32]  # the largest at its edges, roughly in radians


class Edges(remesh.Edges[Vertices]):
    pass


class Tris(remesh.Tris[Vertices]):
    pass


class Hinges(View):
    """The inner edges, each with the far corners of its two triangles. Edits keep it current."""

    ends: Field[Hinges, tuple[Row[Vertices], Row[Vertices]]]
    wings: Field[Hinges, tuple[Row[Vertices], Row[Vertices]]]


@viewdef
def hinges(t: Row[Tris]) -> None:
    for i in range(3):
        a, b, c = t.v[i], t.v[i - 2], t.v[i - 1]
        for other in a.tris & b.tris:
            for j in range(3):
                if other.v[j] == b and other.v[j - 2] == a and row_id(a) < row_id(b):
                    h = emit(Hinges)
                    h.ends, h.wings = (a, b), (c, other.v[j - 1])


def rest_area(a: Row[Vertices], b: Row[Vertices], c: Row[Vertices]) -> Float32:
    p, q = b.rest - a.rest, c.rest - a.rest
    return (p.x * q.y - p.y * q.x) / 2


def blend(weights: Sequence[Float32], values: Sequence[Vec3f]) -> Vec3f:
    return sum((w * x for w, x in zip(weights, values, strict=True)), Vec3f(0))


@kernel
def weigh(t: Row[Tris]) -> None:
    for v in t.v:
        v.mass += DENSITY * rest_area(*t.v) / 3


@kernel
def stretch(t: Row[Tris]) -> None:
    """St Venant-Kirchhoff, with a Poisson's ratio of 0."""
    area = rest_area(*t.v)
    sides = [(t.v[i - 2].rest - t.v[i - 1].rest) / (2 * area) for i in range(3)]
    by_u, by_v = [s.y for s in sides], [-s.x for s in sides]  # the slopes of the corners' weights
    ahead = [v.pos + VISCOSITY * v.vel for v in t.v]
    warp, weft = blend(by_u, ahead), blend(by_v, ahead)
    uu, uv, vv = dot(warp, warp) - 1, dot(warp, weft), dot(weft, weft) - 1
    for v, du, dv in zip(t.v, by_u, by_v, strict=True):
        v.force -= STRETCH * area / 2 * ((uu * du + uv * dv) * warp + (uv * du + vv * dv) * weft)


def kink(h: Row[Hinges]) -> list[Float32]:
    """Weights of the ends and the wings. They blend positions to a length of 2 sin(angle / 2)."""
    a, b = h.ends
    edge = b.rest - a.rest
    slopes = [length(edge) / (2 * abs(rest_area(a, b, w))) for w in h.wings]
    feet = [dot(w.rest - a.rest, edge) / dot(edge, edge) for w in h.wings]
    at_b = slopes[0] * feet[0] + slopes[1] * feet[1]
    return [at_b - slopes[0] - slopes[1], -at_b, *slopes]


@kernel
def flex(h: Row[Hinges]) -> None:
    weights, corners = kink(h), [*h.ends, *h.wings]
    bend = blend(weights, [v.pos + VISCOSITY * v.vel for v in corners])
    shape = 2 / (1 / weights[2] + 1 / weights[3]) * length(h.ends[1].rest - h.ends[0].rest)
    for v, weight in zip(corners, weights, strict=True):
        v.force -= BENDING * shape * weight * bend


def nearest(point: Vec3f, corners: Sequence[Vec3f]) -> Vec3f:
    """The weights of a triangle's corners at its nearest point."""
    arms = [c - point for c in corners]
    normal = cross(arms[1] - arms[0], arms[2] - arms[0])
    weights = Vec3f(*(dot(cross(arms[i - 2], arms[i - 1]), normal) for i in range(3)))
    if min(weights.x, weights.y, weights.z) > 0:
        return weights / (weights.x + weights.y + weights.z)
    least = Float32(float("inf"))
    for i in range(3):
        side = arms[i - 1] - arms[i]
        share = clamp(-dot(arms[i], side) / dot(side, side), 0, 1)
        distance = length(arms[i] + share * side)
        if distance < least:
            least, weights = distance, Vec3f(0)
            weights[i], weights[(i - 1) % 3] = 1 - share, share
    return weights


@join
def repel(p: Row[Vertices], t: Row[Tris]) -> None:
    """A spring, a dashpot and friction between a vertex and a triangle of another layer."""
    if p not in t.v:
        w = nearest(p.pos, [v.pos for v in t.v])
        weights = [w.x, w.y, w.z]
        away = p.pos - blend(weights, [v.pos for v in t.v])
        distance = length(away)
        on_sheet = p.rest - w.x * t.v[0].rest - w.y * t.v[1].rest - w.z * t.v[2].rest
        if 0 < distance < GAP and length(on_sheet) > 1.5 * GAP:
            normal, velocity = away / distance, p.vel - blend(weights, [v.vel for v in t.v])
            mass = 1 / (1 / p.mass + sum(x * x / v.mass for x, v in zip(weights, t.v, strict=True)))
            parting = dot(velocity, normal)
            push = maximum((GAP - distance) / IMPACT - parting / 4, 0)
            slip = velocity - parting * normal
            rub = minimum(FRICTION * push / maximum(length(slip), 1e-9), 0.25)
            force = mass / IMPACT * (push * normal - rub * slip)
            p.force += force
            for v, weight in zip(t.v, weights, strict=True):
                v.force -= weight * force


def vertex_box(v: Row[Vertices]) -> Box3:
    return Box3.around(v.pos, margin=GAP)


def tri_box(t: Row[Tris]) -> Box3:
    return Box3.around(*(v.pos for v in t.v))


@kernel
def move(v: Row[Vertices]) -> None:
    v.vel += DT * (v.force / v.mass - DRAG * v.vel - Vec3f(0, 0, GRAVITY))
    arm = v.pos - Vec3f(0, 0, RADIUS)
    for normal, height in [(arm / length(arm), length(arm) - RADIUS), (Vec3f(0, 0, 1), v.pos.z)]:
        # It may just reach the ball or the floor in this step. From inside, it comes out slowly.
        push = minimum(-height / DT, 0.2) - dot(v.vel, normal)
        if push > 0:
            slip = v.vel - dot(v.vel, normal) * normal
            v.vel += (
                push * normal - minimum(FRICTION * push / maximum(length(slip), 1e-9), 1) * slip
            )
    v.pos += DT * v.vel
    v.force = Vec3f(0)
