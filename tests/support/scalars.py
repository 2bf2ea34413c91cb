"""Runs a function of a float and an int both as a kernel and as plain Python."""

from __future__ import annotations

import numpy as np

from relalg import Field, Float64, Int64, Relation, kernel
from relalg.staging.stage import stage
from support.devices import waiting_store

XS = [-2.5, -1.0, 0.0, 0.5, 1.0, 2.0, 3.25, 7.0, -0.75, 4.0, 1.5]
NS = [3, 0, -2, 5, 1, 2, 4, -1, 0, 3, 6]


class Samples(Relation):
    x: Field[Samples, Float64]
    n: Field[Samples, Int64]
    out: Field[Samples, Float64]


def samples(device):
    store = waiting_store(device)
    rows = store.add(Samples, len(XS))
    store[Samples.x], store[Samples.n] = XS, NS
    return store, rows


def launched(body, device, *args):
    """The field `out`, after a kernel or a function of a row has run."""
    store, rows = samples(device)
    (body if hasattr(body, "__wrapped__") else kernel(body))(rows, *args)
    return store[Samples.out].tolist()


def as_kernel(function):
    @kernel
    def apply(r):
        r.out = Float64(function(r.x, r.n))

    return apply


def plain(function):
    return [float(function(x, n)) for x, n in zip(XS, NS, strict=True)]


def agree(function, device):
    found = launched(as_kernel(function), device)
    np.testing.assert_allclose(found, plain(function), rtol=1e-13, atol=1e-13)


class Cases(list):
    """Collects functions to parametrise a test with."""

    def __call__(self, function):
        self.append(function)
        return function

    def saying(self, message):
        def add(function):
            function.message = message
            return self(function)

        return add


def staged(body, relation=Samples):
    return stage(body.__name__, body, relation.__table__, lambda _: ([], {}), lambda table: table)
