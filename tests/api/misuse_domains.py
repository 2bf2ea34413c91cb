"""Domains keep the user's classes, precision and size. Checkers reject the marked lines alone."""

from __future__ import annotations

from typing import Any, Literal, TypeAlias, TypeVar, assert_type

from relalg import (
    Field,
    FieldOf,
    Float32,
    Float64,
    Graph,
    Int8,
    Real,
    Relation,
    Row,
    Set,
    Store,
    Vec,
    Vec2d,
    Vec3d,
    Vec3f,
    kernel,
    operation,
)
from relalg.domains import embedded, grid, halfedge, oriented, particles, polymesh, remesh
from relalg.domains import tetmesh as tet
from relalg.domains import trimesh as tri

D = TypeVar("D", bound=int)
S = TypeVar("S", bound=Real)


class V(tri.Vertices["E", "T", Float64]):
    heat: Field[V, Float64]


class E(tri.Edges[V]): ...


class T(tri.Tris[V, E]): ...


class Rim(tri.Faces[V, T, Float64]): ...


class Swapped(tri.Vertices[T, E]): ...  # E


class Cells(grid.Cells2[Float64]):
    rho: Field[Cells, Float64]


class Nodes(grid.Vertices2[Float64]):
    vel: Field[Nodes, Vec2d]


class Duals(grid.Duals2):
    phi: Field[Duals, Float64]


class Dust(particles.Particles2[Cells, Float64]): ...


Box: TypeAlias = grid.Grid[Cells, Nodes, Duals]


@kernel
def on_a_grid(p: Row[Dust], box: Box, v: Row[V]) -> None:
    assert_type(p.pos, Vec2d)
    assert_type(p.cell.center, Vec2d)
    assert_type(box.sample(Cells.rho, p.pos), Float64)
    assert_type(box.sample(Nodes.vel, p.pos), Vec2d)
    assert_type(box.sample(Duals.phi, p.pos), Float64)
    assert_type(box.cell_at(p.pos), Cells)
    assert_type(box.dual_at(p.pos), Duals)
    assert_type(box.weights(Nodes, p.pos), list[tuple[Nodes, Float64, Vec2d]])
    box.scatter(Cells.rho, p.pos, 1.0)
    box.scatter(Nodes.vel, p.pos, p.pos)
    box.sample(V.heat, p.pos)  # E: a mesh's field
    box.scatter(V.heat, p.pos, 1.0)  # E
    box.sample(Cells.rho, v.pos)  # E: a point in space
    box.scatter(Cells.rho, v.pos, 1.0)  # E
    box.scatter(Cells.rho, p.pos, p.pos)  # E: a vector for a number
    box.cell_at(v.pos)  # E
    box.weights(Nodes, v.pos)  # E
    box.corners(box.dual_at(p.pos))  # E


@kernel
def deposit(
    p: Row[particles.ParticlesN[grid.CellsN[D, Real], D, S]],
    box: grid.GridIn[D],
    mass: FieldOf[grid.CellsN[D, Real], S],
) -> None:
    assert_type(box.sample(mass, p.pos), S)
    box.scatter(mass, p.pos, 1.0)


def untyped(box: grid.Grid[Any, Any, Any], ours: Box, u: Field[Any, S], x: Vec[Any, Any]) -> S:
    box.scatter(V.heat, Vec3f(0), 1.0)
    ours.scatter(u, x, 1.0)
    return box.sample(u, x) if u else ours.sample(u, x)


Cs = TypeVar("Cs", bound=grid.Cells2[Any] | grid.Cells3[Any])
Vs = TypeVar("Vs", bound=grid.Vertices2[Any] | grid.Vertices3[Any])


def either(box: grid.Grid[Cs, Vs, Any], u: Field[Cs, S], x: Vec[Any, S]) -> tuple[Cs, S]:
    return box.cell_at(x), box.sample(u, x)


def grids(store: Store) -> None:
    box = grid.Grid(store, (Cells, Nodes, Duals), (4, 4))
    cloud = particles.Cloud(store, Dust, box, [])
    assert_type(cloud.particles, Set[Dust])
    deposit(cloud.particles, box, Cells.rho)
    deposit(cloud.particles, box, V.heat)  # E


AnyEdge: TypeAlias = tri.Edges[Relation]


