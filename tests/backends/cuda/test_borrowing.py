import numpy as np
from support.cuda import standin_driver
from support.cupy_standin import gpu

from relalg import Store
from relalg.backends.gpu.device import GpuDevice
from relalg.demos.fluids import Cells, Fluid


def test_the_fluids_fft_solver_never_visits_the_host():
    stores = Store(GpuDevice(standin_driver())), Store("python")
    fluids = [Fluid(store, 6, 0.1, None) for store in stores]
    for fluid in fluids:
        fluid.store[Cells.vel] = np.random.default_rng(0).normal(size=(6, 6, 2))
        fluid.step()
        fluid.step()
    with gpu.counting() as counts:
        for fluid in fluids:
            fluid.step()
    assert (counts.launches, counts.uploaded, counts.downloaded) == (3, 0, 0)
    np.testing.assert_allclose(*(store[Cells.vel] for store in stores), atol=1e-5)
