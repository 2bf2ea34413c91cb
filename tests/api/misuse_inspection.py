"""A generic kernel is inspected as it is launched. Checkers reject the marked lines alone."""

from typing import assert_type

from misuse_generic import Edge, Flat, FlatEdges, Mesh, Vert, meet, plain, shrink, smooth, weigh

from relalg import Map


def inspections(mesh: Mesh[Flat, FlatEdges]) -> None:
    verts, edges, heat, flow = mesh.verts, mesh.edges, Flat.heat, FlatEdges.flow
    assert_type(plain.reads(verts, heat), Map[Flat, Flat])
    _reads: Map[Edge, Flat] = weigh.reads(edges, heat, heat, flow)
    _writes: Map[Vert, Flat] = shrink.writes(verts, Flat.pos)
    _swept: Map[Vert, Flat] = smooth.reads(verts, heat, heat)
    _wrong: Map[Vert, FlatEdges] = shrink.writes(verts, heat)  # E
    plain.reads(edges, heat)  # E
    shrink.reads(edges, Flat.pos)  # E
    shrink.writes(edges, Flat.pos)  # E
    shrink.isl_reads(verts, Flat.pos)
    shrink.isl_writes(verts, Flat.pos)
    shrink.isl_reads(edges, Flat.pos)  # E
    smooth.order(verts, heat)
    smooth.explain(verts, heat)
    smooth.order(edges, heat)  # E
    meet.explain(verts, edges, 1, code="ir")
    meet.explain(edges, verts, 1)  # E
