"""An elastic solid swings down under its own weight, by implicit finite elements.

It is clamped at its least y, and gravity is along -z. Units are SI.
"""

from __future__ import annotations

import argparse
import math
from typing import Any

import numpy as np

from relalg import DataError, Store
from relalg.demos import output
from relalg.demos.beam import beam
from relalg.demos.fem_materials import MATERIALS
from relalg.demos.fem_solid import SCHEMA, Solid, Vertices
from relalg.demos.options import count, positive
from relalg.domains import tetmesh


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--mesh", metavar="FILE", help="a tetrahedral mesh; default: a bar of 10 x 2 x 2 cm")
    add("--material", choices=MATERIALS, default="neo-hookean", help="default: %(default)s")
    add("--young", type=positive, default=1e5, metavar="PA", help="Young's modulus; default: 1e5")
    add("--poisson", type=_poisson, default=0.3, metavar="RATIO", help="default: 0.3")
    add("--density", type=positive, default=1000.0, help="default: 1000")
    add("--clamp", type=_share, default=0.0, metavar="SHARE", help="of the length; default: 0")
    add("--steps", type=count, default=30, metavar="N", help="default: 30")
    add("--dt", type=positive, default=0.005, metavar="SECONDS", help="default: 0.005")
    still = parser.add_mutually_exclusive_group()
    still.add_argument("--static", action="store_true", help="find the equilibrium instead")
    still.add_argument("--linear", action="store_true", help="find it for small strains instead")


def _poisson(text: str) -> float:
    if not -1 < float(text) < 0.5:
        raise argparse.ArgumentTypeError(f"{text!r} is not between -1 and 0.5")
    return float(text)


def _share(text: str) -> float:
    if not 0 <= float(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not from 0 up to 1")
    return float(text)


def run(store: Store, options: argparse.Namespace) -> None:
    if options.mesh is None:
        points, tets = beam(5, 25, 5)
        mesh = tetmesh.TetMesh(store, SCHEMA, 0.004 * points, tets, self_loops=True)
    else:
        mesh = tetmesh.load(store, SCHEMA, options.mesh, self_loops=True)
    rest = store[Vertices.pos]
    along = rest[:, 1] - rest[:, 1].min()
    root, tip = along <= (options.clamp + 1e-9) * along.max(), along >= (1 - 1e-9) * along.max()
    if np.linalg.matrix_rank(rest[root] - rest[root][0]) < 2:
        raise DataError("the clamped vertices lie on one line, and cannot hold. Raise --clamp")
    print(f"mesh: {len(rest):,} vertices, {root.sum():,} of them clamped, {len(mesh.tets):,} tets")

    def deflection() -> float:
        return float(-store[Vertices.shift][tip, 2].mean())

    material = MATERIALS[options.material](options.young, options.poisson)
    solid = Solid(store, mesh.vertices.where(root), material, options.density)
    if options.linear:
        solid.newton.run()
    elif options.static:
        solid.step(math.inf)
    else:
        for step in range(1, options.steps + 1):
            solid.step(options.dt)
            if step % max(options.steps // 10, 1) == 0:
                print(f"t = {step * options.dt:<8.4g} the tip is down by {deflection():.4e} m")

    shift = store[Vertices.shift]
    fields = {"displacement": shift, "velocity": store[Vertices.vel]}
    style: dict[str, Any] = {"label": "displacement, m", "view": (15, 20), "arrows": False}
    output.write(options.out, mesh, fields, at=rest + shift, **style)
    print(f"tip deflection: {deflection():.9e} m")
