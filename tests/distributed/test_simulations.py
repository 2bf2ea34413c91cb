"""The demos give on ranks what they give in one process."""

import numpy as np
import pytest

from relalg import Store
from relalg.demos import (
    euler_scheme,
    euler_tube,
    fem_solid,
    fluids,
    heat,
    lulesh_blast,
    mpm,
    springs,
    surfaces,
)
from relalg.demos.beam import beam
from relalg.demos.fem_materials import MATERIALS
from relalg.domains import tetmesh


def run_springs(store):
    body = springs.Body(store)
    for _ in range(20):
        body.step()
    return {**body.state(), "energy": np.array(body.energy(), np.float32)}


def run_heat(store):
    conductor = heat.Conductor(store, surfaces.torus(24, 10), 0.01)
    store[heat.Vertices.temperature] = store[heat.Vertices.pos][:, 0] > 0
    for _ in range(2):
        conductor.step.run()
    return {"heat": store[heat.Vertices.temperature], "turns": store[conductor.solver.iterations]}


def run_fem(store):
    points, tets = beam(3, 8, 3)
    mesh = tetmesh.TetMesh(store, fem_solid.SCHEMA, 0.01 * points, tets, self_loops=True)
    root = mesh.vertices.where(points[:, 1] == 0)
    fem_solid.Solid(store, root, MATERIALS["neo-hookean"](1e5, 0.3)).step(0.002)
    return {"shift": store[fem_solid.Vertices.shift], "edges": store[fem_solid.Tets.e]}


def run_euler(store):
    flow, cells = euler_scheme.Flow(store, euler_tube.tube(30, 4), 1e-3), euler_scheme.Cells
    is_left = store[cells.center][:, :1] < 0.5
    store[cells.w] = np.where(is_left, [1, 0, 0, 1], [0.125, 0, 0, 0.1])
    flow.advance(0.03)
    return {"state": store[cells.w], "time": store[euler_scheme.time]}


def run_mpm(store):
    pos, vel = mpm.rings(32)
    rubber = mpm.Rubber(store, 32, pos, 4 * vel, gravity=9.81)
    for _ in range(60):
        rubber.step.run()
    rubber.cloud.update()
    fields = mpm.Particles.pos, mpm.Particles.deformation, mpm.Particles.cell, mpm.Nodes.mass
    return {str(field): store[field] for field in fields}


def run_lulesh(store):
    lulesh_blast.Blast(store, 5).advance()
    fields = lulesh_blast.Zones.energy, lulesh_blast.Nodes.pos, lulesh_blast.cycles
    return dict(zip(("energy", "pos", "cycles"), map(store.__getitem__, fields), strict=True))


def run_fluid(store, sweeps):
    fluid = fluids.Fluid(store, 24, 0.01, sweeps)
    store[fluids.Cells.vel] = 3 * np.sin(np.indices((24, 24)).T * np.pi / 12)
    for _ in range(3):
        fluid.step()
    return {"vel": store[fluids.Cells.vel]}


def compare(comm, run, *arguments):
    found = run(Store(threads=1 + comm.size % 2, comm=comm), *arguments)
    expected = comm.bcast(None if comm.rank else run(Store(threads=1), *arguments))
    for name, values in expected.items():
        values = np.asarray(values)
        if values.dtype.kind == "f":
            is_single = values.dtype == np.float32 or run is run_springs
            limit = (2e-5 if is_single else 1e-9) * np.abs(values).max()
            assert limit > 0, name
            np.testing.assert_allclose(found[name], values, rtol=0, atol=limit, err_msg=name)
        else:
            np.testing.assert_array_equal(found[name], values, err_msg=name)


@pytest.mark.sampled
@pytest.mark.parametrize("name", ["springs", "heat", "fem", "euler", "mpm", "lulesh"])
def test_a_demo_equals_its_run_in_one_process(comm, name):
    compare(comm, globals()[f"run_{name}"])


@pytest.mark.ranks(3)
@pytest.mark.parametrize("sweeps", [5, None])
def test_a_fluid_on_a_periodic_grid(comm, sweeps):
    compare(comm, run_fluid, sweeps)
