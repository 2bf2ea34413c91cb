"""What the prover takes for granted about arithmetic, against what really runs."""

from __future__ import annotations

import itertools

import numpy as np
import pytest
import z3
from support.proofs import refutation, verdict

from relalg import (
    Field,
    Float32,
    Int32,
    Relation,
    Row,
    Store,
    Vec4f,
    abort,
    invariant,
    maximum,
    operation,
)
from relalg.proofs import numbers, terms
from relalg.proofs.solver import Z3Solver
from relalg.staging import ir
from relalg.staging.ir import operations
from relalg.staging.ir.types import Scalar

FLOATS = [-np.inf, -1.5, -1e-45, -0.0, 0.0, 1e-45, 0.1, np.inf, np.nan]
INTEGERS = [-128, -127, -1, 0, 1, 127]


class Jars(Relation):
    share: Field[Jars, Float32]


class Dials(Relation):
    turn: Field[Dials, Int32]


class Frames(Relation):
    sides: Field[Frames, Vec4f]


def area(sides):
    return sides[0] * sides[1] - sides[2] * sides[3]


@invariant
def is_a_share(j: Row[Jars]):
    assert 0.1 <= j.share <= 1


@invariant
def is_odd(d: Row[Dials]):
    assert d.turn % 2 == 1


@invariant
def is_upright(f: Row[Frames]):
    assert area(f.sides) >= 0


@pytest.mark.parametrize(("kind", "values"), [(Scalar.F32, FLOATS), (Scalar.I8, INTEGERS)])
@pytest.mark.parametrize("name", ["neg", "abs", "min", "max", "minimum", "maximum"])
def test_signs_and_extremes_agree_with_the_oracle(name, kind, values):
    count = 1 if name in ("neg", "abs") else 2
    node = ir.Op(kind, name, args=(ir.Input(kind),) * count)
    for args in itertools.product(map(kind.dtype.type, values), repeat=count):
        found = numbers._exactly(node, [numbers.encode(x, kind) for x in args])
        with np.errstate(all="ignore"):
            wanted = operations.evaluate(node, args)
        assert repr(numbers.decode(found, kind)) == repr(wanted), args


def test_a_bound_on_a_float_argument_holds_once_it_is_stored():
    @operation
    def pour(j: Row[Jars], share: float):
        if not 0.1 <= share <= 1:
            abort()
        j.share = share

    @operation
    def overfill(j: Row[Jars], share: float):
        if not 0.1 <= share <= 2:
            abort()
        j.share = share

    @operation
    def lets_nan_in(j: Row[Jars], share: float):
        if share < 0.1 or share > 1:
            abort()
        j.share = share

    assert verdict(pour) is None
    assert "is_a_share" in refutation(overfill)
    assert "nan" in refutation(lets_nan_in)


def test_a_maximum_keeps_bounds_unless_it_passes_nan_on():
    @operation
    def level(j: Row[Jars], other: Row[Jars]):
        j.share = maximum(j.share, abs(-other.share))

    @operation
    def top_up(j: Row[Jars], share: Float32):
        j.share = maximum(j.share, min(share, 1))

    assert verdict(level) is None
    assert "nan" in refutation(top_up)


def test_a_case_has_plain_integers():
    @operation
    def scale(d: Row[Dials], factor: Int32):
        d.turn = d.turn * factor

    message = refutation(scale)
    assert "Dials: 1 row\n" in message
    assert not any(len(word) > 1 for word in message.split("), on")[1].split() if word.isdigit())


def test_a_case_names_an_outside_field_in_full():
    class Cups(Relation):
        pass

    fields = [Field(Cups, Int32)]

    @invariant
    def is_empty(c: Row[Cups]):
        assert fields[0][c] == 0

    @operation
    def fill(c: Row[Cups]):
        fields[0][c] = 1

    assert "with Cups[0]: the field made at test_numbers.py:" in refutation(fill)


@pytest.mark.devices("cpu", "python")
def test_a_guard_and_an_invariant_round_alike(device):
    @operation
    def shape(f: Row[Frames], sides: Vec4f):
        if not area(sides) >= 0:
            abort()
        f.sides = sides

    store = Store(device)
    frames = store.add(Frames, 50)
    for frame, (a, b) in zip(frames, np.random.default_rng(0).random((50, 2)), strict=True):
        assert shape(frame, Vec4f(a, b, a, b))
    store[Frames.sides] = store[Frames.sides]
    store.check()


def test_a_solver_hands_back_each_term_that_it_keeps(monkeypatch):
    solver, term = Z3Solver(1000), terms.variable(terms.INT)
    for i in range(50):
        term = terms.ite(terms.less(term, terms.number(i)), terms.number(i), term)
    solver.check([terms.less(term, terms.number(0))], 1000)
    kept, freed, release = len(solver._kept), [], z3.Z3_dec_ref
    monkeypatch.setattr(z3, "Z3_dec_ref", lambda *args: freed.append(release(*args)))
    del solver
    assert len(freed) == kept > 100
