import numpy as np
import pytest
from support.devices import DEVICES

from relalg import Store
from relalg.demos import rain, surfaces
from relalg.demos.rain import Drops, Shower, Tris, Vertices

pytestmark = pytest.mark.devices("cpu")


def is_inside(points, corners):
    """By the solid angles of the triangles."""
    found = []
    for point in points:
        a, b, c = rays = (corners - point).astype(float).transpose(1, 2, 0)
        x, y, z = np.linalg.norm(rays, axis=1)
        below = x * y * z + (a * b).sum(0) * z + (b * c).sum(0) * x + (c * a).sum(0) * y
        found.append(np.arctan2((a * np.cross(b, c, axis=0)).sum(0), below).sum() / (2 * np.pi))
    np.testing.assert_allclose(found, np.rint(found), atol=1e-3)
    return np.rint(found) != 0


def shower_of(device, surface, drops):
    store = Store(device)
    shower = Shower(store, surface, drops)
    return store, shower, store[Vertices.at][surface[1]].astype(np.int64)


@pytest.mark.slow
@pytest.mark.devices(*DEVICES)
def test_the_first_hit_is_that_of_a_brute_force(device):
    rng = np.random.default_rng(0)
    surface = rng.random((60, 3)), np.arange(60).reshape(20, 3)
    store, shower, corners = shower_of(device, surface, 40)
    start, goal = rng.integers(corners.min((0, 1)), corners.max((0, 1)), (2, 40, 3))
    store[Drops.at], store[Drops.vel] = start, goal - start
    rain.fall(shower.drops, 0.0)
    rain.find_hits(shower.drops, shower.mesh.tris)

    way, (a, b, c) = store[Drops.goal] - start, corners.transpose(1, 0, 2)
    matrices = np.stack(np.broadcast_arrays(way[:, None], a - b, a - c), axis=-1)
    t, u, v = np.linalg.solve(matrices, (a - start[:, None])[..., None])[..., 0].transpose(2, 0, 1)
    t[np.min([t, 1 - t, u, v, 1 - u - v], axis=0) < 0] = np.inf
    assert {0, 1, 2, 3} <= set(np.isfinite(t).sum(axis=1))
    np.testing.assert_allclose(store[Drops.share], t.min(axis=1), atol=1e-5)
    np.testing.assert_array_equal(store[Drops.hit], np.where(t.min(1) <= 1, t.argmin(1), -1))

    rain.move(shower.drops)
    is_hit = t.min(axis=1) <= 1
    np.testing.assert_array_equal(store[Drops.at], start + way * ~is_hit[:, None])
    np.testing.assert_array_equal(store[Tris.bounces], np.bincount(t.argmin(1)[is_hit], None, 20))


@pytest.mark.slow
@pytest.mark.parametrize("corners", [[0, 1, 2], [2, 1, 0]])
def test_a_drop_rebounds_to_the_right_height_and_keeps_its_drift(device, corners):
    floor = np.array([[-1.0, -1, 0], [1, -1, 0], [0, 1, 0]]), np.array([corners])
    store, shower, _ = shower_of(device, floor, 1)
    store[Drops.at] = np.rint((np.array([0, 0, 4]) - shower.origin) / shower.spacing)
    store[Drops.vel] = [1e-3 / shower.spacing, 0, 0]
    path = []
    for _ in range(240):
        shower.step()
        path.append(shower.positions()[0])
    x, y, z = np.transpose(path)
    assert z.min() > 0
    assert z[150:].max() == pytest.approx(4 * rain.BOUNCE**2, rel=0.03)
    np.testing.assert_allclose([x, y], [1e-3 * np.arange(1, 241), 0 * y], atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["spot.obj", "20mm-xyz-cube.stl"])
def test_none_leaks_in_or_out_even_when_shot_at_corners_and_edges(device, meshes, name):
    rng, count = np.random.default_rng(0), 400
    store, shower, corners = shower_of(device, surfaces.read(str(meshes / name)), count)
    aims = corners[rng.integers(len(corners), size=count)]
    aims = np.where(rng.random((count, 1)) < 0.5, aims[:, 0], (aims[:, 0] + aims[:, 1]) // 2)
    way = rng.integers(-(2**23), 2**23, (count, 3))  # which a Float32 holds exactly
    store[Drops.at], store[Drops.vel] = aims - way, way * rng.choice([1, 2, 16], (count, 1))
    store[Drops.vel] = store[Drops.vel] + [0, 0, rain.GRAVITY * shower.size]
    before = is_inside(store[Drops.at], corners)
    for _ in range(100):
        shower.step()
    assert 0.2 < before.mean() < 0.8
    assert store[Tris.bounces].sum() > 2 * count
    np.testing.assert_array_equal(is_inside(store[Drops.at], corners), before)


@pytest.mark.slow
def test_all_run_off_a_torus_in_the_end(demo, tmp_path, capsys):
    assert demo("rain", "--drops", "500", "--steps", "900", "--out", str(tmp_path / "a.npz")) == 0
    with np.load(tmp_path / "a.npz") as saved:
        bounces, heights = saved["bounces"], saved["points"][saved["triangle"], 2].mean(axis=1)
        np.testing.assert_allclose(saved["drops"][:, 2], -0.4 - 2.8 / 8, atol=1e-6)
    assert bounces[heights > 0].sum() > 200 > 10 * bounces[heights < -0.2].sum()
    assert f"\n{bounces.sum():,} bounces, 500 drops on the ground\n" in capsys.readouterr().out


@pytest.mark.slow
def test_it_draws(demo, tmp_path):
    assert demo("rain", "--drops", "100", "--steps", "1", "--out", str(tmp_path / "a.png")) == 0
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
