from __future__ import annotations

import numpy as np
import pytest

from relalg import DataError, Field, Float32, Relation, RestagingWarning, Store
from relalg.backends.cpu.runtime import jit


class Points(Relation):
    x: Field[Points, Float32]


def points(device):
    store = Store(device)
    rows = store.add(Points, 40)
    store[Points.x] = np.arange(40)
    return rows


def test_a_changing_argument_compiles_nothing_new(monkeypatch):
    rows, texts, load = points("cpu"), set(), jit.load
    rows.where(lambda p, limit: p.x > limit, 0.5)
    monkeypatch.setattr(jit, "load", lambda text, *rest: (texts.add(text), load(text, *rest))[1])
    for k in range(20):
        found = rows.where(lambda p, limit: p.x > limit, k + 0.5)
        assert found.ids().tolist() == list(range(k + 1, 40))
    assert len(texts) == 1


def test_a_changing_constant_warns():
    rows = points("python")

    def sweep():
        return [len(rows.where(lambda p: p.x < k)) for k in range(20)]  # noqa: B023

    with pytest.warns(RestagingWarning, match="Pass that as an argument"):
        assert sweep() == list(range(20))


def test_a_mask_takes_no_arguments():
    with pytest.raises(DataError, match="no further arguments"):
        points("python").where(np.ones(40, bool), 1)
