"""The copied programs run unchanged."""

from types import SimpleNamespace

import numpy as np
import pytest
from programs import contacts, inverse, liquid, relax, remesh, solver, springs, tracers
from references import ONE_TET, springs_in_numpy, springs_on_one_tet
from support.devices import COMPILED

from relalg import Store, io


@pytest.mark.slow
@pytest.mark.devices(*COMPILED)
def test_springs_agrees_with_numpy(meshes, device):
    path = meshes / "cube_cylinder.mesh"
    mesh = io.read(path)
    expected = springs_in_numpy(mesh.points, mesh.cells["tetra"], 50)
    assert springs.main(str(path), 50, device) == pytest.approx(expected, 1e-3)


def test_springs_on_one_tet(device, tmp_path):
    path = tmp_path / "one.mesh"
    path.write_text(ONE_TET)
    expected = springs_on_one_tet(50)
    assert springs.main(str(path), 50, device) == pytest.approx(expected, 1e-4)


@pytest.mark.devices(*COMPILED)
def test_tracers_keeps_its_mass(device, monkeypatch):
    monkeypatch.setattr(tracers, "Store", lambda: Store(device))
    total, wall = tracers.main()
    assert total == pytest.approx(10_000, 1e-5)
    assert wall == 4 * tracers.N


@pytest.mark.slow
def test_relax_gives_its_stated_answers(device):
    assert relax.main(device) == (18, 20, 10)


def test_solver_finds_the_solution(device):
    assert solver.main(20, device) == pytest.approx((np.arange(20) % 7).sum(), 1e-9)


@pytest.mark.devices(*COMPILED)
def test_contacts_finds_every_pair_in_four_ways(device, monkeypatch):
    monkeypatch.setattr(contacts, "Store", lambda: Store(device))
    assert contacts.main() == [3182] * 4


@pytest.mark.slow
def test_remesh_keeps_the_euler_number(device, monkeypatch):
    monkeypatch.setattr(remesh, "Store", lambda: Store(device))
    assert remesh.main() == (2, 5)


@pytest.mark.slow
@pytest.mark.devices(*COMPILED)
def test_liquid_finds_the_forces_and_the_nearest_atoms(device):
    assert max(liquid.main(device)) < 1e-10


@pytest.mark.slow
@pytest.mark.devices(*COMPILED)
def test_inverse_recovers_the_speed_and_the_damping(device):
    assert inverse.main(device) == [1.1, 0.05]


@pytest.mark.slow
def test_inverse_has_the_same_first_gradient_in_the_interpreter(monkeypatch):
    """The whole search takes the interpreter many minutes."""
    found = []

    def evaluate_once(misfit, x, **_):
        found.append(np.hstack(misfit(x)))
        return SimpleNamespace(x=x)

    monkeypatch.setattr(inverse, "minimize", evaluate_once)
    inverse.main("cpu")
    inverse.main("python")
    np.testing.assert_allclose(*found, rtol=1e-10)
