import numpy as np
import pytest

from relalg import Store, io
from relalg.demos import drape
from relalg.demos.drape import DRAG, RADIUS, Knots


@pytest.mark.slow("python")
def test_until_it_lands_the_cloth_falls_freely(device):
    store = Store(device)
    drape.build(store, 3).run()
    speed = 9.81 / DRAG * (1 - np.exp(-DRAG / 60))
    assert store[Knots.vel] == pytest.approx(np.tile([0, 0, -speed], (9, 1)), abs=0.01)


@pytest.mark.devices("cpu")
def test_the_command_hangs_the_cloth_on_the_ball_and_hardly_stretches_it(tmp_path, demo):
    assert not demo("drape", "--size", "20", "--out", str(tmp_path / "a.vtu"))
    mesh = io.read(tmp_path / "a.vtu")
    assert np.linalg.norm(mesh.points, axis=1).min() == pytest.approx(RADIUS, abs=1e-4)
    assert mesh.points[:, 2].max() == pytest.approx(RADIUS, abs=0.005)
    assert mesh.points[:, 2].min() < -0.2
    corners = mesh.points[mesh.cells["quad"]]
    sides = np.linalg.norm(corners - np.roll(corners, 1, axis=1), axis=2)
    assert sides == pytest.approx(1 / 21, rel=0.01)
