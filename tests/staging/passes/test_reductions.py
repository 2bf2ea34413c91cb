"""Every spelling of a reduction, against a Python loop over the rows."""

from __future__ import annotations

import math
from types import SimpleNamespace

import numpy as np
import pytest
from support.sources import import_source

from relalg import Bool, Field, Float32, Float64, Global, Int32, Relation, Row, Store, Vec3d, kernel


class Bins(Relation):
    f: Field[Bins, Float64]
    i: Field[Bins, Int32]
    b: Field[Bins, Bool]
    v: Field[Bins, Vec3d]


class Items(Relation):
    bin: Field[Items, Row[Bins]]
    x: Field[Items, Float64]
    n: Field[Items, Int32]


BINS, XS, NS = [0, 1, 0, 0, 1], [0.5, -4.0, 2.0, -0.25, 8.0], [6, 3, 12, 7, -2]
START = {"f": 1.5, "i": 14, "b": False}
FORMS = [
    ("f", "T += r.x; T = r.x + T; T -= 2 * r.x; T = 1 + T - r.x + r.n"),
    ("f", "T *= r.x; T = 2 * T; T /= r.x * 4; T = r.x * T / 2"),
    ("f", "T = minimum(T, r.x); T = minimum(2 * r.x, T)"),
    ("f", "T = maximum(maximum(r.x, T), 1.75)"),
    ("f", "T = max(T, r.x, 1.75); T = max(-r.x, T)"),
    ("f", "T += r.x if r.n > 3 else 1"),
    ("f", "for _ in range(r.n): T += r.x"),
    ("f", "for k in range(40): T += r.x * k"),
    ("i", "T += r.n; T -= 1"),
    ("i", "T &= r.n"),
    ("i", "T = r.n | T"),
    ("i", "T ^= r.n"),
    ("b", "T |= r.x > 3"),
    ("b", "T ^= r.n > 0"),
]


@pytest.mark.parametrize(("name", "form"), FORMS)
def test_into_fields_and_globals(name, form, device, tmp_path):
    lines = (form.replace("T", target) for target in (f"r.bin.{name}", "g.value"))
    text = "from relalg import minimum, maximum\ndef body(r, g):\n    " + "\n    ".join(lines)
    module = import_source(tmp_path / "reduces.py", text)
    store, g = Store(device), Global({"f": Float64, "i": Int32, "b": Bool}[name], START[name])
    store.add(Bins, 3)
    items = store.add(Items, len(BINS))
    store[Items.bin], store[Items.x], store[Items.n] = BINS, XS, NS
    store[getattr(Bins, name)] = START[name]
    kernel(module.body)(items, g)

    module.minimum, module.maximum = min, max
    bins, whole = [SimpleNamespace(**START) for _ in range(3)], SimpleNamespace(value=START[name])
    for k, x, n in zip(BINS, XS, NS, strict=True):
        module.body(SimpleNamespace(bin=bins[k], x=x, n=n), whole)
    assert store[getattr(Bins, name)].tolist() == [getattr(each, name) for each in bins]
    assert store[g] == whole.value


def test_on_components(device):
    @kernel
    def add(r):
        r.bin.v.x += r.x
        r.bin.v[r.n % 3] += 1
        r.bin.v -= Vec3d(0, 0, r.x)

    store = Store(device)
    store.add(Bins, 2)
    items = store.add(Items, len(BINS))
    store[Items.bin], store[Items.x], store[Items.n] = BINS, XS, NS
    add(items)
    expected = np.zeros((2, 3))
    np.add.at(expected, BINS, np.outer(XS, [1, 0, -1]) + np.eye(3)[np.mod(NS, 3)])
    assert store[Bins.v].tolist() == expected.tolist()


def test_max_skips_a_later_nan_as_python_does(device):
    largest = Global(Float32, -math.inf)

    @kernel
    def find(r):
        largest.value = max(largest.value, Float32(r.x))

    store = Store(device)
    items = store.add(Items, 3)
    store[Items.x] = [-3, math.nan, -2]
    find(items)
    assert store[largest] == -2
