"""An exported integrator on an oriented mesh, against SciPy."""

from __future__ import annotations

import numpy as np
import pytest
from scipy.linalg import expm
from support.devices import cpu_store
from support.oriented import oriented_schema

from relalg import Field, Float64, Global, export, kernel
from relalg.domains import oriented
from relalg.integrators import State, runge_kutta


@pytest.mark.slow
def test_heat_spreads_on_a_mesh_that_the_library_loads(tmp_path):
    example, time = cpu_store(), Global(Float64)
    schema = oriented_schema("triangle", Float64)
    mesh = oriented.SurfaceMesh(example, schema, np.eye(3), {"triangle": [[0, 1, 2]]})
    rate = Field(schema[0], Float64)

    @kernel
    def spread(v):
        rate[v] = time.value - sum(e.sign_of(v) * (e.head.u - e.tail.u) for e in v.edges)

    states = [State(schema[0].u, rate)]
    step = runge_kutta(example, states, lambda: spread(mesh.vertices), 0.01, time=time)
    module = export.Module("heat", example)
    module.graph("step", step)
    store = export.load(module.write(tmp_path)).store({"V": 4, "E": 5, "F": 0})
    tails, heads, start = [0, 0, 0, 1, 2], [1, 2, 3, 2, 3], np.array([1.0, 5, 2, 7])
    store["E.tail"], store["E.head"] = tails, heads
    store["V.u"] = start
    for _ in range(100):
        store.run("step")
    gradient = np.eye(4)[heads] - np.eye(4)[tails]
    np.testing.assert_allclose(store["V.u"], expm(-gradient.T @ gradient) @ start + 0.5, atol=1e-7)
