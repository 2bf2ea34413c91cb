"""However a kernel reaches Python's state, each launch sees it as plain Python does."""

import random
import sys
import types

import pytest
from support.captures import CALLERS, HOLDERS, INNERMOST, ROOTS, module_text
from support.scalars import Samples, samples
from support.seeds import seeds
from support.sources import import_source

from relalg import Graph, StaleValueWarning, kernel

pytestmark = pytest.mark.filterwarnings("ignore::relalg.RestagingWarning")


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "captured_settings", None)
    names = (tmp_path / f"captured_{i}.py" for i in range(10**6))

    def load(text, has_source):
        if has_source:
            return import_source(next(names), text)
        module = types.ModuleType("captured")
        exec(text, vars(module))
        return module

    return load


def check_launches(module, depths, device, text):
    @kernel
    def copy(r):
        r.out = module.read()

    store, rows = samples(device)
    copy(rows)
    assert store[Samples.out][0] == module.read() == 1, text
    for number, depth in enumerate(depths, 2):
        module.change(depth, float(number))
        copy(rows)
        assert store[Samples.out][0] == module.read() == number, (depth, text[-600:])


def random_module(rng):
    holders = [rng.choice(ROOTS), *rng.choices(HOLDERS, k=rng.randrange(4))]
    holders += rng.choices(INNERMOST, k=rng.randrange(2))
    reads = [rng.choice(holder.reads) for holder in holders]
    return module_text(holders, reads, rng.choice(CALLERS)), len(holders)


@pytest.mark.sampled
@pytest.mark.parametrize("has_source", [True, False])
@pytest.mark.parametrize("holder", HOLDERS + INNERMOST, ids=lambda holder: holder.make)
def test_every_route_into_one_holder(load, holder, has_source):
    for read in holder.reads:
        text = module_text([ROOTS[0], holder], ["root", read], CALLERS[0])
        check_launches(load(text, has_source), [1, 0, 1], "python", text)


@pytest.mark.devices("cpu")
@pytest.mark.parametrize("seed", seeds(12))
def test_random_routes_through_nested_holders(load, device, seed):
    rng = random.Random(seed)
    for _ in range(8):
        text, depth = random_module(rng)
        check_launches(load(text, rng.random() < 0.7), rng.choices(range(depth), k=4), device, text)


@pytest.mark.parametrize("seed", seeds(12))
def test_a_recorded_number_is_not_frozen_in_silence(load, seed):
    @kernel
    def fill(r, value: float):
        r.out = value

    rng = random.Random(seed)
    for _ in range(8):
        text, depth = random_module(rng)
        module = load(text, True)
        store, rows = samples("python")
        graph = Graph(store)
        graph.call(lambda module=module, rows=rows: fill(rows, float(module.read())))
        graph.run()
        module.change(rng.randrange(depth), 2.0)
        with pytest.warns(StaleValueWarning):
            graph.run()
        assert store[Samples.out][0] == 1
