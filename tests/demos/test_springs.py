import itertools

import numpy as np
import pytest
from support.devices import COMPILED

from relalg import Store, io
from relalg.cli.commands import main
from relalg.demos import springs
from relalg.demos.beam import beam

pytestmark = pytest.mark.devices(*COMPILED)


def reference(points, tets, steps):
    """Positions, velocities and the two energies, in double precision and the mesh's own units."""
    pairs = np.sort(tets)[:, list(itertools.combinations(range(4), 2))].reshape(-1, 2)
    a, b = np.divmod(np.unique(pairs[:, 0] * len(points) + pairs[:, 1]), len(points))
    rest = np.linalg.norm(points[b] - points[a], axis=1)
    dt = 0.5 / np.sqrt(2 * np.bincount(np.r_[a, b]).max())

    def forces(x):
        d = x[b] - x[a]
        pulls = (1 - rest / np.linalg.norm(d, axis=1)) * d.T
        return np.transpose([np.bincount(a, f, len(x)) - np.bincount(b, f, len(x)) for f in pulls])

    centre = points.mean(axis=0)
    x, v = centre + (points - centre) * [1.1, 1, 1], np.zeros_like(points)
    f = forces(x)
    for _ in range(steps):
        x = x + dt * v + dt * dt / 2 * f
        f, before = forces(x), f
        v = v + dt / 2 * (f + before)
    extension = np.linalg.norm(x[b] - x[a], axis=1) - rest
    return x, v, np.array([np.sum(v**2), np.sum(extension**2)]) / 2


def medit(file, points, tets):
    lines = ["MeshVersionFormatted 2", "Dimension 3", f"Vertices {len(points)}"]
    lines += [f"{x!r} {y!r} {z!r} 0" for x, y, z in np.asarray(points, float).tolist()]
    lines += [f"Tetrahedra {len(tets)}", *(" ".join(map(str, [*tet + 1, 0])) for tet in tets)]
    file.write_text("\n".join([*lines, "End"]))
    return str(file)


def assert_agrees(arguments, points, tets, steps, tmp_path, capsys):
    out = tmp_path / "state.npz"
    assert main(["demo", "springs", *arguments, "--steps", str(steps), "--out", str(out)]) == 0
    pos, vel, energies = reference(points, tets, steps)
    size = np.ptp(points, axis=0).max()
    with np.load(out) as state:
        assert np.array_equal(state["tets"], tets)
        np.testing.assert_allclose(state["pos"], pos, rtol=0, atol=2e-6 * size)
        np.testing.assert_allclose(state["vel"], vel, rtol=0, atol=2e-6 * size)
    assert np.abs(vel).max() > 1e-3 * size
    last = next(line for line in capsys.readouterr().out.splitlines() if " 100% " in line)
    assert list(map(float, last.split()[2:4])) == pytest.approx(energies / size**2, rel=1e-4)


def test_it_agrees_with_numpy_on_a_real_mesh(meshes, tmp_path, capsys, device):
    file = meshes / "cube_cylinder.mesh"
    mesh = io.read(file)
    arguments = [str(file), "--device", device, *(["--threads", "3"] if device == "cpu" else [])]
    assert_agrees(arguments, mesh.points, mesh.cells["tetra"], 40, tmp_path, capsys)


def test_it_agrees_with_numpy_on_its_own_mesh(tmp_path, capsys, device):
    assert_agrees(["--device", device], *beam(), 40, tmp_path, capsys)


def test_it_agrees_with_numpy_on_the_interpreter(tmp_path, capsys):
    points, tets = beam(2, 1, 1)
    arguments = [medit(tmp_path / "small.mesh", points, tets), "--device", "python"]
    assert_agrees(arguments, points, tets, 7, tmp_path, capsys)


def test_the_beam_is_filled_by_positive_tets():
    points, tets = beam(3, 2, 4)
    assert np.linalg.det(points[tets[:, 1:]] - points[tets[:, :1]]) == pytest.approx([1] * 144)
    assert len(np.unique(np.sort(tets), axis=0)) == 144


def awkward_meshes():
    points, tets = beam(3, 2, 2)
    yield pytest.param(points * 1e30, tets, id="huge")
    yield pytest.param(points * 1e-30, tets, id="tiny")
    yield pytest.param(points**6, tets, id="graded")
    yield pytest.param(points * [1, 1, 0], tets, id="coincident")
    yield pytest.param(points * 0, tets, id="one place")
    cloud = np.random.default_rng(0).normal(size=(901, 3))
    yield pytest.param(cloud, np.insert(np.arange(900).reshape(-1, 3), 0, 900, 1), id="hub")


@pytest.mark.parametrize(("points", "tets"), list(awkward_meshes()))
def test_it_keeps_its_energy_on_any_mesh(points, tets, tmp_path, device):
    body = springs.Body(Store(device), medit(tmp_path / "awkward.mesh", points, tets))
    start = sum(body.energy())
    for _ in range(3000):
        body.step()
    assert sum(body.energy()) == pytest.approx(start, rel=0.05)
    assert np.isfinite(body.state()["pos"]).all()
