"""Two meshes in one store. Checkers, and the library as it runs, reject the marked lines alone."""

from __future__ import annotations

from typing import Any, assert_type

from programs.springs import Edges, Tets, Vertices, gather_forces
from programs.tracers import Cells

from relalg import Float32, Float64, Map, Pair, Row, Set, Store, fields_of, kernel
from relalg.domains import tetmesh


class Nodes(tetmesh.Vertices["Bars", "Solids", Float64]): ...


class Bars(tetmesh.Edges[Nodes]): ...


class Solids(tetmesh.Tets[Nodes, Bars]): ...


@kernel
def lift(v: Row[tetmesh.Vertices[Any, Any, Float32]]) -> None:
    v.pos.z += 1


def count(m: Map[tetmesh.Edges[Any], tetmesh.Vertices[Any, Any, Any]]) -> int:
    return len(m)


def algebra(store: Store) -> None:
    vs, es, nodes, cells = store.all(Vertices), store.all(Edges), store.all(Nodes), store.all(Cells)
    head, corners, ends = store.map(Edges.head), store.map(Tets.v), store.map(Bars.head)
    assert_type(head, Map[Edges, Vertices])
    assert_type(corners, Map[Tets, Vertices])
    assert_type(store.map(Tets.e), Map[Tets, Edges])
    assert_type(Map.from_pairs(vs, nodes, [(0, 1)]), Map[Vertices, Nodes])
    assert_type(fields_of(Edges)["head"].relation, type[Edges])

    # Maps that meet, and maps that do not.
    near = corners.reverse().apply_range(corners) - vs.identity()
    assert_type(near, Map[Vertices, Vertices])
    assert_type(es.apply(head).grow(near, 2), Set[Vertices])
    assert_type(head.apply_domain(store.map(Edges.tail)), Map[Vertices, Vertices])
    assert_type(cells.grow([(1, 0)]).shift((0, 1)), Map[Cells, Cells])
    _ = head.apply_range(corners)  # E
    _ = head.apply_domain(corners)  # E
    _ = corners & head  # E
    _ = es.grow(head)  # E
    _ = vs.shift((1, 0))  # E

    # One mesh for the other.
    _ = vs | nodes  # E
    _ = head | ends  # E
    _ = es.apply(ends)  # E
    _ = nodes.grow(near)  # E
    _ = head.intersect_range(nodes)  # E
    _ = head.apply_range(ends.reverse())  # E
    _ = head.domain_product(ends)  # E
    _ = store.tabulate(near, Bars.tail, Bars.head)  # E
    gather_forces(nodes)  # E
    _ = gather_forces.reads(nodes, Vertices.pos)  # E

    # Retagging crosses over, and a subclass stands in for its base.
    assert_type(vs.retag(Nodes) | nodes, Set[Nodes])
    assert_type(head.retag_range(Nodes).apply_range(ends.reverse()), Map[Edges, Bars])
    assert_type(head.retag_domain(Bars), Map[Bars, Vertices])
    _ = count(head) + count(ends)

    # Pairs.
    both = corners.range_product(store.map(Tets.e))
    assert_type(both, Map[Tets, Pair[Vertices, Edges]])
    assert_type(both.range_factor_domain(), Map[Tets, Vertices])
    assert_type(both.range_factor_range(), Map[Tets, Edges])
    assert_type(both.uncurry().domain_factor_domain(), Map[Tets, Edges])
    assert_type(both.uncurry().domain_factor_range(), Map[Vertices, Edges])
    assert_type(both.uncurry().curry(), Map[Tets, Pair[Vertices, Edges]])
    assert_type(both.range()[0].second, Edges)
    assert_type(head.product(ends), Map[Pair[Edges, Bars], Pair[Vertices, Nodes]])
    assert_type(vs.product(nodes).unwrap(), Map[Vertices, Nodes])
    _ = both.intersect_range(head.reverse().wrap())
    _ = both.intersect_range(head.wrap())  # E
    _ = both.domain_factor_domain()  # E
    _ = head.range_factor_range()  # E
    _ = vs.unwrap()  # E

    # What a kernel touches.
    assert_type(gather_forces.reads(vs, Edges.rest), Map[Vertices, Edges])
    assert_type(lift.writes(vs, Vertices.pos).retag_domain(Vertices), Map[Vertices, Vertices])
    _ = gather_forces.reads(vs, Edges.rest).intersect_range(vs)  # E
