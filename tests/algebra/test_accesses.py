"""A kernel's reads and writes, against loops over rows and against what running it does."""

from __future__ import annotations

import itertools
import sys

import numpy as np
import pytest

import relalg as ra
from relalg import Field, Float32, Query, Relation, Row, Store, kernel
from relalg.algebra.sets import data_of


class Nodes(Relation):
    u: Field[Nodes, Float32]
    total: Field[Nodes, Float32]
    parent: Field[Nodes, Row[Nodes] | None]
    out: Query[Nodes, Links] = Query(lambda link: link.tail)


class Links(Relation):
    tail: Field[Links, Row[Nodes]]
    head: Field[Links, Row[Nodes]]


class Fine(ra.Grid2, periodic=(True, False)):
    u: Field[Fine, Float32]
    total: Field[Fine, Float32]
    twin: Field[Fine, Row[Fine]]


class Coarse(ra.Grid3, periodic=(False, False, True)):
    u: Field[Coarse, Float32]


@kernel
def gather(n: Row[Nodes], scale: float) -> None:
    total = Float32(0)
    for link in n.out:
        total += link.head.u
    if n.parent is not None:
        total += n.parent.u
    n.total = scale * total


@kernel
def scatter(link: Row[Links], field: Field[Nodes, Float32]) -> None:
    field[link.head] += link.tail.u


@kernel
def star(c: Row[Fine]) -> None:
    c.total = c(1, 0).u + c(-13, 2).u + c(0, -1).u + c(0, 3)(0, -3).u


@kernel
def long_loop(c: Row[Fine]) -> None:
    total = Float32(0)
    for i in range(-40, 40, 2):
        total += c(0, i).u
    c.total = total


@kernel
def across(c: Row[Fine]) -> None:
    c.total = ra.affine(Coarse, [[2, 0], [0, 0], [-1, 3]], [-1, 1, 0], c)(0, 1, -1).u


def held(m):
    return set(map(tuple, m.pairs().tolist()))


def network(device, count):
    store, rng = Store(device), np.random.default_rng(0)
    tails, heads = rng.integers(0, count, (2, 3 * count))
    parents = np.maximum(rng.integers(-count, count, count), -1)
    store.add(Nodes, count), store.add(Links, 3 * count)
    store[Links.tail], store[Links.head], store[Nodes.parent] = tails, heads, parents
    return store, tails.tolist(), heads.tolist(), parents.tolist()


@pytest.mark.slow
def test_keys_and_queries(device):
    store, tails, heads, parents = network(device, 20 if device == "python" else 40_000)
    nodes, links = store.all(Nodes), store.all(Links)
    gather(nodes, 1.0)
    is_renumbered = data_of(links).rows.order is not None
    assert is_renumbered == (device != "python")  # ids must hide that
    some = nodes.where(nodes.ids() % 3 == 0)
    near = set(zip(tails, heads, strict=True)) | {(n, p) for n, p in enumerate(parents) if p >= 0}
    assert held(gather.reads(some, Nodes.u)) == {(a, b) for a, b in near if a % 3 == 0}
    assert held(gather.reads(nodes, Links.head)) == {(n, e) for e, n in enumerate(tails)}
    assert gather.writes(some, Nodes.total, scale=2.0) == some.identity()
    assert not gather.writes(nodes, Nodes.u)
    assert not gather.reads(nodes, Nodes.total)
    assert held(store.map(Links.head)) == set(enumerate(heads))
    for ask in (scatter.reads, scatter.writes):
        assert held(ask(links, Nodes.total, Nodes.total)) == set(enumerate(heads))


def grids():
    store = Store("python")
    return store, store.add(Fine, (4, 5)), store.add(Coarse, (3, 2, 4))


def listed(symbolic, store, target):
    """An isl map's points, as pairs of ids."""
    import islpy

    points, shape = [], store[target].shape
    symbolic.wrap().foreach_point(points.append)
    at = [
        [p.get_coordinate_val(islpy.dim_type.set, i).to_python() for i in range(2 + len(shape))]
        for p in points
    ]
    ravel = np.ravel_multi_index
    return {(ravel(x[:2], store[Fine.u].shape), ravel(x[2:], shape)) for x in at}


