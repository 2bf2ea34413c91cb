import numpy as np
import pytest
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from relalg import Store, length
from relalg.demos import level_set

pytestmark = [pytest.mark.devices("cpu"), pytest.mark.slow]


def test_a_sphere_shrinks_at_the_rate_of_its_curvature_and_stays_closed(device):
    sphere = level_set.LevelSet(Store(device), lambda p: length(p) - 16, 16)
    cells = len(sphere.cells)
    for _ in range(60):
        sphere.advance()
    mesh, radius = sphere.surface(), np.sqrt(16**2 - 4 * 30)
    np.testing.assert_allclose(np.linalg.norm(mesh.points, axis=1), radius, atol=0.15)
    assert level_set.volume(mesh) == pytest.approx(4 / 3 * np.pi * radius**3, rel=0.03)
    quads = mesh.cells["quad"]
    edges = set(zip(quads.ravel(), np.roll(quads, 1, axis=1).ravel(), strict=True))
    assert edges == {(b, a) for a, b in edges}
    assert len(sphere.cells) < 0.7 * cells


def test_the_dumbbell_pinches_off(demo, tmp_path):
    pieces, out = [], tmp_path / "surface.npz"
    for steps in "0", "24":
        assert demo("level-set", "--radius", "12", "--steps", steps, "--out", str(out)) == 0
        with np.load(out) as saved:
            quads, count = saved["quad"], len(saved["points"])
        ends = quads.ravel(), np.roll(quads, 1, axis=1).ravel()
        pieces.append(connected_components(coo_array((ends[0] + 1, ends), (count, count)))[0])
    assert pieces == [1, 2]
