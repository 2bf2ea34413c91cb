import numpy as np
import pytest
from support.devices import COMPILED

from relalg import Store, gradient
from relalg.demos import walker


@pytest.mark.devices("cpu")
@pytest.mark.parametrize("target", [0.3, pytest.param(-0.3, marks=pytest.mark.slow)])
def test_it_learns_to_reach_the_target(tmp_path, demo, target):
    out = tmp_path / "walk.npz"
    assert demo("walker", f"--target={target}", "--time", "1.5", "--out", str(out)) == 0
    with np.load(out) as saved:
        assert saved["distance"][0] > 0.25
        assert saved["points"][:, 0].mean() == pytest.approx(target, abs=0.02)
        assert saved["points"][:, 1].min() > -0.1
        assert abs(saved["muscle"]).max() <= walker.STRONGEST


@pytest.mark.slow
@pytest.mark.devices(*COMPILED)
def test_its_gradient_agrees_with_differences(device):
    store = Store(device)
    d = gradient(store, walker.walk(store, 0.04, 1.0), walker.miss, [walker.Tris.muscle])
    store[walker.Tris.muscle] = np.random.default_rng(0).uniform(-0.1, 0.1, (64, 2))
    d.check()
    d.run()
    assert store[d[walker.Tris.muscle]].any()


@pytest.mark.slow
@pytest.mark.devices("cpu")
@pytest.mark.parametrize("name", ["a.png", "a.vtu"])
def test_it_saves_a_short_walk(tmp_path, demo, name):
    assert demo("walker", "--time", "0.01", "--out", str(tmp_path / name)) == 0
    assert (tmp_path / name).stat().st_size
