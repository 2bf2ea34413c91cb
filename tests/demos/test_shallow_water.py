import numpy as np
import pytest
from support.devices import COMPILED

from relalg import Store
from relalg.demos.shallow_globe import globe
from relalg.demos.shallow_water import DAY, Ocean, Vertices

pytestmark = pytest.mark.devices(*COMPILED)

A, OMEGA, G, U0 = 6.37122e6, 7.292e-5, 9.80616, 38.610682766984


def williamson(points, alpha):
    """Depth and velocity, by the paper's formulas in longitude and latitude."""
    x, y, z = points.T
    lon, lat = np.arctan2(y, x), np.arctan2(z, np.hypot(x, y))
    s = np.sin(lat) * np.cos(alpha) - np.cos(lon) * np.cos(lat) * np.sin(alpha)
    u = U0 * (np.cos(lat) * np.cos(alpha) + np.cos(lon) * np.sin(lat) * np.sin(alpha))
    v = -U0 * np.sin(lon) * np.sin(alpha)
    east = np.stack([-np.sin(lon), np.cos(lon), 0 * lon], axis=1)
    velocity = u[:, None] * east + v[:, None] * np.cross(points / A, east)
    return (2.94e4 - 18683.504900408 * s**2) / G, velocity


def test_the_globe_is_closed_and_faces_outwards():
    points, triangles = globe(3)
    assert (len(points), len(triangles)) == (642, 1280)
    sides = {(a, b) for t in triangles.tolist() for a, b in zip(t, t[1:] + t[:1], strict=True)}
    assert len(sides) == 3 * 1280
    assert sides == {(b, a) for a, b in sides}
    assert (np.linalg.det(points[triangles]) > 0).all()


@pytest.mark.slow
@pytest.mark.parametrize("tilt", [0, 0.9])
@pytest.mark.long
def test_the_flow_converges_to_its_steady_state_and_keeps_its_mass(tilt, device):
    errors = []
    for level in (3, 4, 5):
        store = Store(device)
        ocean = Ocean(store, level, tilt)
        area, (depth, velocity) = store[Vertices.area], williamson(store[Vertices.pos], tilt)
        np.testing.assert_allclose(store[Vertices.depth], depth, rtol=1e-12)
        np.testing.assert_allclose(store[Vertices.vel], velocity, atol=1e-9)
        ocean.advance(5 * DAY)
        assert area @ store[Vertices.depth] == pytest.approx(area @ depth, rel=1e-13)
        squares = (
            (store[Vertices.depth] - depth) ** 2,
            ((store[Vertices.vel] - velocity) ** 2).sum(1),
        )
        errors.append(np.sqrt(squares @ area / ((depth**2, (velocity**2).sum(1)) @ area)))
    assert area @ depth == pytest.approx(1.205376458293e18, rel=4e-4)
    assert (errors[-1] < [5e-4, 5e-3]).all()
    depth_orders, velocity_orders = -np.diff(np.log2(errors), axis=0).T
    assert (depth_orders > 1.7).all()
    assert (velocity_orders > 1.25).all()


def test_a_wave_on_still_water_has_its_known_period(device):
    """A scheme that did nothing, or went at the wrong pace, would keep a steady state too."""
    store = Store(device)
    ocean = Ocean(store, 4)
    wave = 0.01 * (3 * (store[Vertices.pos][:, 2] / A) ** 2 - 1)  # a harmonic of degree 2
    store[Vertices.depth], store[Vertices.vel], store[Vertices.coriolis] = 2000 + wave, 0, 0
    period, weights = 2 * np.pi * A / np.sqrt(6 * G * 2000), store[Vertices.area] * wave
    for expected in (0, -1, 0, 1):
        ocean.advance(period / 4)
        amplitude = weights @ (store[Vertices.depth] - 2000) / (weights @ wave)
        assert amplitude == pytest.approx(expected, abs=0.02)


def test_it_agrees_with_the_oracle(device):
    depths = []
    for each in (device, "python"):
        store = Store(each)
        Ocean(store, 1, 0.3).advance(DAY / 8)
        depths.append(store[Vertices.depth])
    np.testing.assert_allclose(*depths, rtol=1e-12)


def test_the_command_reports_the_error_of_what_it_saves(tmp_path, capsys, demo):
    out = tmp_path / "earth.npz"
    assert demo("shallow-water", "--level", "3", "--tilt", "45", "--out", str(out)) == 0
    day, error, _ = map(float, capsys.readouterr().out.splitlines()[-2].split())
    with np.load(out) as saved:
        exact, _ = williamson(saved["points"], np.pi / 4)
        measured = np.linalg.norm(saved["depth"] - exact) / np.linalg.norm(exact)
    assert day == 5
    assert error == pytest.approx(measured, rel=0.1)
    assert error < 0.01


@pytest.mark.slow
def test_the_command_draws(tmp_path, demo):
    pytest.importorskip("matplotlib")
    assert demo("shallow-water", "--level", "2", "--out", str(tmp_path / "a.png")) == 0
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
