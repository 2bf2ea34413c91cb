import meshio
import numpy as np
import pytest
from scipy.ndimage import map_coordinates
from support.devices import COMPILED

from relalg import Store
from relalg.demos import fluids
from relalg.demos.fluids import Cells, Tracers
from relalg.domains.particles import Cloud

pytestmark = pytest.mark.devices(*COMPILED)


def reference_step(u, v, viscosity):
    """With SciPy's interpolation and dense matrices."""
    n = len(u)

    def flow(x, y):
        places = (u, [x, y - 0.5]), (v, [x - 0.5, y])
        return np.array([map_coordinates(*each, order=1, mode="grid-wrap") for each in places])

    x, y = np.indices((n, n), float)
    carried = [
        flow(*(side - flow(*side)))[axis].ravel()
        for axis, side in enumerate(np.array([[x, y + 0.5], [x + 0.5, y]]))
    ]
    forward = np.roll(np.eye(n), 1, axis=1) - np.eye(n)
    divergence = np.hstack([np.kron(forward, np.eye(n)), np.kron(np.eye(n), forward)])
    viscous = np.eye(n * n) + viscosity * divergence @ divergence.T
    both = np.concatenate([np.linalg.solve(viscous, each) for each in carried])
    return (both - np.linalg.pinv(divergence) @ divergence @ both).reshape(2, n, n)


@pytest.mark.parametrize(
    ("device", "n", "sweeps"),
    [*((device, 10, sweeps) for device in COMPILED for sweeps in (301, None)), ("python", 5, None)],
)
def test_both_solvers_agree_with_numpy(device, n, sweeps):
    store, flow = Store(device), np.random.default_rng(1).normal(size=(2, n, n))
    fluid = fluids.Fluid(store, n, 0.1, sweeps)
    store[Cells.vel] = np.moveaxis(flow, 0, -1)
    for _ in range(2):
        fluid.step()
        flow = reference_step(*flow, 0.1)
    np.testing.assert_allclose(store[Cells.vel], np.moveaxis(flow, 0, -1), atol=2e-5)


@pytest.mark.parametrize("sweeps", [200, None])
def test_a_taylor_green_vortex_decays_at_its_rate_and_tracers_keep_to_streamlines(sweeps, device):
    n, store = 32, Store(device)
    fluid, k = fluids.Fluid(store, n, 0.2, sweeps), 2 * np.pi / n
    x, y = k * np.indices((n, n))
    start = 0.02 * np.stack([np.sin(x) * np.cos(y + k / 2), -np.cos(x + k / 2) * np.sin(y)], -1)
    store[Cells.vel] = start
    before = np.random.default_rng(0).uniform(0, n, (50, 2))
    tracers = Cloud(store, Tracers, fluid.box, before)
    for _ in range(40):
        fluid.step()
        fluids.trace(tracers.particles, fluid.box)
    np.testing.assert_allclose(store[Cells.vel], start * np.exp(-2 * 0.2 * k * k * 40), atol=3e-4)
    after = store[Tracers.pos]
    assert np.abs(after - before).max() > 0.5
    np.testing.assert_allclose(np.sin(k * after).prod(1), np.sin(k * before).prod(1), atol=2e-3)


@pytest.mark.slow
def test_the_demo_writes_arrays_a_grid_and_a_picture(tmp_path, demo):
    for name, solver in [("a.npz", "fft"), ("a.vtu", "jacobi"), ("a.png", "fft")]:
        flags = ["--size", "16", "--steps", "12", "--tracers", "50", "--solver", solver]
        assert demo("fluids", *flags, "--out", str(tmp_path / name)) == 0
    mesh = meshio.read(tmp_path / "a.vtu")
    x, y = mesh.points[mesh.cells_dict["quad"]].mean(axis=1).astype(int).T[:2]
    with np.load(tmp_path / "a.npz") as saved:
        written = mesh.cell_data["vel"][0][:, :2]
        np.testing.assert_allclose(written, saved["vel"][x, y], atol=1e-3)
        assert 0 <= saved["tracers"].min() < saved["tracers"].max() <= 16
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
