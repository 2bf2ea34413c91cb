from __future__ import annotations

from pathlib import Path
from typing import Literal

import numpy as np
import pytest
import relalg_networks as networks

from relalg import DataError, Field, Float64, Store, Vec2f, Vec3d, io


class Towns(networks.Nodes["Rivers", Literal[3], Float64]):
    gain: Field[Towns, Float64]


class Rivers(networks.Links[Towns]):
    flow: Field[Rivers, Float64]
    heading: Field[Rivers, Vec3d]


class Joints(networks.Nodes["Rods", Literal[2]]):
    force: Field[Joints, Vec2f]


class Rods(networks.Links[Joints]):
    heading: Field[Rods, Vec2f]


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


@pytest.mark.parametrize("device", ["python", "cpu"])
def test_each_network_has_its_own_dimension_and_precision(device: str) -> None:
    store = Store(device)
    rivers = networks.Network(store, SCHEMA, POINTS, ENDS)
    truss = networks.Network(store, (Joints, Rods), [[0, 0], [3, 4], [3, 4]], [[0, 1], [1, 2]])
    rivers.directions(Rivers.heading)
    truss.directions(Rods.heading)
    truss.balance(Rods.heading, Joints.force)
    np.testing.assert_allclose(store[Rivers.heading], 3**-0.5, rtol=1e-14)
    forces = [[-0.6, -0.8], [0.6, 0.8], [0.0, 0.0]]
    np.testing.assert_allclose(store[Joints.force], forces, rtol=1e-6)


def mistakes(rivers: networks.Network[Towns, Rivers]) -> None:
    """`mypy --strict` reports an ignore that is not needed, so it must refuse each of these."""
    rivers.balance(Towns.gain, Rivers.flow)  # type: ignore[arg-type]
    rivers.directions(Rods.heading)  # type: ignore[arg-type]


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


def test_a_plane_network_takes_only_points_in_its_plane(tmp_path: Path) -> None:
    networks.Network(Store(), SCHEMA, POINTS, ENDS).write(tmp_path / "solid.vtu")
    with pytest.raises(DataError, match="2 dimensions"):
        networks.load(Store(), (Joints, Rods), tmp_path / "solid.vtu")
    networks.Network(Store(), (Joints, Rods), POINTS[:, :2], ENDS).write(tmp_path / "flat.vtu")
    store = Store()
    networks.load(store, (Joints, Rods), tmp_path / "flat.vtu")
    assert store[Joints.pos].tolist() == POINTS[:, :2].tolist()
