"""Softened gravity between all pairs of 8,192 bodies, as a loop over their set."""

from _wide import case

from relalg import Field, Float32, Relation, Row, Store, Vec3f, dot, kernel, sqrt

wide = case("nbody")
N, DT, SOFT, STEPS = wide.N, wide.DT, wide.SOFT, wide.STEPS


class Bodies(Relation):
    pos: "Field[Bodies, Vec3f]"
    vel: "Field[Bodies, Vec3f]"
    mass: "Field[Bodies, Float32]"


def with_relalg(pos, mass):
    store = Store()
    bodies = store.add(Bodies, N)
    store[Bodies.pos], store[Bodies.mass] = pos, mass

    @kernel
    def attract(a: Row[Bodies]) -> None:
        acc = Vec3f(0)
        for b in bodies:
            r = b.pos - a.pos
            d2 = dot(r, r) + SOFT
            acc += r * (b.mass / (d2 * sqrt(d2)))
        a.vel += DT * acc

    @kernel
    def move(b: Row[Bodies]) -> None:
        b.pos += DT * b.vel

    def step():
        attract(bodies)
        move(bodies)

    return step, lambda: store[Bodies.vel]


wide.with_relalg = with_relalg
make = wide.make
