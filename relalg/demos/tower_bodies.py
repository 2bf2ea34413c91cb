"""Rigid boxes with friction. A join keeps their contacts, and impulses are found by iteration.

A contact's impulses outlive the step, so the next one starts from them. That warm start is what
lets a few parallel sweeps hold up a tall stack.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from relalg import (
    BVH,
    Bool,
    Box3,
    Field,
    Float32,
    Graph,
    Int32,
    Mat3f,
    Relation,
    Row,
    Store,
    Vec3f,
    cross,
    dot,
    join,
    kernel,
    length,
    maximum,
    merge,
    minimum,
    normalize,
)
from relalg.demos.tower_shapes import MARGIN, Four, Shape, touch

DT, SWEEPS, FRICTION = 1 / 240, 40, 0.5
NEAR = 0.02  # a point that has moved less than this is still the same point
SLOP, MENDING = 0.001, 0.03  # the overlap that is let be, and the share of the rest undone a step


class Boxes(Relation):
    shape: Field[Boxes, Shape]
    lightness: Field[Boxes, Float32]  # 1 / mass, so 0 for a box that is fixed
    agility: Field[Boxes, Mat3f]  # the inverse of the inertia tensor
    momentum: Field[Boxes, Vec3f]
    angular: Field[Boxes, Vec3f]  # momentum, about the centre
    vel: Field[Boxes, Vec3f]
    spin: Field[Boxes, Vec3f]
    contacts: Field[Boxes, Int32]


class Contacts(Relation, primary_key=("a", "b")):
    a: Field[Contacts, Row[Boxes]]
    b: Field[Contacts, Row[Boxes]]
    normal: Field[Contacts, Vec3f]  # from a to b
    on_a: Field[Contacts, Four]  # in a's own frame
    on_b: Field[Contacts, Four]
    impulse: Field[Contacts, Four]  # on b

    def ends(self, i: int) -> tuple[Vec3f, Vec3f]:
        return self.a.shape.to_world(self.on_a[i]), self.b.shape.to_world(self.on_b[i])


def bounds(box: Row[Boxes]) -> Box3:
    shape = box.shape
    reach = Vec3f(*(shape.reach(Mat3f.identity().row(i)) for i in range(3))) + 2 * MARGIN
    return Box3(shape.centre - reach, shape.centre + reach)


@join
def find_contacts(a: Row[Boxes], b: Row[Boxes]) -> None:
    if a == b or a.lightness + b.lightness == 0:
        return
    manifold = touch(a.shape, b.shape)
    if manifold.found:
        c, _ = merge(Contacts)  # a new row's impulses are zero
        on_a = Four(*(a.shape.to_own(point) for point in manifold.on_a))
        impulse = Four(Vec3f(0))
        for point, old in zip(c.on_a, c.impulse, strict=True):
            nearest, heir = Float32(NEAR), -1
            for i in range(4):
                if length(on_a[i] - point) < nearest:
                    nearest, heir = length(on_a[i] - point), i
            if heir >= 0:
                impulse[heir] += old
        c.normal, c.on_a, c.impulse = manifold.normal, on_a, impulse
        c.on_b = Four(*(b.shape.to_own(point) for point in manifold.on_b))


@find_contacts.keep_if
def barely_apart(c: Row[Contacts]) -> Bool:
    return all(length(q - p) < NEAR for p, q in map(c.ends, range(4)))


class Share:
    """One contact's equal share of a box. It exists only while a kernel is staged.

    Contacts work at the same time, and would overshoot if each thought that it pushed alone. So
    each pushes a share of the mass, and the box moves as the mean of its shares.
    """

    def __init__(self, box: Row[Boxes]) -> None:
        self.box, self.vel, self.spin = box, box.vel, box.spin
        self.lightness = box.lightness * box.contacts
        self.agility = box.agility * Float32(box.contacts)

    def velocity(self, at: Vec3f) -> Vec3f:
        return self.vel + cross(self.spin, at - self.box.shape.centre)

    def give(self, at: Vec3f, direction: Vec3f) -> Float32:
        """The speed that a point gains along a direction from a unit impulse."""
        lever = cross(at - self.box.shape.centre, direction)
        return self.lightness + dot(lever, self.agility @ lever)

    def push(self, at: Vec3f, impulse: Vec3f) -> None:
        self.vel += self.lightness * impulse
        self.spin += self.agility @ cross(at - self.box.shape.centre, impulse)


def deliver(c: Row[Contacts], impulses: Four) -> None:
    total, about_a, about_b = Vec3f(0), Vec3f(0), Vec3f(0)
    for i, impulse in enumerate(impulses):
        at = c.ends(i)[1]
        total += impulse
        about_a += cross(at - c.a.shape.centre, impulse)
        about_b += cross(at - c.b.shape.centre, impulse)
    c.a.momentum -= total
    c.b.momentum += total
    c.a.angular -= about_a
    c.b.angular += about_b


@kernel
def begin(box: Row[Boxes], gravity: float) -> None:
    axes, (x, y, z) = box.shape.axes, box.shape.half**2
    own = 3 * box.lightness / Vec3f(y + z, z + x, x + y)
    box.agility = axes.T @ Mat3f(*(own[i] * axes.row(i) for i in range(3)))
    box.contacts = Int32(0)
    if box.lightness > 0:
        box.momentum.z -= DT * gravity / box.lightness


@kernel
def warm_start(c: Row[Contacts], warmth: float) -> None:
    c.a.contacts += 1
    c.b.contacts += 1
    c.impulse = Four(*(warmth * impulse for impulse in c.impulse))
    deliver(c, c.impulse)


@kernel
def find_velocity(box: Row[Boxes]) -> None:
    box.vel, box.spin = box.lightness * box.momentum, box.agility @ box.angular


@kernel
def relax(c: Row[Contacts]) -> None:
    a, b, normal, changes = Share(c.a), Share(c.b), c.normal, Four(Vec3f(0))
    # There and back. Always going one way round would slowly set a standing tower swaying.
    for i in (0, 1, 2, 3, 2, 1, 0):
        on_a, at = c.ends(i)
        gap, velocity = dot(at - on_a, normal), b.velocity(at) - a.velocity(at)
        allowed = (gap if gap > 0 else MENDING * minimum(gap + SLOP, 0)) / DT  # speed of approach
        parting, pressed = dot(velocity, normal), dot(c.impulse[i], normal)
        press = maximum(
            pressed - (parting + allowed) / (a.give(at, normal) + b.give(at, normal)), 0
        )

        slip = velocity - parting * normal
        along = slip / maximum(length(slip), 1e-12)
        rub = c.impulse[i] - pressed * normal - slip / (a.give(at, along) + b.give(at, along))
        rub *= minimum(FRICTION * press / maximum(length(rub), 1e-12), 1)  # Coulomb's limit

        change = press * normal + rub - c.impulse[i]
        c.impulse[i] += change
        changes[i] += change
        a.push(at, -change)
        b.push(at, change)
    deliver(c, changes)


@kernel
def move(box: Row[Boxes]) -> None:
    u, v = (box.shape.axes.row(i) + DT * cross(box.spin, box.shape.axes.row(i)) for i in (0, 1))
    u, w = normalize(u), normalize(cross(u, v))
    box.shape.axes = Mat3f(u, cross(w, u), w)
    box.shape.centre += DT * box.vel


class World:
    """`shapes` is a dict with an array for each member of `Shape`. An infinite mass is fixed."""

    def __init__(
        self,
        store: Store,
        shapes: Any,
        mass: NDArray[np.float64],
        *,
        sweeps: int = SWEEPS,
        warm: bool = True,
        gravity: float = 9.81,
    ) -> None:
        self.boxes = boxes = store.add(Boxes, len(mass))
        self.contacts = contacts = store.add(Contacts)
        store[Boxes.shape], store[Boxes.lightness] = shapes, 1 / mass

        tree = BVH(bounds)
        self.step = step = Graph(store)
        step.call(find_contacts.using(tree, tree), boxes, boxes)
        step.call(begin, boxes, gravity)
        step.call(warm_start, contacts, float(warm))
        step.call(find_velocity, boxes)
        with step.repeat(sweeps):
            step.call(relax, contacts)
            step.call(find_velocity, boxes)
        step.call(move, boxes)
