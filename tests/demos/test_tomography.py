import numpy as np
import pytest
from support.devices import COMPILED

pytestmark = pytest.mark.devices(*COMPILED)


@pytest.mark.long
def test_it_recovers_the_hidden_speeds(tmp_path, demo):
    out = tmp_path / "speeds.npz"
    assert demo("tomography", "--size", "32", "--iterations", "15", "--out", str(out)) == 0
    with np.load(out) as saved:
        speed, hidden, misfit = saved["speed"], saved["hidden"], saved["misfit"]
    assert np.linalg.norm(speed - hidden) < np.linalg.norm(1 - hidden) / 4
    assert misfit.min() < misfit[0] / 50


@pytest.mark.slow
@pytest.mark.devices("cpu")
@pytest.mark.parametrize("name", ["a.png", "a.vtu"])
def test_it_saves_the_smallest_grid(tmp_path, demo, name):
    assert demo("tomography", "--size", "16", "--out", str(tmp_path / name)) == 0
    assert (tmp_path / name).stat().st_size


@pytest.mark.devices("cpu")
def test_a_smaller_grid_is_refused(demo, capsys):
    assert demo("tomography", "--size", "15") == 1
    assert "16 or more" in capsys.readouterr().err
