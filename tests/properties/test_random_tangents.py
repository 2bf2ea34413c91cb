"""The tangents of random kernels agree with differences, wherever those show no kink."""

import dataclasses

import numpy as np
import pytest
from support.devices import waiting_store
from support.worlds import World

from relalg import Field, Global, Store
from relalg.kernels.kernel import derived_kernel
from relalg.staging import ir
from relalg.staging.derivatives.forward import tangent_program
from relalg.staging.passes.unmark import unmarked
from relalg.typed.fields import column_of
from relalg.typed.globals import global_kind, register_of

STEP = 2.0**-8  # the data are multiples of 1/4


def global_like(other):
    return Global(global_kind(other).python)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [4, 5, 7, 10])  # in most others, no float that changes is smooth
def test_tangents_equal_differences(seed, tmp_path, device):
    world, rng = World(seed, tmp_path), np.random.default_rng(seed)
    world.module.tame = lambda x: x  # it rounds, which leaves no derivative
    start = world.fill(Store("python"))
    members = [
        member
        for member in world.schema.fields + world.schema.globals
        if all(leaf.type in ("Float32", "Float64") for leaf in member.kind.leaves)
        if member.kind.family != "struct"
    ]
    things = [*map(world.find, members)]
    shadows = {
        x: Field(getattr(world.module, m.table), x.kind) if m.table else global_like(x)
        for x, m in zip(things, members, strict=True)
    }
    directions = {x: rng.integers(-2, 3, np.shape(start[x])) for x in things}
    target_of = {x: (column_of if isinstance(x, Field) else register_of) for x in things}
    compared = 0
    for kernel in world.kernels:
        launch, skipped = world.launch(kernel), set()

        def with_tangents(program, _, skipped=skipped):
            skipped.update(
                getattr(node, "column", None) or node.register
                for node in ir.walk(program.body)
                if getattr(node, "reduction", None) not in (None, "add")
            )
            pairs = ((target(x), target(shadows[x])) for x, target in target_of.items())
            program = tangent_program(program, {a: b for a, b in pairs if a not in skipped})
            return dataclasses.replace(program, body=unmarked(program.body))

        def moved(step, launch=launch):
            other = world.fill(Store("python"))
            for x in things:
                other[x] = np.array(start[x], float) + step * directions[x]
            launch(other)
            return {x: np.array(other[x], float) for x in things}

        store = world.fill(waiting_store(device))
        for x in things:  # off the ties, in a way that is the same for all the runs
            store[x] = np.array(start[x], float) + 3 * STEP * directions[x]
            store[shadows[x]] = directions[x]
        dataclasses.replace(launch, kernel=derived_kernel(kernel, "tangents", with_tangents))(store)
        before, here, after = (moved(k * STEP) for k in (2, 3, 4))
        for x in things:
            if target_of[x](x) not in skipped:
                left, right = (here[x] - before[x]) / STEP, (after[x] - here[x]) / STEP
                is_smooth = np.isclose(left, right, 1e-2, 1e-2) & (np.abs(here[x]) < 1e3)
                found, expected = np.array(store[shadows[x]]), (left + right) / 2
                np.testing.assert_allclose(found[is_smooth], expected[is_smooth], 2e-2, 2e-2)
                compared += (is_smooth & (left != directions[x]) & (left != 0)).sum()
    assert compared > 10
