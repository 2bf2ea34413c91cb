"""The wide case sph, with `Neighbours`."""

from _wide import case

from relalg import Neighbours, Row, Store, Vec3f, clamp, dot, kernel, maximum, sqrt

wide = case("sph")
Drops, H, DT, STEPS, TOL = wide.Drops, wide.H, wide.DT, wide.STEPS, wide.TOL


def with_relalg(pos):
    store = Store()
    drops = store.add(Drops, wide.N)
    store[Drops.pos] = pos
    near = Neighbours(drops, lambda p: p.pos, H)

    @kernel
    def pressure(a: Row[Drops]) -> None:
        rho = sum((H * H - dot(r, r)) ** 3 for _, r in near.around(a.pos))
        a.load = wide.STIFF * maximum(rho - wide.REST, 0) / (rho * rho)

    @kernel
    def forces(a: Row[Drops]) -> None:
        a.acc = Vec3f(0, -0.1, 0)
        for b, r in near.around(a.pos):
            d = sqrt(dot(r, r) + 1e-12)
            push = (a.load + b.load) * (H - d) * (H - d) / d
            a.acc += wide.VISC * (H - d) * (b.vel - a.vel) - push * r

    @kernel
    def move(p: Row[Drops]) -> None:
        p.vel += DT * p.acc
        p.pos = clamp(p.pos + DT * p.vel, 0.0, wide.G * H - 0.01)

    def step():
        pressure(drops)
        forces(drops)
        move(drops)

    return step, lambda: store[Drops.vel]


wide.with_relalg = with_relalg
make = wide.make
