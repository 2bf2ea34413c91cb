import numpy as np
import pytest
from support.devices import COMPILED, waiting_store

from relalg import KernelError, Store
from relalg.demos import mpm
from relalg.demos.mpm import Nodes, Particles, Rubber

pytestmark = pytest.mark.devices(*COMPILED)


def advance(rubber, seconds):
    steps = round(seconds / rubber.dt)
    for _ in range(steps):
        rubber.step.run()
    return steps * rubber.dt


def test_a_collision_conserves_mass_momentum_and_angular_momentum(device):
    store, (pos, vel) = Store(device), mpm.rings(64)
    rubber, mass = Rubber(store, 64, pos, vel), 1 / 128**2
    expected = [*(mass * vel.sum(axis=0)), -mass * pos[:, 1] @ vel[:, 0]]
    first, kinetic = rubber.totals()[3], []
    for _ in range(12):
        advance(rubber, 0.025)
        assert rubber.totals()[:3] == pytest.approx(expected, abs=1e-14)
        assert store[Nodes.mass].sum() == pytest.approx(mass * len(pos), rel=1e-13)
        assert store[Nodes.momentum].sum(axis=(0, 1)) == pytest.approx(expected[:2], abs=1e-14)
        kinetic.append(rubber.totals()[3] / first)
    # The rings store their energy as strain and give it back, and none comes from nowhere.
    assert min(kinetic) < 0.3
    assert kinetic[-1] > 0.5
    assert max(kinetic) < 1 + 1e-12


@pytest.mark.long
def test_a_bar_vibrates_at_the_period_of_theory(device):
    lattice = (np.indices((256, 256)).reshape(2, -1).T + 0.5) / 256
    pos = lattice[(abs(lattice - 0.5) < [0.375, 0.03125]).all(axis=1)]
    mode = np.sin(np.pi * (pos[:, :1] - 0.5) / 0.75) * [1e-3, 0]
    store = Store(device)
    rubber = Rubber(store, 128, pos, mode)
    modulus = 4 * mpm.MU * (mpm.LAM + mpm.MU) / (mpm.LAM + 2 * mpm.MU)  # in plane strain
    quarter = 0.75 / np.sqrt(modulus) / 2
    for expected in (0, -1):
        advance(rubber, quarter)
        share = (store[Particles.vel] * mode).sum() / (mode**2).sum()
        assert share == pytest.approx(expected, abs=0.03)


def test_gravity_accelerates_and_the_walls_hold(device):
    store, (pos, vel) = Store(device), mpm.rings(32)
    rubber = Rubber(store, 32, pos, vel, gravity=9.81)
    seconds = advance(rubber, 0.1)
    assert store[Particles.vel][:, 1].mean() == pytest.approx(-9.81 * seconds, rel=1e-12)
    margins = []
    for _ in range(40):
        advance(rubber, 0.025)
        margins.append(0.5 - abs(store[Particles.pos] - 0.5).max())
    assert 1 / 32 < min(margins) < 3 / 32


def test_a_step_that_is_too_long_is_an_error(device):
    pos, vel = mpm.rings(32)
    with pytest.raises(KernelError, match="too fast"):
        Rubber(waiting_store(device), 32, pos, 100 * vel).step.run()


def test_the_command_saves_the_particles(tmp_path, demo):
    assert not demo("mpm", "--size", "32", "--out", str(tmp_path / "rings.npz"))
    with np.load(tmp_path / "rings.npz") as saved:
        assert len(saved["points"]) == len(mpm.rings(32)[0])
        assert saved["strain"].max() > 0.05
