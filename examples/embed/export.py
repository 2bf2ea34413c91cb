"""Exports the solid of `relalg demo fem` as solid.h and libsolid.so.

Usage: python export.py FOLDER CPU
"""

import sys

from relalg import Store, export
from relalg.demos import fem_solid
from relalg.demos.beam import beam
from relalg.demos.fem_materials import MATERIALS
from relalg.domains import tetmesh

LENGTH = 0.1  # metres


def bar(store: Store, cells: int) -> fem_solid.Solid:
    """It is `cells` across and five times as long, and clamped where y is zero."""
    points, tets = beam(cells, 5 * cells, cells)
    scaled = points * LENGTH / (5 * cells)
    mesh = tetmesh.TetMesh(store, fem_solid.SCHEMA, scaled, tets, self_loops=True)
    clamped = mesh.vertices.where(points[:, 1] == 0)
    return fem_solid.Solid(store, clamped, MATERIALS["neo-hookean"](1e5, 0.3))


def module_of(store: Store, solid: fem_solid.Solid) -> export.Module:
    module = export.Module("solid", store)
    module.name(rate=fem_solid.rate, iterations=solid.solver.iterations, free=solid.free)
    module.kernel("weigh", fem_solid.weigh, store.all(fem_solid.Tets), 1000.0)
    module.graph("advance", solid.advance)
    return module


if __name__ == "__main__":
    folder, cpu = sys.argv[1:]
    example = Store()
    print(module_of(example, bar(example, 4)).write(folder, cpu=cpu))
