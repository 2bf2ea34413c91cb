"""Random query loops equal the oracle at any distribution of degrees, on every device and in an
exported library.

RELALG_TEST_SEEDS=100:400 runs those seeds instead of the usual few.
"""

import random

import pytest
from support import query_loops
from support.degrees import RESULTS, SHAPES, Arcs, Sites, graph, load, results, seen
from support.devices import COMPILED, WIDTHS, cpu_store, eager_store
from support.seeds import seeds
from support.sources import import_source

from relalg import Store, export
from relalg.typed.fields import column_of


def kernels_of(rng, path, count):
    sources = [query_loops.kernel_source(rng, f"step{i}") for i in range(count)]
    module = import_source(path, "\n".join([query_loops.HEAD, *sources]))
    return [getattr(module, f"step{i}") for i in range(count)]


def random_graph(rng, shape):
    return graph(shape, rng.choice([3, 40, 70]), rng.randint(500, 1300), rng.randrange(99))


@pytest.mark.slow
@pytest.mark.devices(*COMPILED)
@pytest.mark.parametrize("seed", seeds(12))
def test_a_device_equals_the_oracle(seed, tmp_path, device):
    rng = random.Random(seed)
    steps = kernels_of(rng, tmp_path / f"loops_{seed}.py", 3)
    values = random_graph(rng, list(SHAPES)[seed % len(SHAPES)])
    oracle, store = Store("python"), eager_store(device, WIDTHS[seed % 3], threads=1 + seed % 5)
    both = [load(each, values) for each in (oracle, store)]
    if rng.random() < 0.25:
        store._context.storage.expect_changes([column_of(Arcs.tail)])
    for step in steps:
        chosen = values[Sites.mark] % rng.choice([1, 1, 3]) == 0
        for sites in both:
            step(sites.where(chosen))
        assert results(store) == results(oracle), step.__name__


@pytest.mark.slow
@pytest.mark.parametrize("seed", seeds(3))
def test_a_library_equals_the_oracle_on_other_degrees(seed, tmp_path):
    rng, example = random.Random(seed), cpu_store(WIDTHS[seed % 3])
    steps = kernels_of(rng, tmp_path / f"exported_loops_{seed}.py", 4)
    sites = load(example, random_graph(rng, list(SHAPES)[seed % len(SHAPES)]))
    module = export.Module("loops", example)
    module.name(seen=seen)
    for step in steps:
        module.kernel(step.__name__, step, sites)
    library = export.load(module.write(tmp_path))
    for shape in SHAPES:
        sites = load(oracle := Store("python"), values := random_graph(rng, shape))
        sizes = {"Sites": len(sites), "Arcs": len(values[Arcs.tail])}
        store = library.store(sizes, threads=rng.randint(2, 5))
        for field, array in values.items():
            store[column_of(field).name] = array
        store["Sites.best"] = oracle[RESULTS[-1]]
        for step in steps:
            step(sites)
            store.run(step.__name__)
            found = [store[column_of(field).name].tolist() for field in RESULTS]
            assert [*found, store["seen"]] == results(oracle), (shape, step.__name__)
