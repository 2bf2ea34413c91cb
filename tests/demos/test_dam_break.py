import numpy as np
import pytest
from support.devices import COMPILED

from relalg import Store
from relalg.cli import main
from relalg.demos.dam_break import GRAVITY, HEIGHT, SOUND, TANK, Drops, Tank


@pytest.mark.devices(*COMPILED)
def test_the_pressure_of_still_water_holds_up_its_inside(device):
    store = Store(device)
    tank = Tank(store, 12)
    pos = store[Drops.pos]
    store[Drops.density] = 1 + GRAVITY * np.maximum(HEIGHT - pos[:, 1], 0) / SOUND**2
    tank.step.run()
    is_inside = (pos > 0).all(axis=1) & (pos < [0.75, 1.75]).all(axis=1)
    assert abs(store[Drops.acc][is_inside]).max() < 0.03 * GRAVITY  # the lattice is coarse


@pytest.mark.slow
def test_the_water_runs_along_the_tank_stays_in_it_and_gains_no_energy(capsys, tmp_path):
    assert main(["demo", "dam-break", "--across", "10", "--out", str(tmp_path / "a.png")]) == 0
    lines = capsys.readouterr().out.splitlines()
    time, front, energy = np.array([line.split() for line in lines[3:9]], float).T
    assert 1.5 < front[0] < 1 + 2 * np.sqrt(GRAVITY * HEIGHT) * time[0]  # Ritter's bound
    assert TANK - 0.2 < front.max() < TANK + 0.05
    assert (np.diff([GRAVITY * HEIGHT / 2, *energy]) < 0).all()
