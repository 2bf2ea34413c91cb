from __future__ import annotations

from pathlib import Path

import numpy as np
import pytest
import relalg_networks as networks

from relalg import DataError, Field, Float64, Store, io


class Towns(networks.Nodes["Rivers", Float64]):
    gain: Field[Towns, Float64]


class Rivers(networks.Links[Towns]):
    flow: Field[Rivers, Float64]


SCHEMA = (Towns, Rivers)
POINTS, ENDS = np.arange(15.0).reshape(5, 3), [[0, 2], [1, 2], [2, 3]]


@pytest.mark.parametrize("device", ["python", "cpu"])
def test_two_rivers_meet(device: str) -> None:
    store = Store(device)
    network = networks.Network(store, SCHEMA, POINTS, ENDS)
    store[Rivers.flow] = [1, 2, 2.5]
    network.balance(Rivers.flow, Towns.gain)
    assert store[Towns.gain].tolist() == [-1, -2, 0.5, 2.5, 0]
    assert network.outlets.ids().tolist() == [3]
    spring = network.nodes.where(lambda town: town.pos.x == 3)
    assert network.downstream(spring).ids().tolist() == [1, 2, 3]


@pytest.mark.parametrize("ends", [[[0, 5]], [[0, -1]], [[0, 0.5]], [0, 1]])
def test_bad_ends_leave_the_store_unchanged(ends: list[float]) -> None:
    store = Store()
    with pytest.raises(DataError):
        networks.Network(store, SCHEMA, POINTS, ends)
    assert Towns not in store


def test_files(tmp_path: Path) -> None:
    (tmp_path / "in.mesh").write_text(
        "MeshVersionFormatted 1\nDimension 2\nVertices 3\n0 0 0\n1 0 0\n1 1 0\n"
        "Edges 2\n1 2 4\n2 3 7\nEnd\n"
    )
    store = Store()
    network = networks.load(store, SCHEMA, tmp_path / "in.mesh")
    assert network.groups["7"].ids().tolist() == [1]
    store[Rivers.flow] = [3, 4]
    network.write(tmp_path / "out.vtu")
    assert io.read(tmp_path / "out.vtu").cell_data["flow"]["line"].tolist() == [3, 4]
