"""A kernel is staged again when a binding that it read changes, and only then."""

import copy
import functools
import importlib
import os
import sys
from types import SimpleNamespace
from typing import Literal

import numpy as np
import pytest
from support.scalars import XS, Samples, launched, samples
from support.sources import import_source

from relalg import Float64, RestagingWarning, StaleValueWarning, Var, Vec, kernel

SCALE = 1
STAGINGS = 0


def sees(change, read, device):
    """What the first row gets from `read()`, before and after a change."""

    @kernel
    def fill(r):
        r.out = read()

    before = launched(fill, device)[0]
    change()
    return before, launched(fill, device)[0]


def test_a_module_global(device, monkeypatch):
    assert sees(lambda: monkeypatch.setitem(globals(), "SCALE", 2), lambda: SCALE, device) == (1, 2)


@pytest.mark.filterwarnings("error::relalg.RestagingWarning")
def test_a_literal_that_is_made_elsewhere_restages_nothing():
    @kernel
    def fill(r):
        r.out = Vec[Literal[2], Float64](3)[0]

    for i in range(8):
        assert launched(fill, "python")[0] == 3
        Literal[f"not yet in the cache, {i}"]


def test_a_closure_variable(device):
    def change():
        nonlocal k
        k = 2

    k = 1
    assert sees(change, lambda: k, device) == (1, 2)


def test_attributes(device):
    cfg = SimpleNamespace(inner=SimpleNamespace(dt=1))
    assert sees(lambda: setattr(cfg.inner, "dt", 2), lambda: cfg.inner.dt, device) == (1, 2)
    other = SimpleNamespace(dt=3)
    assert sees(lambda: setattr(cfg, "inner", other), lambda: cfg.inner.dt, device) == (2, 3)


@pytest.mark.parametrize(
    "read", [lambda d: d["k"], lambda d: d.get("k"), lambda d: sum(d.values())]
)
def test_the_items_of_a_dict(device, read):
    cfg = {"k": 1}
    assert sees(lambda: cfg.update(k=2), lambda: read(cfg), device) == (1, 2)


@pytest.mark.parametrize("made_inside", [False, True])
@pytest.mark.parametrize(
    ("wrap", "read"),
    [
        (lambda k: k, lambda x: x.member),
        (lambda k: lambda self: k, lambda x: x.member()),
        (lambda k: property(lambda self: k), lambda x: x.member),
        (lambda k: staticmethod(lambda: k), lambda x: x.member()),
        (lambda k: classmethod(lambda cls: k), lambda x: type(x).member()),
    ],
)
def test_the_members_of_a_class(device, made_inside, wrap, read):
    class Model:
        member = wrap(1)

    def change():
        Model.member = wrap(2)

    model = Model()
    assert sees(change, lambda: read(Model() if made_inside else model), device) == (1, 2)


def test_a_function_without_source(device):
    names, cfg = {"K": 1}, SimpleNamespace(dt=10)
    exec("def inner(): return K\ndef read(cfg): return inner() + cfg.dt", names)
    read = names["read"]
    assert sees(lambda: names.update(K=2), lambda: read(cfg), device) == (11, 12)
    assert sees(lambda: setattr(cfg, "dt", 20), lambda: read(cfg), device) == (12, 22)


def test_a_function_behind_a_foreign_decorator(device, monkeypatch):
    read = functools.lru_cache(maxsize=0)(lambda: SCALE)
    assert sees(lambda: monkeypatch.setitem(globals(), "SCALE", 2), read, device) == (1, 2)


def test_code_swapped_in_place(device):
    def read():
        return 1

    def newer():
        return 2

    assert sees(lambda: setattr(read, "__code__", newer.__code__), read, device) == (1, 2)


