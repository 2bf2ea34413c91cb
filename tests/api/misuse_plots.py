"""Fields drawn on domains. As in misuse.py, checkers reject the marked lines alone."""

from __future__ import annotations

from typing import Any

from relalg import Field, Float32, Relation, Set, Store, io, plot
from relalg.domains import Domain, grid, halfedge, hexmesh, particles, polymesh, tetmesh, trimesh


class V(trimesh.Vertices["E", "T"]):
    heat: Field[V, Float32]


class E(trimesh.Edges[V]):
    weight: Field[E, Float32]


class T(trimesh.Tris[V, E]):
    area: Field[T, Float32]


class Cells(grid.Cells2):
    rho: Field[Cells, Float32]


class Nodes(grid.Vertices2):
    phi: Field[Nodes, Float32]


class Duals(grid.Duals2):
    curl: Field[Duals, Float32]


class Dust(particles.Particles2[Cells]): ...


class Own:
    def data(self) -> io.MeshData:
        raise NotImplementedError


def meshes(store: Store, mesh: trimesh.TriMesh[V, E, T], style: dict[str, Any]) -> None:
    plot.field(mesh)
    plot.field(mesh, V.heat, at=V.pos, **style)
    plot.field(mesh, V.heat, **{"label": "heat", **style})
    plot.field(mesh, T.area, out="area.png")
    plot.field(mesh, Field(V, Float32))
    plot.field(mesh, store[V.heat], on="points")
    plot.field(mesh, "heat")
    plot.field(mesh, E.weight)  # E: only points and cells are drawn
    plot.field(mesh, Cells.rho)  # E
    plot.field(mesh, V.heat, colour="red")  # E


def grids(box: grid.Grid[Cells, Nodes, Duals], cloud: particles.Cloud[Dust]) -> None:
    plot.field(box, Cells.rho)
    plot.field(box, Nodes.phi)
    plot.field(box, Duals.curl)
    plot.field(box.cells, Cells.rho)
    plot.field(cloud, Dust.pos)
    plot.field(box, Dust.pos)  # E
    plot.field(cloud, Cells.rho)  # E


def unknown_tables(
    tets: tetmesh.TetMesh[Any, Any, Any],
    hexes: hexmesh.HexMesh[Any, Any, Any],
    polygons: halfedge.HalfEdgeMesh[Any, Any, Any],
    cells: polymesh.PolyMesh[Any, Any, Any, Any],
    others: list[Domain | Own | Set[Relation]],
    field: Field[Any, Any],
) -> None:
    plot.field(tets, V.heat)
    plot.field(hexes, T.area)
    plot.field(polygons, field)
    plot.field(cells, field)
    plot.field(others[0], V.heat)
    plot.field(others[1], [1.0, 2.0])
    plot.field(others[2])
    for mesh in tets, hexes, polygons, cells:
        plot.field(mesh, field, title=f"{mesh}")
    plot.field(3, field)  # E
