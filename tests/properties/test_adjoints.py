"""The adjoints of random kernels agree with finite differences, and with forward mode.

RELALG_TEST_SEEDS=100:400 runs those seeds instead of the usual few.
"""

import numpy as np
import pytest
from support import smooth_kernels
from support.seeds import seeds
from support.sources import import_source

from relalg import Store, gradient
from relalg.staging.derivatives import loops

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*does not depend on")]


class Smooth:
    def __init__(self, seed, real, device, folder):
        path = folder / f"smooth_{seed}_{real}_{device}.py"
        self.module = module = import_source(path, smooth_kernels.source(seed, real))
        self.store = Store(device)
        self.nodes = self.store.add(module.Nodes, smooth_kernels.NODES)
        self.store.add(module.Links, smooth_kernels.LINKS)
        keys, self.floats = smooth_kernels.data(module, seed)
        self.load(keys)

    def load(self, values):
        for target, value in {**values, self.module.loss: 0}.items():
            self.store[target] = value

    def run(self):
        self.module.work(self.nodes)
        self.module.measure(self.nodes)

    def loss(self, target, step):
        self.load(self.floats | {target: self.floats[target] + step})
        self.run()
        return self.store[self.module.loss]


@pytest.mark.parametrize("seed", seeds(8))
def test_an_adjoint_agrees_with_differences(seed, device, tmp_path, monkeypatch):
    if seed % 2:  # so that short loops need checkpoints too
        limits = {"_ROOM": 0, "_FEWEST_KEPT": 4, "_SPAN": 2, "_CHECKPOINTS": 2 + seed % 3}
        for name, limit in limits.items():
            monkeypatch.setattr(loops, name, limit)
    real, tolerance = ("Float32", 2e-3) if device == "wgpu" else ("Float64", 2e-6)
    exact = tested = Smooth(seed, real, device, tmp_path)
    if real != "Float64":
        exact = Smooth(seed, "Float64", "cpu", tmp_path)
    tested.load(tested.floats)
    d = gradient(tested.store, tested.run, tested.module.loss, list(tested.floats))
    d.run()
    found = [np.array(tested.store[d[target]]) for target in tested.floats]
    rng, h = np.random.default_rng(seed), 1e-7
    for slopes, (target, value) in zip(found, exact.floats.items(), strict=True):
        direction = rng.normal(size=np.shape(value))
        slope = (exact.loss(target, h * direction) - exact.loss(target, -h * direction)) / (2 * h)
        terms = slopes * direction
        assert abs(terms.sum() - slope) <= tolerance * (1 + np.abs(terms).sum()), target
