"""A kernel is staged again when a binding that it read changes, and only then."""

import functools
import importlib
import sys
from types import SimpleNamespace

import pytest
from support.scalars import XS, launched, samples
from support.sources import import_source

from relalg import RestagingWarning, Var, kernel

SCALE = 1
STAGINGS = 0


def sees(change, read, device):
    """What the first row gets from `read()`, before and after a change."""

    @kernel
    def copy(r):
        r.out = read()

    before = launched(copy, device)[0]
    change()
    return before, launched(copy, device)[0]


def test_a_module_global(device, monkeypatch):
    assert sees(lambda: monkeypatch.setitem(globals(), "SCALE", 2), lambda: SCALE, device) == (1, 2)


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
