"""Displays and pictures of a store that ranks share show what one process would."""

import re

import numpy as np
import pytest
from support.domains import grid_schema, hex_box, uniform_schema
from support.trusses import SCHEMA, Bars, Joints, step, truss

from relalg import Store, plot
from relalg.domains import grid, hexmesh


def lines_of(html):
    return re.findall("<tr>.*?</tr>", html)


@pytest.mark.ranks(1, 3)
def test_a_rank_shows_its_own_rows_by_itself(comm):
    store, oracle = truss(comm), truss()
    for unused in ("Not yet used: total</caption>", None):
        if comm.rank == comm.size - 1:
            assert store._repr_html_() == oracle._repr_html_()
            for relation in SCHEMA:
                ours = np.isin(oracle.all(relation).ids(), store.owned(relation).ids())
                expected = oracle.all(relation).where(ours)._repr_html_()
                assert lines_of(store.all(relation)._repr_html_()) == lines_of(expected)
            html = store.all(Joints)._repr_html_()
            assert unused in html if unused else "Not yet used" not in html
            assert ("that rank 2 owns" in html) == (comm.size == 3)
        step(store)
        step(oracle)
    assert "strain" in store.all(Bars)._repr_html_()


@pytest.mark.ranks(2)
def test_pictures(comm, tmp_path):
    pytest.importorskip("matplotlib")
    schema, lattice = uniform_schema("hexahedron"), grid_schema(2)
    for name, store in [("ranks", Store("python", comm=comm)), ("alone", Store("python"))]:
        mesh, box = (
            hexmesh.HexMesh(store, schema, *hex_box(2, 2, 1)),
            grid.Grid(store, lattice, (4, 3)),
        )
        store[schema[2].load], store[lattice[0].q] = range(4), np.arange(12).reshape(4, 3)
        plot.field(mesh, schema[2].load, out=tmp_path / f"{name}0.png")
        plot.field(box, lattice[0].q, out=tmp_path / f"{name}1.png")
        plot.schema(store, out=tmp_path / f"{name}2.png")
    for i in range(3):
        assert (tmp_path / f"ranks{i}.png").read_bytes() == (
            tmp_path / f"alone{i}.png"
        ).read_bytes()
