"""Stencils as data."""

from __future__ import annotations

from support.chains import Nodes
from support.scalars import staged

from relalg import Field, Float32, Grid2, Int32, Vec2i, affine, locate
from relalg.staging.analysis.stencils import Affine, Follow


class Cells(Grid2):
    a: Field[Cells, Float32]
    b: Field[Cells, Float32]


def stencil(body, relation, name):
    found = [a.stencil for a in staged(body, relation).effects.accesses if a.target.name == name]
    return None if None in found else frozenset().union(*found)


def spelled(paths):
    return {tuple(str(s.column if isinstance(s, Follow) else s) for s in path) for path in paths}


def test_keys_and_queries():
    def body(v):
        v.out = (v.parent or v).weight + sum(link.head.weight for link in v.links)

    expected = {(), ("Nodes.parent",), ("inverse(Links.tail[0])", "Links.head")}
    assert spelled(stencil(body, Nodes, "Nodes.weight")) == expected


def test_offsets_and_affine_maps():
    def body(c):
        c.b = c(1, -2).a + affine(Cells, [[2, 0], [0, 2]], [1, 0], c).a

    assert stencil(body, Cells, "Cells.a") == {
        (Affine(Cells.__table__, ((1, 0), (0, 1)), (1, -2)),),
        (Affine(Cells.__table__, ((2, 0), (0, 2)), (1, 0)),),
    }


def test_a_long_range_of_offsets_is_known():
    def body(c):
        c.b = sum(c(i, 0).a for i in range(-10, 11))

    paths = stencil(body, Cells, "Cells.a")
    assert {path[0].offset if path else (0, 0) for path in paths} == {
        (i, 0) for i in range(-10, 11)
    }


def test_a_computed_key_is_unknown():
    def body(c):
        c.b = locate(Cells, Vec2i(Int32(c.b))).a

    assert stencil(body, Cells, "Cells.a") is None


def test_a_key_carried_round_a_loop_is_unknown():
    def body(v):
        at = v
        while at.parent is not None:
            at = at.parent
        v.out = at.weight

    assert stencil(body, Nodes, "Nodes.weight") is None
