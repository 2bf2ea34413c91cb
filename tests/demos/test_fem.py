import math

import numpy as np
import pytest
from support.devices import COMPILED, waiting_store

from relalg import KernelError
from relalg.demos import fem_solid
from relalg.demos.beam import beam
from relalg.demos.fem_materials import MATERIALS
from relalg.demos.fem_solid import SCHEMA, Solid, Vertices
from relalg.domains import tetmesh

pytestmark = pytest.mark.devices(*COMPILED)

YOUNG, MU, LAM = 26000, 10000, 15000  # Poisson's ratio is 0.3
POINTS, TETS = beam(1, 5, 1)
POINTS = 0.02 * POINTS
TETS[::2] = TETS[::2, [1, 0, 2, 3]]  # either orientation will do
ROOT = POINTS[:, 1] == 0
SIDES = POINTS[TETS[:, 1:]] - POINTS[TETS[:, :1]]
VOLUMES = np.abs(np.linalg.det(SIDES)) / 6
MASSES = np.bincount(TETS.ravel(), np.repeat(1000 * VOLUMES / 4, 4))[:, None]


def bar(device, name, clamped=ROOT, points=POINTS):
    store = waiting_store(device)
    mesh = tetmesh.TetMesh(store, SCHEMA, points, TETS, self_loops=True)
    return store, Solid(store, mesh.vertices.where(clamped), MATERIALS[name](YOUNG, 0.3))


def energy(name, x):
    f = np.linalg.solve(SIDES, x[TETS[:, 1:]] - x[TETS[:, :1]])  # transposed
    if name == "stvk":
        e = (f @ f.transpose(0, 2, 1) - np.eye(3)) / 2
        return VOLUMES @ (MU * (e**2).sum((1, 2)) + LAM / 2 * np.einsum("tii->t", e) ** 2)
    j = np.log(np.linalg.det(f))
    return VOLUMES @ (MU / 2 * ((f**2).sum((1, 2)) - 3) - MU * j + LAM / 2 * j**2)


def accelerations(name, shift):
    """From the energy alone, differentiated by a complex step."""
    probes = 1e-30j * np.eye(shift.size).reshape(-1, *shift.shape)
    slope = [energy(name, POINTS + shift + probe).imag / 1e-30 for probe in probes]
    return [0, 0, -9.81] - np.reshape(slope, shift.shape) / MASSES


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "mode", "error"),
    [("stvk", "--linear", 1e-9), ("neo-hookean", "--linear", 1e-9), ("stvk", "--static", 1e-5)],
)
def test_the_cantilever_matches_other_programs(meshes, capsys, name, mode, error, demo):
    flags = ["--mesh", str(meshes / "bar2k.node"), "--young", "1e9", "--material", name, mode]
    assert not demo("fem", *flags)
    assert float(capsys.readouterr().out.split()[-2]) == pytest.approx(2.898002570e-6, error, 0)


@pytest.mark.slow
@pytest.mark.parametrize("name", MATERIALS)
def test_large_motions_obey_backward_euler_and_end_in_equilibrium(name, device):
    store, solid = bar(device, name)
    for _ in range(3):
        shift, vel = store[Vertices.shift], store[Vertices.vel]
        solid.step(0.05)
        assert store[Vertices.shift] == pytest.approx(shift + 0.05 * store[Vertices.vel])
        expected = vel + 0.05 * accelerations(name, store[Vertices.shift])
        assert store[Vertices.vel][~ROOT] == pytest.approx(expected[~ROOT], abs=1e-9)
    solid.step(math.inf)
    shift = store[Vertices.shift]
    assert shift[:, 2].min() < -0.025
    assert not shift[ROOT].any()
    assert np.abs(accelerations(name, shift)[~ROOT]).max() < 1e-8

    # Only the exact derivative of the forces squares the error.
    store[Vertices.shift] = shift * (1 + 1e-6)
    solid.newton.run()
    assert store[fem_solid.largest_correction] > 1e-8
    assert np.abs(store[Vertices.shift] - shift).max() < 1e-12


@pytest.mark.slow
def test_a_free_body_falls_and_an_unused_point_stays(device):
    points = np.vstack([POINTS, [1, 1, 1]])
    store, solid = bar(device, "stvk", np.zeros(len(points), bool), points)
    for _ in range(4):
        solid.step(0.01)
    assert np.abs(store[Vertices.vel][:-1] - [0, 0, -9.81 * 0.04]).max() < 1e-9
    assert not store[Vertices.shift][-1].any()


def test_flat_and_inverted_tets_are_errors(device):
    with pytest.raises(KernelError, match="flat"):
        bar(device, "stvk", points=POINTS * [1, 1, 0])
    store, solid = bar(device, "stvk")
    store[Vertices.shift] = POINTS * [0, -2, 0]
    with pytest.raises(KernelError, match="inside out"):
        solid.step(0.01)


@pytest.mark.slow
def test_a_clamp_that_cannot_hold_is_refused(tmp_path, capsys, demo):
    (tmp_path / "one.node").write_text("4 3 0 0\n0 0 0 0\n1 1 1 0\n2 0 1 1\n3 0 2 0\n")
    (tmp_path / "one.ele").write_text("1 4 0\n0 0 1 2 3\n")
    command = ["fem", "--mesh", str(tmp_path / "one.node"), "--linear"]
    assert demo(*command) == 1
    assert "--clamp" in capsys.readouterr().err
    assert not demo(*command, "--clamp", "0.5")
