"""The cache of staged code, and kernels that a pass makes from other kernels."""

from __future__ import annotations

import dataclasses
import gc
import weakref

import numpy as np
import pytest

from relalg import (
    BVH,
    Box2,
    EffectError,
    Field,
    Float64,
    Graph,
    Int32,
    Relation,
    Row,
    SpatialHash,
    StagingError,
    Store,
    Vec2f,
    join,
    kernel,
    operation,
)
from relalg.frontend import specialiser
from relalg.frontend.specialiser import specialiser_of
from relalg.kernels.kernel import derived_kernel
from relalg.staging import ir
from relalg.staging.passes.rebuild import rebuild
from relalg.typed.fields import column_of


class Dots(Relation):
    x: Field[Dots, Float64]
    y: Field[Dots, Float64]
    z: Field[Dots, Float64]
    p: Field[Dots, Vec2f]
    next: Field[Dots, Row[Dots]]


class Others(Relation): ...


def launcher(kind):
    """A new kernel, join or operation that stores a static argument, and a way to run it."""

    def single(a: Row[Dots], field, name) -> None:
        field[a] = len(name)

    def double(a: Row[Dots], b: Row[Dots], field, name) -> None:
        if a == b:
            field[a] += len(name)

    made = join(double) if kind is join else kind(single)
    run = made.each if kind is operation else made
    return specialiser_of(made), lambda rows, *args: run(*[rows] * (1 + (kind is join)), *args)


@pytest.mark.parametrize("kind", [kernel, join, operation])
def test_variants_are_shared_bounded_and_dropped_with_their_fields(kind, monkeypatch):
    (cache, run), field = launcher(kind), Field(Dots, Float64)
    first, second = (Store("python").add(Dots, 2) for _ in range(2))
    run(first, field, "a")
    (known,) = cache.variants.values()
    run(second, field, "a")
    assert list(cache.variants.values()) == [known]
    del field
    assert not cache.variants
    monkeypatch.setattr(specialiser, "_MOST_VARIANTS", 2)
    for name in "abcde":
        run(first, Dots.x, name)
    assert len(cache.variants) == 3
    with pytest.raises(StagingError, match="of Dots, not of Others"):
        run(Store("python").add(Others, 1), Dots.x, "a")


@pytest.mark.parametrize("structure", ["tree", "grid"])
def test_a_join_and_its_indexes_do_not_keep_their_owner_waiting_for_the_collector(structure):
    class Simulation:
        def __init__(self):
            self.store, self.width = Store("python"), 2.0
            self.dots = self.store.add(Dots, 5)

        def step(self):
            @join
            def near(a: Row[Dots], b: Row[Dots]) -> None:
                a.y += self.width * b.x

            tree = BVH(lambda dot: Box2.around(dot.p * self.width))
            index = tree if structure == "tree" else SpatialHash(lambda d: Int32(d.x * self.width))
            near.using(index, index)(self.dots, self.dots)

    gc.disable()
    try:
        (simulation := Simulation()).step()
        reference = weakref.ref(simulation)
        del simulation
        assert reference() is None
    finally:
        gc.enable()


def storing_to(field):
    """A pass that sends every store to another field."""

    def replace(_, node):
        is_store = isinstance(node, ir.StoreField)
        return [dataclasses.replace(node, column=column_of(field)) if is_store else node]

    return lambda program, resolve: rebuild(program, replace)


def test_a_derived_kernel_runs_the_pass_on_each_variant_of_its_source(device):
    store, offset = Store(device), 1.0
    dots, store[Dots.x] = store.add(Dots, 3), [1, 2, 3]

    @kernel
    def scale(dot: Row[Dots], factor: float) -> None:
        dot.y = factor * dot.x + offset

    derived = derived_kernel(scale, "scale_to_z", storing_to(Dots.z))
    for factor in (3.0, 2.0):
        derived(dots, factor)
    assert (list(store[Dots.y]), list(store[Dots.z])) == ([0, 0, 0], [3, 5, 7])
    assert len(derived.writes(dots, Dots.z)) == 3
    assert repr(derived) == "<kernel scale_to_z>"

    offset, graph = 10.0, Graph(store)
    graph.call(derived, dots, 1.0)
    graph.call(scale, dots, 0.0)
    graph.run()
    assert (list(store[Dots.y]), list(store[Dots.z])) == ([10, 10, 10], [11, 12, 13])


def test_a_derived_kernel_is_checked_for_races():
    @kernel
    def shift(dot: Row[Dots]) -> None:
        dot.y = dot.next.x

    store = Store("python")
    dots, store[Dots.next] = store.add(Dots, 3), np.array([1, 2, 0])
    with pytest.raises(EffectError, match=r"in_place races on Dots\.x"):
        derived_kernel(shift, "in_place", storing_to(Dots.x))(dots)
