"""The wide case lennard_jones, with `Neighbours`."""

from _wide import case

from relalg import Field, Neighbours, Relation, Row, Store, Vec3f, dot, floor, kernel

wide = case("lennard_jones")
L, DT, STEPS, TOL = wide.L, wide.DT, wide.STEPS, wide.TOL


class Atoms(Relation):
    pos: "Field[Atoms, Vec3f]"
    vel: "Field[Atoms, Vec3f]"


def with_relalg(pos, vel):
    store = Store()
    atoms = store.add(Atoms, wide.N)
    store[Atoms.pos], store[Atoms.vel] = pos, vel
    near = Neighbours(atoms, lambda a: a.pos, wide.CUT, period=L)

    @kernel
    def drift(a: Row[Atoms]) -> None:
        x = a.pos + DT * a.vel
        a.pos = x - L * floor(x / L)

    @kernel
    def kick(a: Row[Atoms]) -> None:
        for b, r in near.around(a.pos):
            if a != b:
                s2 = 1 / dot(r, r)
                s6 = s2 * s2 * s2
                a.vel -= DT * 48 * s2 * s6 * (s6 - 0.5) * r

    def step():
        drift(atoms)
        kick(atoms)

    return step, lambda: store[Atoms.vel]


wide.with_relalg = with_relalg
make = wide.make
