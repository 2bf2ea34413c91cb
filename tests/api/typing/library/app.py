"""A flat plate (2D, Float32) and a shell (3D, Float64) that exchange heat, and a top."""

from __future__ import annotations

from typing import Literal, TypeVar

import numpy as np
from geo import dec, rigid, rk
from scipy.spatial import ConvexHull, Delaunay

from relalg import Field, FieldOf, Float32, Float64, Global, Real, Row, Store, Vec2f, Vec3d, kernel

T = TypeVar("T", bound=Real)


class PV(dec.Verts["PE", Literal[2]]):
    heat: Field[PV, Float32]
    rate: Field[PV, Float32]
    above: Field[PV, Row[SV]]


class PE(dec.Edges[PV]): ...


class PF(dec.Faces[PV, PE]):
    centre: Field[PF, Vec2f]


class SV(dec.Verts["SE", Literal[3], Float64]):
    heat: Field[SV, Float64]
    rate: Field[SV, Float64]


class SE(dec.Edges[SV, Float64]): ...


class SF(dec.Faces[SV, SE, Float64]):
    centre: Field[SF, Vec3d]


class Tops(rigid.Bodies[Float64]): ...


@kernel
def per_area(v: Row[dec.Verts[dec.Edge, int, T]], rate: FieldOf[dec.Vert, T]) -> None:
    rate[v] = -rate[v] / v.star


@kernel
def exchange(v: Row[PV]) -> None:
    flow = 0.01 * (Float64(v.heat) - v.above.heat)
    v.rate += Float32(flow)
    v.above.rate -= flow


class World:
    def __init__(self, store: Store) -> None:
        flat = np.indices((6, 6)).reshape(2, -1).T + 0.0
        ball = np.random.default_rng(0).normal(size=(40, 3))
        ball *= 4 / np.linalg.norm(ball, axis=1, keepdims=True)
        self.store = store
        self.shell = dec.Complex(store, (SV, SE, SF), ball, ConvexHull(ball).simplices)
        self.plate = dec.Complex(store, (PV, PE, PF), flat, Delaunay(flat).simplices)
        self.tops = store.add(Tops, 1)
        store[PV.above], store[PV.heat], store[SV.heat] = np.arange(36), flat[:, 0], ball[:, 2]
        store[Tops.inertia], store[Tops.momentum] = np.diag([1, 2, 3]), [0.1, 1, 0]
        rigid.reset(self.tops)
        self.plate.centroids(PF.centre)
        self.shell.centroids(SF.centre)
        self.step = rk.runge_kutta(
            store,
            [rk.State(PV.heat, PV.rate), rk.State(SV.heat, SV.rate), rk.State(Tops.q, Tops.dq)],
            self.rates,
            Global(Float64, 0.005),
        )

    def rates(self) -> None:
        self.plate.screened(PV.heat, PV.rate)
        self.shell.screened(SV.heat, SV.rate)
        exchange(self.plate.verts)
        per_area(self.plate.verts, PV.rate)
        per_area(self.shell.verts, SV.rate)
        rigid.spin(self.tops)

    def curl_of_gradient(self) -> Field[SF, Float64]:
        w, curl = self.shell.form1(), self.shell.form2()
        self.shell.d0(SV.heat, w)
        self.shell.d1(w, curl)
        return curl

    def smoothed_heat(self) -> Field[SV, Float64]:
        x = self.shell.form0()
        self.shell.poisson(x, SV.heat, 1.0).run()
        return x

    def total_heat(self) -> float:
        store = self.store
        return float(store[PV.heat] @ store[PV.star] + store[SV.heat] @ store[SV.star])


def main() -> None:
    world = World(Store())
    print("dd", abs(world.store[world.curl_of_gradient()]).max())
    world.smoothed_heat()
    before = world.total_heat()
    for _ in range(100):
        world.step.run()
    print("heat", before, world.total_heat(), "q", world.store[Tops.q])


if __name__ == "__main__":
    main()
