import meshio
import numpy as np
import pytest
from scipy.spatial import ConvexHull, Delaunay
from support.devices import COMPILED, DEVICES

from relalg import Store
from relalg.cli.commands import main
from relalg.demos import heat

pytestmark = pytest.mark.devices(*COMPILED)


def conducted(device, points, tris, start, time, steps):
    store = Store(device)
    conductor = heat.Conductor(store, (points, tris), time / steps)
    store[heat.Vertices.temperature] = start
    for _ in range(steps):
        conductor.step.run()
    return store[heat.Vertices.temperature]


def test_a_spherical_harmonic_decays_at_its_rate(device):
    errors = []
    for n in (400, 1600):
        z, angle = 1 - (2 * np.arange(n) + 1) / n, np.arange(n) * np.pi * (3 - 5**0.5)
        points = np.column_stack([*np.sqrt(1 - z * z) * [np.cos(angle), np.sin(angle)], z])
        start = points[:, 0] * z  # of degree 2, so the rate is 2 * 3
        end = conducted(device, points, ConvexHull(points).simplices, start, 0.1, n // 8)
        errors.append(np.linalg.norm(end / np.exp(-0.6) - start) / np.linalg.norm(start))
    assert errors[1] < errors[0] / 2.5 < 0.01


def test_borders_are_insulated(device):
    flat = np.indices((21, 5)).reshape(2, -1).T / 20
    start = np.cos(np.pi * flat[:, 0])
    end = conducted(
        device, np.pad(flat, ((0, 0), (0, 1))), Delaunay(flat).simplices, start, 0.05, 100
    )
    np.testing.assert_allclose(end, start * np.exp(-0.05 * np.pi**2), atol=0.01)


@pytest.mark.devices(*DEVICES)
def test_stray_points_and_flat_triangles_do_no_harm(device):
    points = np.array([[0, 0, 0], [1, 0, 0], [0, 1, 0], [2, 0, 0], [5, 5, 5.0]])
    end = conducted(device, points, np.array([[0, 1, 2], [0, 1, 3]]), [3, 0, 0, 7, 8], 1e4, 2)
    np.testing.assert_allclose(end, [1, 1, 1, 7, 8], atol=1e-6)


@pytest.mark.sampled
@pytest.mark.parametrize("name", [None, "quadknot.obj", "square_triquad.mesh"])
def test_the_demo_spreads_heat_and_keeps_it(request, tmp_path, name, demo):
    mesh = [str(request.getfixturevalue("meshes") / name)] if name else []
    totals, peaks = [], []
    for steps in ("0", "5"):
        out = tmp_path / "heat.npz"
        assert demo("heat", *mesh, "--steps", steps, "--out", str(out)) == 0
        with np.load(out) as saved:
            a, b, c = saved["points"][saved["triangle"].T]
            corners = saved["temperature"][saved["triangle"]]
        totals.append(np.linalg.norm(np.cross(b - a, c - a), axis=1) @ corners.mean(axis=1))
        peaks.append(corners.max())
    assert totals[1] == pytest.approx(totals[0], rel=1e-7)
    assert 0 < peaks[1] < peaks[0] == 1


def test_it_writes_for_paraview(tmp_path, demo):
    assert demo("heat", "--steps", "0", "--out", str(tmp_path / "a.vtu")) == 0
    assert set(meshio.read(tmp_path / "a.vtu").point_data["temperature"]) == {0, 1}


def test_a_volume_is_refused(meshes, capsys):
    assert main(["demo", "heat", str(meshes / "bar2k.node")]) == 1
    assert "is no surface: its cells are tetra" in capsys.readouterr().err
