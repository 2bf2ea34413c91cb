"""The Enright test, against its known paths and volume."""

import numpy as np
import pytest
from support.devices import COMPILED
from support.surfaces import area, topology, volume

from relalg import Store
from relalg.cli.commands import main
from relalg.demos import enright
from relalg.demos.enright import Edges, Tris, Vertices
from relalg.domains import remesh

PATHS = {
    (0.35, 0.35, 0.35): (0.749874013, 0.498181426, 0.498181426),
    (0.50, 0.35, 0.35): (0.708047588, 0.499063200, 0.499063200),
    (0.20, 0.35, 0.35): (0.845130708, 0.485810677, 0.485810677),
    (0.35, 0.50, 0.35): (0.350994433, 0.487326423, 0.349505651),
}


def test_points_reach_their_known_places_at_half_time(device):
    store = Store(device)
    mesh = remesh.EditableMesh(store, (Vertices, Edges, Tris), list(PATHS), [[0, 1, 3]])
    for step in range(150):
        enright.advect(mesh.vertices, step / 100, 0.01)
    # A GPU's sine may be off by 2 ** -11.
    error = 1e-3 if device == "wgpu" else 1e-5
    assert store[Vertices.pos] == pytest.approx(np.array(list(PATHS.values())), abs=error)


@pytest.mark.slow
def test_the_sphere_stays_a_closed_manifold_and_its_volume_returns():
    store = Store()
    drop, sizes = enright.Drop(store, 0.025), []
    start = volume(store[Vertices.pos], store[Tris.v])
    assert start == pytest.approx(0.0045 * np.pi, rel=0.01)
    for _ in range(60):
        drop.step(0.05)
        points, tris = store[Vertices.pos], store[Tris.v]
        euler, border = topology(tris)
        assert (euler, len(border), len(points)) == (2, 0, len(np.unique(tris)))
        assert volume(points, tris) == pytest.approx(start, rel=0.02)
        sizes.append((len(tris), area(points, tris)))
    first, middle, last = np.array(sizes)[[0, 29, -1]]
    assert (middle > 3 * first).all()
    assert last[0] < middle[0] / 2
    assert drop.edits.min() > 1000
    assert np.linalg.norm(points - 0.35, axis=1) == pytest.approx(0.15, abs=0.01)


@pytest.mark.slow
@pytest.mark.devices(*COMPILED)
def test_the_command_saves_the_surface_that_it_reports(demo, tmp_path, capsys):
    out = tmp_path / "drop.npz"
    assert not demo("enright", "--edge", "0.06", "--steps", "20", "--out", str(out))
    lines = capsys.readouterr().out.splitlines()
    rows = [line.replace(",", "").split() for line in lines if line.startswith("    ")]
    with np.load(out) as saved:
        points, tris = saved["points"], saved["triangle"]
    assert topology(tris)[0] == 2
    last = [20, 3, len(tris), area(points, tris), volume(points, tris)]
    assert list(map(float, rows[-1])) == pytest.approx(last, abs=1e-5)
    assert last[-1] == pytest.approx(float(rows[1][-1]), rel=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["drop.png", "drop.vtu"])
def test_it_writes_pictures_and_meshes(tmp_path, name):
    out = tmp_path / name
    assert not main(["demo", "enright", "--edge", "0.1", "--steps", "10", "--out", str(out)])
    assert out.stat().st_size > 1000
