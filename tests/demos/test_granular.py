import numpy as np
import pytest
from support.devices import COMPILED, eager_store

from relalg import Store
from relalg.demos import granular
from relalg.demos.granular import DT, FRICTION, IMPACT, RESTITUTION, Grains, Heap, collide

ROOM = (10.0, 10.0)


def advance(heap, steps):
    for _ in range(steps):
        heap.step.run()


def swarm(store, count=40):
    """Grains that overlap and spin, with no gravity and far from the walls."""
    random = np.random.default_rng(1)
    pos, radius = 1 + 0.12 * random.random((count, 3)), random.uniform(0.01, 0.02, count)
    heap = Heap(store, pos, radius, ROOM, gravity=0)
    store[Grains.vel] = random.normal(size=(count, 3))
    store[Grains.spin] = 30 * random.normal(size=(count, 3))
    return heap


def momenta(store):
    mass, radius = (store[f][:, None].astype(float) for f in (Grains.mass, Grains.radius))
    linear, own = mass * store[Grains.vel], 0.4 * mass * radius**2 * store[Grains.spin]
    return linear.sum(axis=0), (np.cross(store[Grains.pos] - 1.06, linear) + own).sum(axis=0)


@pytest.mark.slow
def test_a_swarm_keeps_its_momenta_and_moves_as_it_does_with_no_hash(device):
    store, plain = eager_store(device), Store("cpu")
    heap, grains = swarm(store), swarm(plain).grains
    (linear, angular), start = momenta(store), store[Grains.spin]
    advance(heap, 5)
    for _ in range(5):
        collide(grains, grains)
        granular.move(grains, DT, 0.0)
    assert (abs(store[Grains.spin] - start).max(axis=1) > 1).sum() > 20
    assert momenta(store)[0] == pytest.approx(linear, abs=2e-6)
    assert momenta(store)[1] == pytest.approx(angular, abs=2e-6)
    assert store[Grains.vel] == pytest.approx(plain[Grains.vel], abs=1e-3)
    assert store[Grains.spin] == pytest.approx(plain[Grains.spin], abs=0.05)


@pytest.mark.parametrize("radii", [(0.01, 0.01), (0.01, 0.02)])
def test_two_grains_part_with_the_restitution_after_the_time_of_an_impact(radii):
    store, dt = Store("cpu"), IMPACT / 200
    pos = np.array([[0.1, 0.1, 0.1], [0.1 + sum(radii), 0.1, 0.1]])
    heap = Heap(store, pos, np.array(radii), ROOM, gravity=0, dt=dt)
    store[Grains.vel] = [[1, 0, 0], [0, 0, 0]]
    advance(heap, 200)
    assert np.ptp(store[Grains.pos][:, 0]) == pytest.approx(sum(radii), abs=2e-5)
    advance(heap, 10)
    share = radii[0] ** 3 / (radii[0] ** 3 + radii[1] ** 3)
    expected = [share - RESTITUTION * (1 - share), share * (1 + RESTITUTION)]
    assert store[Grains.vel][:, 0] == pytest.approx(expected, abs=0.006)


def test_a_grain_slides_by_coulombs_law_and_then_rolls_at_five_sevenths_of_its_speed():
    store = Store("cpu")
    heap = Heap(store, np.array([[0.1, 0.1, 0.01]]), np.array([0.01]), ROOM)
    store[Grains.vel] = [1, 0, 0]
    advance(heap, 150)
    assert store[Grains.vel][0, 0] == pytest.approx(1 - FRICTION * 9.81 * 150 * DT, abs=2e-3)
    advance(heap, 250)
    assert store[Grains.vel][0] == pytest.approx([5 / 7, 0, 0], abs=1e-4)
    assert store[Grains.spin][0] == pytest.approx([0, 5 / 7 / 0.01, 0], abs=1e-2)


@pytest.mark.slow
def test_a_heap_settles_and_the_box_carries_its_weight():
    store, (pos, radius, (_, depth)) = Store("cpu"), granular.column(16)
    heap = Heap(store, pos, radius, (depth, depth))
    for _ in range(40):  # when the last grain drops into a hollow depends on rounding
        advance(heap, 500)
        if heap.kinetic() < 2e-5:
            break
    weight, pos = 9.81 * granular.DENSITY * 4 / 3 * np.pi * (radius**3).sum(), store[Grains.pos]
    assert heap.kinetic() < 2e-5
    assert (pos > 0.98 * radius[:, None]).all()
    assert (pos[:, :2] < depth - 0.98 * radius[:, None]).all()
    assert (pos[:, 2] > 1.5 * radius).sum() > 6  # these lie on others
    granular.hit_walls(heap.grains, depth, depth)
    assert store[Grains.force].sum(axis=0) / weight == pytest.approx([0, 0, 1], abs=0.01)


@pytest.mark.devices(*COMPILED)
def test_the_command_saves_a_column_that_has_begun_to_fall(tmp_path, demo, capsys):
    assert not demo("granular", "--grains", "50", "--steps", "9", "--out", str(tmp_path / "a.npz"))
    assert "after 0.0018 s the heap is" in capsys.readouterr().out.splitlines()[-1]
    with np.load(tmp_path / "a.npz") as saved:
        assert saved["points"].shape == (50, 3)
        assert np.median(saved["velocity"][:, 2]) == pytest.approx(-9.81 * 9 * DT, rel=1e-5)


@pytest.mark.devices("cpu")
@pytest.mark.parametrize("name", ["a.png", "a.vtu"])
def test_the_command_saves_one_grain(tmp_path, demo, name):
    assert not demo("granular", "--grains", "1", "--steps", "0", "--out", str(tmp_path / name))
    assert (tmp_path / name).stat().st_size > 500