@pytest.mark.sampled
@pytest.mark.parametrize(("k", "field"), [(star, Fine.u), (long_loop, Fine.u), (across, Coarse.u)])
def test_grid_reads_are_the_cells_that_change_the_result(k, field):
    store, cells, _ = grids()
    felt, shape = set(), store[field].shape
    for cell, spike in enumerate(np.eye(np.prod(shape))):
        store[field] = spike.reshape(shape)
        k(cells)
        felt |= {(c, cell) for c in np.flatnonzero(store[Fine.total])}
    assert held(k.reads(cells, field)) == felt
    assert listed(k.isl_reads(cells, field), store, field) == felt
    for seed, share in itertools.product(range(2), (0, 0.3, 0.8)):
        some = cells.where(np.random.default_rng(seed).random(20) < share)
        part = {(a, b) for a, b in felt if a in some.ids()}
        assert listed(k.isl_reads(some, field), store, field) == held(k.reads(some, field)) == part


def test_a_symbolic_map_lists_no_cells():
    import islpy

    cells = Store("python").add(Fine, (30_000, 30_000))
    own = islpy.Map("{ Fine[x, y] -> Fine[x, y] : 0 <= x, y < 30000 }")
    assert star.isl_writes(cells, Fine.total).is_equal(own)
    assert star.isl_writes(cells, Fine.u).is_empty()
    corner = islpy.Set("{ Fine[29999, 29999] }").apply(star.isl_reads(cells, Fine.u))
    wanted = "{ Fine[0, 29999]; Fine[29986, 29999]; Fine[29999, 29998]; Fine[29999, 29996] }"
    assert corner.is_equal(islpy.Set(wanted))


def test_a_boundary_makes_few_boxes_and_a_chessboard_too_many():
    store = Store("python")
    cells, (x, y) = store.add(Fine, (300, 300)), np.indices((300, 300))
    rim = cells.where((x % 299 == 0) | (y % 299 == 0))
    assert star.isl_writes(rim, Fine.total).domain().count_val().to_python() == 4 * 299
    with pytest.raises(ra.DataError, match="45,000 boxes"):
        star.isl_reads(cells.where((x + y) % 2 == 0), Fine.u)


def test_rows_that_are_not_known_are_never_guessed():
    @kernel
    def computed(c: Row[Fine]) -> None:
        c.total = c(ra.Int32(c.u), 0).u

    @kernel
    def wrapping(c: Row[Fine]) -> None:
        c.total = ra.locate(Fine, ra.index(c) * 2**30).u

    cells = grids()[1]
    for ask in (computed.reads, computed.isl_reads, wrapping.reads, wrapping.isl_reads):
        with pytest.raises(ra.StagingError, match="known only when"):
            ask(cells, Fine.u)
    assert computed.writes(cells, Fine.total) == cells.identity()
    with pytest.raises(ra.StagingError, match=r"reads Links\.tail on every row"):
        gather.reads(network("python", 3)[0].all(Nodes), Links.tail)


def test_what_has_no_symbolic_map(monkeypatch):
    @kernel
    def keyed(c: Row[Fine]) -> None:
        c.total = c.twin.u

    cells = grids()[1]
    with pytest.raises(ra.SchemaError, match=r"the key Fine\.twin"):
        keyed.isl_reads(cells, Fine.u)
    with pytest.raises(ra.SchemaError, match="Nodes is none"):
        gather.isl_reads(network("python", 3)[0].all(Nodes), Nodes.u)
    with pytest.raises(ra.SchemaError, match="needs a field"):
        star.reads(cells, Fine)
    monkeypatch.setitem(sys.modules, "islpy", None)
    with pytest.raises(ImportError, match=r"relalg-sim\[isl\]"):
        star.isl_reads(cells, Fine.u)