@kernel
def lift(v: Row[tri.Vertices[AnyEdge, tri.Tris[Relation, AnyEdge], S]], u: FieldOf[V, S]) -> None:
    assert_type(v.pos[0], S)


@kernel
def press(f: Row[Rim]) -> None: ...


def as_released(mesh: tri.TriMesh[V, E, T], open_: tri.TriMesh[Any, Any, Any]) -> None:
    press(mesh.boundary_faces)


class CV(tet.Vertices["CE", "CT"]): ...


class CE(tet.Edges[CV]): ...


class CT(tet.Tets[CV, CE]): ...


class SV(embedded.Vertices["SE", "ST", CT, Float64]): ...


class SE(embedded.Edges[SV]): ...


class ST(embedded.Tris[SV, SE]): ...


def meshes(store: Store, graph: Graph) -> None:
    mesh = tri.load(store, (V, E, T, Rim), "a.obj")
    as_released(mesh, mesh)
    lift(mesh.vertices, V.heat)
    hit = tri.TriTree(mesh.tris).closest_point(Vec3d(0))
    assert_type(hit, tri.Hit[T, Float64])
    skin = embedded.load(store, (SV, SE, ST), tet.load(store, (CV, CE, CT), "a.msh"), "a.obj")
    skin.update()
    graph.call(skin.update)
    assert_type(skin.vertices[0].weights[0], Float64)
    assert_type(skin.vertices[0].tet.v[0].pos, Vec3f)
    embedded.load(store, (SV, SE, ST), mesh, "a.obj")  # E: no cage


class RV(remesh.Vertices["RE", "RT", Float64]): ...


class RE(remesh.Edges[RV]): ...


class RT(remesh.Tris[RV]): ...


@operation
def refine(e: Row[RE]) -> None:
    assert_type(e.split().pos, Vec3d)


def edits(mesh: remesh.EditableMesh[RV, RE, RT]) -> None:
    remesh.split.each(mesh.edges)
    remesh.flip(mesh.edges[0])
    remesh.collapse.each(mesh.tris)  # E


class HV(halfedge.Vertices["H"]): ...


class H(halfedge.HalfEdges[HV, "HF", "HF"]): ...


class HF(halfedge.Faces[H]): ...


class PV(polymesh.Vertices["PE", "PF", "PC"]): ...


class PE(polymesh.Edges[PV, "PF"]): ...


class PF(polymesh.Faces[PV, "PC", PE]): ...


class PC(polymesh.Cells[PV, PF]): ...


def keys_that_lead_astray(store: Store) -> None:
    halfedge.load(store, (HV, H, HF), "a.obj")  # E
    polymesh.load(store, (PV, PE, PF, PC), "a.msh")  # E


class Points(oriented.Vertices["Edges", Float64]): ...


class Flat(oriented.Vertices["Edges", Float32, Literal[2]]): ...


class Edges(oriented.Edges[Points, "Faces"]):
    flow: Field[Edges, Float64]


class Faces(oriented.Tris[Points, Edges]):
    curl: Field[Faces, Float64]


class Tets(oriented.Tets[Points, Edges, Faces]):
    div: Field[Tets, Float64]


class Mixed(oriented.Polygons[Points, Edges]): ...


class Bricks(oriented.Hexes[Points, Edges, Faces]): ...  # E: a hex has quads


@kernel
def signed(t: Row[Tets], m: Row[Mixed]) -> None:
    t.div = sum(sign * face.curl for face, sign in t.faces)
    for edge, sign in t.edges:
        assert_type(sign * edge.flow, Float64)
        assert_type(edge.sign_of(t.v[0]), Int8)
        edge.flow = sum(f.sign_of(edge) * f.curl for f in edge.faces)
    t.div = sum(sign * edge.curl for edge, sign in t.edges)  # E
    t.sign_of(t.e[0])  # E
    _ = t.f[4]  # E
    t.div = sum(sign * edge.flow for edge, sign in m.edges)  # E: it may be None


def solids(store: Store) -> None:
    assert_type(oriented.load(store, (Points, Edges, Faces), "a.obj").faces, Set[Faces])
    solid = oriented.load(store, (Points, Edges, Faces, Tets), "a.msh")
    assert_type(solid.groups["a"].cells, Set[Tets])
    oriented.load(store, (Points, Edges, Tets), "a.msh")  # E
