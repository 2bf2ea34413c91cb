import itertools

import numpy as np
import pytest
from support.devices import COMPILED

from relalg import DataError, Store
from relalg.cli.commands import main
from relalg.demos import euler_tube
from relalg.demos.euler_scheme import Cells, Faces, Flow, far, grip, time
from relalg.io import MeshData

pytestmark = pytest.mark.devices(*COMPILED)


def sod(x):
    """The state at time 0.2, from the waves' published positions."""
    u = (np.sqrt(1.4) + (x - 0.5) / 0.2) / 1.2
    c = 1 - 0.2 * u / np.sqrt(1.4)
    zones = [x < at for at in (0.263356808676, 0.485945437488, 0.685490524010, 0.850431146406)]
    density = np.select(zones, [1, c**5, 0.426319428178, 0.265573711705], 0.125)
    velocity = np.select(zones, [0, u, 0.927452620049, 0.927452620049], 0)
    pressure = np.select(zones, [1, c**7, 0.303130178051, 0.303130178051], 0.1)
    return np.stack([density, velocity, 0 * x, pressure], axis=1)


def rough(nx, ny):
    """A strip of crooked triangles and quads, whose outline and the line x = 0.5 stay straight."""
    mesh, random = euler_tube.tube(nx, ny), np.random.default_rng(0)
    i, j = np.rint(mesh.points * nx).T
    free = np.stack([i % (nx // 2) != 0, j % ny != 0], axis=1)
    points = mesh.points + free * random.uniform(-0.2, 0.2, free.shape) / nx
    quads = mesh.cells["quad"]
    cut = random.random(len(quads)) < 0.5
    triangles = quads[cut][:, [[0, 1, 2], [0, 2, 3]]].reshape(-1, 3)
    return MeshData(points=points, cells={"triangle": triangles, "quad": quads[~cut]})


def start(device, mesh, state, viscosity=0):
    store = Store(device)
    flow = Flow(store, mesh, viscosity)
    store[Cells.w] = np.stack(np.broadcast_arrays(*state(*store[Cells.center].T)), axis=1)
    return store, flow


def diaphragm(x, y):
    return np.where(x < 0.5, 1, 0.125), 0, 0, np.where(x < 0.5, 1, 0.1)


def mass_and_energy(store):
    density, u, v, p = store[Cells.w].T
    return [density, p / 0.4 + density * (u**2 + v**2) / 2] @ store[Cells.volume]


def amplitude(store, part, shape, mean=0):
    weights = store[Cells.volume] * shape
    return weights @ (store[Cells.w][:, part] - mean) / (weights @ shape)


def test_the_exact_solution_is_the_published_one():
    x = np.linspace(0, 1, 2001)
    np.testing.assert_allclose(euler_tube.exact(x, 0.2), sod(x), atol=1e-11)


@pytest.mark.slow
@pytest.mark.parametrize("mesh", [euler_tube.tube, rough])
@pytest.mark.long
def test_sod_converges_and_keeps_its_mass_and_energy(mesh, device):
    errors = []
    for n in (100, 200, 400, 800):
        store, flow = start(device, mesh(n, 3), diaphragm)
        before = mass_and_energy(store)
        flow.advance(0.2)
        assert store[time] == 0.2
        np.testing.assert_allclose(mass_and_energy(store), before, rtol=1e-13)
        x, w, volume = store[Cells.center][:, 0], store[Cells.w], store[Cells.volume]
        errors.append(volume @ abs(w - sod(x))[:, [0, 1, 3]] / volume.sum())
    # Jumps hold any scheme to the first order, and the contact holds the density below that.
    assert (np.log2(errors[0] / errors[-1]) / 3 > [0.72, 0.78, 0.82]).all()
    assert (errors[-1] < [1.3e-3, 2e-3, 8e-4]).all()
    for low, high in [(0.55, 0.63), (0.73, 0.82)]:
        plateau = (low < x) & (x < high)
        np.testing.assert_allclose(w[plateau].mean(axis=0), sod(x[plateau])[0], atol=3e-4)
    assert w[:, 1].max() < 1.03 * 0.927452620049  # the limiter stops ringing


@pytest.mark.slow
@pytest.mark.parametrize("mesh", [euler_tube.tube, rough])
@pytest.mark.long
def test_a_sound_wave_converges_at_the_second_order(mesh, device):
    def wave(x, y):
        return 1e-6 * np.cos(np.pi * x) * np.cos(np.pi * y)

    errors = []
    for n in (16, 32, 64):
        store, flow = start(
            device, mesh(n, n), lambda x, y: (1 + wave(x, y), 0, 0, 1 / 1.4 + wave(x, y))
        )
        flow.advance(0.5)
        exact = 1 / 1.4 + wave(*store[Cells.center].T) * np.cos(np.pi * np.sqrt(2) * 0.5)
        errors.append(store[Cells.volume] @ abs(store[Cells.w][:, 3] - exact))
    assert (-np.diff(np.log2(errors)) > 1.8).all()


@pytest.mark.slow
@pytest.mark.parametrize("mesh", [euler_tube.tube, rough])
@pytest.mark.long
def test_viscosity_damps_a_taylor_green_vortex_at_its_known_rate(mesh, device):
    def vortex(x, y):
        u, v = np.sin(np.pi * x) * np.cos(np.pi * y), -np.cos(np.pi * x) * np.sin(np.pi * y)
        return 2, 1e-4 * u, 1e-4 * v, 1

    errors = []
    for n in (12, 24):
        store, flow = start(device, mesh(n, n), vortex, viscosity=0.04)
        before, shape = mass_and_energy(store), store[Cells.w][:, 1]
        flow.advance(1)
        np.testing.assert_allclose(mass_and_energy(store), before, rtol=1e-12)
        errors.append(abs(-np.log(amplitude(store, 1, shape)) / (2 * np.pi**2 * 0.04 / 2) - 1))
    assert errors[1] < min(0.005, errors[0] / 3)


def test_viscosity_and_conduction_damp_sound_at_kirchhoffs_rate(device):
    def sound(x, y):
        return 1, 1e-5 * np.sin(np.pi * x), 0, 1 / 1.4

    store, flow = start(device, euler_tube.tube(100, 1), sound, viscosity=0.005)
    shape = store[Cells.w][:, 1]
    flow.advance(4)  # two periods
    rate = np.pi**2 * 0.005 / 2 * (4 / 3 + 0.4 / 0.72)
    assert -np.log(amplitude(store, 1, shape)) / 4 == pytest.approx(rate, rel=0.005)


@pytest.mark.slow
@pytest.mark.long
def test_a_stream_between_walls_that_grip_decays_and_warms_the_gas(device):
    width = 0.05
    store, flow = start(
        device,
        euler_tube.tube(400, 20),
        lambda x, y: (1, 0.1 * np.sin(np.pi * y / width), 0, 1),
        1e-3,
    )
    store[grip] = 1
    flow.advance(0.1)  # too short for sound from the ends to reach the middle
    x, y = store[Cells.center].T
    middle, decay = abs(x - 0.5) < 0.05, np.exp(-1e-3 * (np.pi / width) ** 2 * 0.1)
    _, u, _, p = store[Cells.w][middle].T
    np.testing.assert_allclose(u, 0.1 * decay * np.sin(np.pi * y[middle] / width), atol=2e-4)
    assert (p.mean() - 1) / 0.4 == pytest.approx(0.1**2 / 4 * (1 - decay**2), rel=0.01)


@pytest.mark.slow
def test_it_agrees_with_the_oracle(device):
    states = []
    for each in (device, "python"):
        store, flow = start(each, rough(6, 2), diaphragm, 0.01)
        flow.advance(0.03)
        states.append(store[Cells.w])
    np.testing.assert_allclose(*states, atol=1e-12)


def test_a_breakdown_is_an_error(device):
    _, flow = start(
        device, euler_tube.tube(20, 1), lambda x, y: (1, 0, 0, np.where(x < 0.5, 1, -1))
    )
    with pytest.raises(DataError, match="fell below 0"):
        flow.advance(0.1)


@pytest.fixture
def ramp(tmp_path):
    """An SU2 file of a floor that turns up by 10 degrees at x = 0.25."""
    nx, ny = 60, 45
    mesh = euler_tube.tube(nx, ny)
    x, y = mesh.points.T
    y = y + np.maximum(x - 0.25, 0) * np.tan(np.radians(10))
    ids = np.arange(len(x)).reshape(nx + 1, ny + 1)
    lines = ["NDIME= 2", f"NELEM= {nx * ny}"]
    lines += ["9 " + " ".join(map(str, quad)) for quad in mesh.cells["quad"]]
    lines += [f"NPOIN= {len(x)}", *(f"{a} {b}" for a, b in zip(x, y, strict=True)), "NMARK= 4"]
    for name, row in {"floor": ids[:, 0], "in": ids[0], "out": ids[-1], "sky": ids[:, -1]}.items():
        lines += [f"MARKER_TAG= {name}", f"MARKER_ELEMS= {len(row) - 1}"]
        lines += [f"3 {a} {b}" for a, b in itertools.pairwise(row)]
    path = tmp_path / "ramp.su2"
    path.write_text("\n".join(lines) + "\n")
    return path


OPEN = ["--farfield", "in", "--farfield", "out", "--farfield", "sky"]


def test_a_supersonic_stream_on_a_ramp_makes_the_known_oblique_shock(ramp, capsys, demo):
    out = ramp.with_suffix(".npz")
    flags = ["--mach", "2", "--angle", "0", "--steps", "400", "--out", str(out)]
    assert demo("euler", str(ramp), *OPEN, *flags) == 0
    # At Mach 2, a turn of 10 degrees takes a shock at 39.3139 degrees.
    jump = 2 * 1.4 / 2.4 * ((2 * np.sin(np.radians(39.3139))) ** 2 - 1)
    with np.load(out) as saved:
        x, y = saved["points"][saved["quad"]].mean(axis=1).T
        behind = (x > 0.7) & (y < 0.25)
        np.testing.assert_allclose(1.4 * saved["pressure"][behind], 1 + jump, rtol=0.005)
        np.testing.assert_allclose(saved["mach"][x < 0.15], 2, rtol=1e-4)
    _, lift, drag = map(float, capsys.readouterr().out.splitlines()[-2].split())
    push = jump / 1.4 * 0.75 / (2**2 / 2)
    assert (lift, drag) == pytest.approx((-push, push * np.tan(np.radians(10))), rel=0.02)


def test_a_uniform_viscous_stream_passes_through_open_faces(ramp, device):
    store = Store(device)
    flow = Flow(store, ramp, 0.01, ["floor", "in", "out", "sky"])
    store[far] = store[Cells.w] = 1, 0.3, 0.2, 0.7
    flow.settle(20)
    assert store[Faces.open].sum() == 2 * (60 + 45)
    np.testing.assert_allclose(store[Cells.w] - [1, 0.3, 0.2, 0.7], 0, atol=1e-13)


def test_a_missing_marker_and_a_stray_flag_are_errors(ramp, capsys):
    for flags, message in [
        ([str(ramp)], "no marker 'farfield' for the far field. It has 'floor', 'in'"),
        ([str(ramp), "--time", "1"], "--time means nothing with a mesh"),
        (["--mach", "2"], "--mach means nothing without a mesh"),
    ]:
        assert main(["demo", "euler", *flags]) == 1
        assert message in capsys.readouterr().err


@pytest.mark.parametrize("cells", [100, 101])
def test_the_command_runs_sods_tube(cells, tmp_path, capsys, demo):
    assert demo("euler", "--cells", str(cells), "--out", str(tmp_path / "a.npz")) == 0
    with np.load(tmp_path / "a.npz") as saved:
        x = saved["points"][saved["quad"], 0].mean(axis=1)
        error = abs(saved["density"] - sod(x)[:, 0]).mean()
        assert saved["density"].mean() == pytest.approx(0.5625, rel=1e-12)
    assert error < 7e-3
    assert f"{error:.3e}" in capsys.readouterr().out


@pytest.mark.slow
def test_the_command_draws(ramp, demo):
    pytest.importorskip("matplotlib")
    for name, flags in {
        "tube": ["--cells", "20"],
        "ramp": [str(ramp), *OPEN, "--steps", "3"],
    }.items():
        out = ramp.with_name(f"{name}.png")
        assert demo("euler", *flags, "--viscosity", "1e-3", "--out", str(out)) == 0
        assert out.read_bytes().startswith(b"\x89PNG")
