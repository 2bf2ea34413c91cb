import numpy as np
import pytest
from support.devices import COMPILED, DEVICES

from relalg import Store
from relalg.demos import surfaces
from relalg.demos.skinning import Rig, Vertices, Weights

pytestmark = pytest.mark.devices(*COMPILED)


@pytest.mark.devices(*DEVICES)
def test_it_agrees_with_a_chain_of_matrices(device):
    store, (points, tris) = Store(device), surfaces.arm(9, 4)
    Rig(store, (points, tris), 4).curl(120, 60)
    (cb, ct), (sb, st) = np.cos(np.radians([40, 20])), np.sin(np.radians([40, 20]))
    turn = np.array([[cb, 0, -sb], [0, 1, 0], [sb, 0, cb]]) @ [[1, 0, 0], [0, ct, -st], [0, st, ct]]
    motions = [np.eye(4)]
    for joint in np.outer([0.25, 0.5, 0.75], [1, 0, 0]):
        local = np.eye(4)
        local[:3, :3], local[:3, 3] = turn, joint - turn @ joint
        motions.append(motions[-1] @ local)
    shares = np.zeros((len(points), 4))
    shares[store[Weights.vertex], store[Weights.bone]] = store[Weights.share]
    expected = np.einsum("vb,bij,vj->vi", shares, motions, np.c_[points, np.ones(len(points))])
    np.testing.assert_allclose(expected[:, 3], 1, atol=1e-6)
    np.testing.assert_allclose(store[Vertices.pos], expected[:, :3], atol=1e-6)


def test_three_right_angles_close_a_square(tmp_path, demo):
    out = tmp_path / "a.npz"
    assert demo("skinning", "--bones", "4", "--bend", "270", "--out", str(out)) == 0
    with np.load(out) as saved:
        square = np.array([[0, 0, 0], [1, 0, 0], [1, 0, 1], [0, 0, 1], [0, 0, 0]]) / 4
        np.testing.assert_allclose(saved["joints"], square, atol=1e-6)
        tip = saved["points"][-24:]  # a ring that follows the last bone alone
    np.testing.assert_allclose(np.linalg.norm(tip, axis=1), 0.03, atol=1e-6)
    np.testing.assert_allclose(tip[:, 2], 0, atol=1e-6)


@pytest.mark.parametrize("flags", [["--bend", "0"], ["--bones", "1"]])
def test_a_real_mesh_stays_at_rest_unless_a_joint_turns(meshes, tmp_path, flags, demo):
    out = tmp_path / "a.npz"
    assert demo("skinning", str(meshes / "spot.obj"), *flags, "--out", str(out)) == 0
    with np.load(out) as saved:
        assert np.abs(saved["displacement"]).max() < 1e-6


@pytest.mark.slow
def test_it_draws(tmp_path, demo):
    assert demo("skinning", "--out", str(tmp_path / "a.PNG")) == 0
    assert (tmp_path / "a.PNG").read_bytes().startswith(b"\x89PNG")