def test_a_function_edited_and_reloaded(device, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    path = tmp_path / "edited.py"
    module = import_source(path, "def f(x):\n    return 1 if x < 0 else 0\n")

    @kernel
    def apply(r):
        r.out = module.f(r.x)

    assert launched(apply, device) == [x < 0 for x in XS]
    path.write_text("def f(x):\n    return 20 if x > 1 else 0\n")
    assert launched(apply, device) == [x < 0 for x in XS]
    importlib.reload(module)
    assert launched(apply, device) == [20 * (x > 1) for x in XS]


def test_parameters_and_equal_values_do_not_restage(device):
    stagings, cfg = [], SimpleNamespace(dt=0.5, get=None)

    class Model:
        def scale(self):
            return cfg.dt

    model = Model()

    @kernel
    def apply(r, k: float):
        stagings.append(1)
        r.out = k * model.scale()

    for k in range(8):
        cfg.dt = float("0.5")
        assert launched(apply, device, k)[0] == k / 2
    assert stagings == [1]


def test_frequent_restaging_warns(device):
    @kernel
    def apply(r):
        r.out = time

    _, rows = samples(device)
    for time in range(5):  # noqa: B007 - the kernel reads it
        apply(rows)
    time = 5
    with pytest.warns(RestagingWarning, match="each time that time changes.*parameter") as caught:
        apply(rows)
    assert caught[0].filename == __file__


def test_a_second_attempt_does_not_repeat_side_effects(device, monkeypatch):
    monkeypatch.setitem(globals(), "STAGINGS", 0)
    log, count = [], 0

    def body(r):
        global STAGINGS
        nonlocal count
        STAGINGS, count = STAGINGS + 1, count + 1
        log.append(1)
        widened = Var(0)
        widened.value = r.x
        r.out = STAGINGS + count + len(log)

    assert launched(body, device)[0] == 3


def test_the_defaults_of_the_kernel_itself(device):
    def body(r, a=1.0, *, b=10.0):
        r.out = a + b

    apply = kernel(body)
    assert launched(apply, device)[0] == 11
    body.__defaults__, body.__kwdefaults__["b"] = (2.0,), 20.0
    assert launched(apply, device)[0] == 22


def test_an_attribute_of_a_store():
    store, _ = samples("python")
    store.dt = 1
    assert sees(lambda: setattr(store, "dt", 2), lambda: store.dt, "python") == (1, 2)


def test_the_environment(monkeypatch):
    for read in (lambda: int(os.environ["GAIN"]), lambda: int(os.getenv("GAIN"))):
        monkeypatch.setenv("GAIN", "1")
        assert sees(lambda: monkeypatch.setenv("GAIN", "2"), read, "python") == (1, 2)


def test_an_object_that_staging_made_and_left_outside():
    cfg = SimpleNamespace(table=None)

    def read():
        if cfg.table is None:
            cfg.table = [1]
        return cfg.table[0]

    assert sees(lambda: cfg.table.__setitem__(0, 2), read, "python") == (1, 2)


def test_a_cached_function_is_followed_as_python_would():
    cfg = SimpleNamespace(dt=1)
    cached = functools.cache(lambda k: k * cfg.dt)
    assert sees(lambda: setattr(cfg, "dt", 2), lambda: cached(1), "python") == (1, 1)
    assert sees(cached.cache_clear, lambda: cached(1), "python") == (1, 2)


def test_a_table_that_the_row_indexes(device):
    table = np.arange(100.0)

    @kernel
    def look_up(r):
        r.out = table[r.n]

    assert launched(look_up, device)[0] == 3
    table *= 2
    assert launched(look_up, device)[0] == 6


def test_a_method_of_a_row_that_code_without_source_reaches(monkeypatch):
    names = {}
    exec("def read(rows): return [r for r in rows][0].gain()", names)
    monkeypatch.setattr(Samples, "gain", lambda self: SCALE, raising=False)

    @kernel
    def apply(r):
        r.out = names["read"]([r])

    assert launched(apply, "python")[0] == 1
    monkeypatch.setitem(globals(), "SCALE", 2)
    assert launched(apply, "python")[0] == 2


@pytest.mark.parametrize("has_source", [True, False])
def test_state_beside_what_was_read_does_not_restage(has_source, tmp_path):
    text = """
import dataclasses, enum, functools, logging, typing
class Mode(enum.Enum): A, B = 1, 2
@functools.cache
def weight(k): return k
def gain(sim): return sim.dt * sim.options["k"] * sim.state[0] * sim.history[0]
@dataclasses.dataclass
class Wrapper: sim: object
class Named(typing.NamedTuple): sim: object
@functools.lru_cache(maxsize=2)
def evicted(k): return [k]
def read(given):
    sim = given
    logging.getLogger('steady').debug('at %s', len(sim.state))
    sim.stagings.append(1)
    return gain(sim) if sim.mode == Mode.A and sim.bodies else 0
def loop(sim):
    unit = sum(evicted(k)[0] for k in range(4)) / 6 * Wrapper(sim).sim.dt / Named(sim).sim.dt
    return sum(b.mass for _, b in zip("ab", sim.bodies)) * weight(1) * unit
"""
    names = vars(import_source(tmp_path / "steady.py", text)) if has_source else {}
    exec("" if has_source else text, names)
    body = SimpleNamespace(mass=1, hits=0)
    sim = SimpleNamespace(dt=2, time=0, options={"k": 3}, state=np.ones(2), history=[1])
    sim.stagings, sim.mode, sim.bodies = [], names["Mode"].A, [body]

    @kernel
    def apply(r):
        r.out = names["read"](sim) * (names["loop"](sim) if has_source else 1)

    for step in range(8):
        assert launched(apply, "python")[0] == 6
        sim.time = sim.options["step"] = sim.state[1] = step
        body.hits = step * has_source
        sim.history.append(names["weight"](step))
    assert sim.stagings == [1]


def test_too_many_objects_to_watch_give_a_warning():
    big = [[i] for i in range(20_000)]

    @kernel
    def apply(r):
        r.out = copy.copy(big)[1][0]

    with pytest.warns(StaleValueWarning, match="a list.*10,000 objects"):
        assert launched(apply, "python")[0] == 1
