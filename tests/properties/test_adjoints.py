"""The adjoints of random kernels agree with finite differences, and with forward mode.

RELALG_TEST_SEEDS=100:400 runs those seeds instead of the usual few.
"""

import dataclasses

import numpy as np
import pytest
from support import smooth_kernels, worlds
from support.seeds import seeds
from support.sources import import_source

from relalg import Store, gradient
from relalg.gradients.rules import twin
from relalg.runtime.moves import library_code
from relalg.staging.analysis.effects import effects_of
from relalg.staging.derivatives import loops
from relalg.staging.derivatives.forward import tangent_program
from relalg.staging.derivatives.launches import adjoint_of
from relalg.staging.derivatives.partials import is_real
from relalg.staging.ir.liveness import without_dead_code
from relalg.staging.ir.types import Column
from relalg.staging.passes.unmark import unmarked
from relalg.typed.fields import field_for
from relalg.typed.globals import global_for, global_kind, register_of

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


class Transposes:
    """Checks that <adjoint, tangent> is the same before a launch as after it."""

    def __init__(self, store, rows, numbers, scalars, reset):
        self._store, self._rows, self._numbers, self._reset = store, rows.__data__, numbers, reset
        self._kinds = {register_of(x): global_kind(x) for x in scalars}
        self._rng = np.random.default_rng(0)

    def check(self, program, depth):
        """Then check the adjoint in its turn, to a `depth`."""
        accesses = effects_of(program).accesses
        # Forward mode has no rule for the other reductions.
        others = {x.target for x in accesses if x.reduces and x.mode != "add"}
        targets = [x.target for x in accesses if any(map(is_real, x.target.slots))]
        shadows = {x: self._shadow(x) for x in dict.fromkeys(targets) if x not in others}
        passes = adjoint_of(program, shadows, shadows, shadows, keeps_markers=True).passes
        tangents, adjoints = ({x: self._random(x) for x in shadows.values()} for _ in range(2))
        after = self._run([tangent_program(program, shadows)], tangents) * self._flat(adjoints)
        before = self._run([x.program for x in passes], adjoints) * self._flat(tangents)
        assert abs(after.sum() - before.sum()) <= 2e-5 * np.abs([after, before]).max(initial=0)
        if depth > 1:
            (only,), reset = passes, self._reset
            self._reset = lambda: (reset(), self._load(adjoints))
            self.check(only.program, depth - 1)

    def _shadow(self, target):
        shadow = twin(target, f"d {target}")
        if target in self._kinds:
            self._kinds[shadow] = self._kinds[target]
        return shadow

    def _handle(self, target):
        if isinstance(target, Column):
            return field_for(target)
        return global_for(target, self._kinds[target])

    def _floats(self, array):
        views = worlds.leaf_views(array, array.ndim)
        return [view for view in views if view.dtype.kind == "f"]

    def _random(self, shadow):
        array = np.array(self._store[self._handle(shadow)])
        for view in self._floats(array):
            view[...] = self._rng.normal(size=view.shape)
        return array

    def _flat(self, arrays):
        views = (view.ravel() for array in arrays.values() for view in self._floats(array))
        return np.concatenate([np.zeros(0), *views])

    def _load(self, arrays):
        for target, array in arrays.items():
            self._store[self._handle(target)] = array

    def _run(self, programs, arrays):
        self._reset()
        self._load(arrays)
        for program in programs:
            body = without_dead_code(unmarked(program.body))
            code = library_code(dataclasses.replace(program, body=body))
            with self._rows.context.access("a test"):
                self._rows.plan(code).run(*self._numbers)
        return self._flat({x: np.array(self._store[self._handle(x)]) for x in arrays})


def differentiable(kernel, rows):
    with kernel._inspected(rows.__data__, (), {}) as staged:
        return staged.differentiable()


# Values wrap as usual, and so stay exact, but have a slope.
SLOPED = """\
import relalg


def tame(x):
    return type(x)(Int8(Int32(x * 4))) * 0.25 + (x - stop_gradient(x)) / 8


def sqrt(x):
    return relalg.sqrt(x + 1)"""


@pytest.mark.parametrize("seed", seeds(6))
def test_an_adjoint_is_the_transpose_of_the_tangent(seed, device, tmp_path, monkeypatch):
    monkeypatch.setattr(worlds, "PRELUDE", SLOPED)
    world = worlds.World(seed, tmp_path, kernels=3)
    store = world.fill(Store(device))
    scalars = [world.find(x) for x in world.schema.globals]
    for kernel in world.kernels:
        launch = world.launch(kernel)
        rows = launch.rows(store)
        checker = Transposes(store, rows, launch.arguments, scalars, lambda: world.load(store))
        checker.check(differentiable(kernel, rows), depth=1)


@pytest.mark.devices("python", "cpu")
@pytest.mark.parametrize("seed", seeds(4))
def test_an_adjoint_can_be_differentiated_in_both_modes(seed, device, tmp_path):
    smooth = Smooth(seed, "Float64", device, tmp_path)
    module, rows = smooth.module, smooth.nodes
    scalars = module.gains, module.sums, module.least
    checker = Transposes(smooth.store, rows, (), scalars, lambda: smooth.load(smooth.floats))
    checker.check(differentiable(module.work, rows), depth=2)
