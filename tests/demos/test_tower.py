import numpy as np
import pytest
from scipy.spatial.transform import Rotation
from support.devices import eager_store

from relalg import Store, io
from relalg.demos import tower
from relalg.demos.tower import BRICKS
from relalg.demos.tower_bodies import DT, FRICTION, SLOP, Boxes, Contacts, World


def advance(world, steps):
    for _ in range(steps):
        world.step.run()


def centres(store):
    return store[Boxes.shape]["centre"].astype(float)


def pairs(store):
    return list(zip(store[Contacts.a].tolist(), store[Contacts.b].tolist(), strict=True))


def on_a_floor(store, degrees=0.0, **options):
    """A flat box of 2 kg on a slope that falls along its own first axis."""
    axes = Rotation.from_euler("y", degrees, degrees=True).as_matrix().T
    shapes = {"centre": np.outer([-1, 0.1], axes[2]), "axes": axes}
    shapes["half"] = [(9, 9, 1), (0.3, 0.3, 0.1)]
    return World(store, shapes, np.array([np.inf, 2]), **options), axes


@pytest.mark.slow
def test_an_unstruck_tower_stands_on_the_floor_and_needs_the_warm_start_for_it():
    errors = []
    for warm in (False, True):
        store = Store("cpu")
        world = tower.build(store, 6, speed=0, sweeps=10, warm=warm)
        start = centres(store)
        advance(world, 180)
        errors.append(abs(centres(store) - start)[BRICKS].max())
    assert errors[1] < min(6 * SLOP, errors[0] / 20)  # each joint may overlap by SLOP
    assert abs(store[Boxes.vel][BRICKS]).max() < 0.002
    # Each brick lies on two others or on the floor, and each course carries all that is above.
    course = (store[Contacts.b] - 2) // 8  # the block, which has landed, is in course -1
    assert np.bincount(course + 1).tolist() == [1, 8, 16, 16, 16, 16, 16]
    carried = np.bincount(course + 1, store[Contacts.impulse][:, :, 2].sum(axis=1))[1:] / DT
    assert carried == pytest.approx(9.81 * 30 * 8 * np.arange(6, 0, -1), rel=0.02)


@pytest.mark.slow
def test_the_whole_tower_stops_swaying():
    store, speeds = Store("cpu"), []
    world = tower.build(store, 16, speed=0)
    advance(world, 900)
    for _ in range(10):
        advance(world, 20)
        speeds.append(abs(store[Boxes.vel][BRICKS]).max())
    assert max(speeds) < 5e-4


@pytest.mark.slow
@pytest.mark.parametrize("degrees", [24, 30])
def test_a_box_on_a_slope_sticks_or_slides_by_coulombs_law(degrees):
    store, angle = Store("cpu"), np.radians(degrees)
    world, axes = on_a_floor(store, degrees)
    advance(world, 20)
    speed = 9.81 * 20 * DT * max(np.sin(angle) - FRICTION * np.cos(angle), 0)
    assert store[Boxes.vel][1] == pytest.approx(speed * axes[0], abs=2e-4)


@pytest.mark.slow
def test_a_contact_is_kept_while_its_boxes_are_barely_apart():
    store = Store("cpu")
    world, _ = on_a_floor(store, gravity=0)
    store[Boxes.momentum] = [0, 0, 2 * 0.006 / DT]  # it rises by 6 mm a step
    counts = []
    for _ in range(6):
        world.step.run()
        counts.append(len(world.contacts))
    assert counts == [1, 1, 1, 1, 0, 0]
    assert centres(store)[1, 2] == pytest.approx(0.136, abs=1e-6)


def test_a_collision_conserves_momenta_and_loses_energy():
    store, mass = Store("cpu"), np.array([1.0, 3.0])
    half = np.array([(0.1, 0.2, 0.3), (0.3, 0.1, 0.2)])
    axes = Rotation.from_rotvec([(0.3, 0.5, 0.1), (1, -0.4, 0.7)]).as_matrix()
    shapes = {"centre": [(-0.65, 0.1, 0.05), (0, 0, 0)], "axes": axes, "half": half}
    world = World(store, shapes, mass, gravity=0)
    store[Boxes.momentum] = [(3, 0, 0), (0, 0, 0)]
    advance(world, 30)
    axes, vel, spin = store[Boxes.shape]["axes"], store[Boxes.vel], store[Boxes.spin]
    inertia = mass[:, None] / 3 * ((half**2).sum(axis=1, keepdims=True) - half**2)
    own = np.einsum("bki,bk,bkj,bj->bi", axes, inertia, axes, spin)
    assert (np.linalg.norm(spin, axis=1) > 0.5).all()
    assert mass @ vel == pytest.approx([3, 0, 0], abs=1e-4)
    angular = mass @ np.cross(centres(store), vel) + own.sum(axis=0)
    assert angular == pytest.approx([0, 0.15, -0.3], abs=2e-3)
    assert 9 / 8 < (mass @ (vel**2).sum(axis=1) + (own * spin).sum()) / 2 < 0.9 * 9 / 2


@pytest.mark.slow
def test_devices_agree_over_a_few_steps(device):
    stores = eager_store(device), Store("cpu")
    for store in stores:
        shapes = {
            "centre": [(0, 0, -1), (0, 0, 0.1), (0.1, 0.05, 0.3), (0.52, 0, 0.12)],
            "axes": Rotation.from_rotvec(
                [(0, 0, 0), (0, 0, 0.2), (0, 0, 1), (0.1, 0.2, 0.5)]
            ).as_matrix(),
            "half": [(9, 9, 1), *[(0.3, 0.2, 0.1)] * 2, (0.15, 0.1, 0.08)],
        }
        world = World(store, shapes, np.array([np.inf, 1, 2, 3]), sweeps=4)
        store[Boxes.momentum] = [(0, 0, 0)] * 3 + [(-9, 0, -3)]
        advance(world, 4)
    ours, theirs = stores
    assert pairs(ours) == pairs(theirs) == [(0, 1), (0, 3), (1, 2), (1, 3)]
    assert ours[Boxes.vel] == pytest.approx(theirs[Boxes.vel], abs=2e-3)
    assert ours[Boxes.spin] == pytest.approx(theirs[Boxes.spin], abs=2e-2)


@pytest.mark.slow
@pytest.mark.devices("cpu")
def test_the_command_knocks_bricks_down_and_none_falls_through_the_floor(tmp_path, demo, capsys):
    out = tmp_path / "a.vtu"
    assert not demo("tower", "--courses", "5", "--speed", "12", "--steps", "160", "--out", str(out))
    saved = io.read(out)
    standing = (saved.cell_data["moved"]["hexahedron"][1:] < 0.05).sum()
    assert standing < 20
    assert f" {standing} of 40 bricks are in place" in capsys.readouterr().out.splitlines()[-1]
    assert saved.points[:, 2].min() > -0.03


@pytest.mark.slow
@pytest.mark.devices("cpu")
@pytest.mark.parametrize("name", ["a.png", "a.npz"])
def test_the_command_saves_one_course(tmp_path, demo, name):
    assert not demo(
        "tower", "--courses", "1", "--steps", "1", "--cold", "--out", str(tmp_path / name)
    )
    assert (tmp_path / name).stat().st_size > 500
