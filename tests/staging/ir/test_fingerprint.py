import dataclasses

import numpy as np

from relalg.staging import ir
from relalg.staging.ir.builder import Builder
from relalg.staging.ir.fingerprint import fingerprint
from relalg.staging.ir.types import Column, Scalar
from relalg.staging.ir.unit import ITEMS


def scaling(factor=2.0, *, in_place=True, kind="items"):
    source, other = (Column("x", ITEMS, (Scalar.F32,), None) for _ in range(2))
    c = Builder(kind)
    c.store(source if in_place else other, c.item, c.load(source, c.item) * factor)
    return c.program("scale")


def test_programs_written_alike_have_one_fingerprint():
    assert fingerprint(scaling()) == fingerprint(scaling())


def test_any_difference_in_meaning_shows():
    factors = 2.0, np.nextafter(np.float32(2), np.float32(3)), 0.0, -0.0
    programs = [*map(scaling, factors), scaling(in_place=False), scaling(kind="task")]
    prints = [*map(fingerprint, programs), fingerprint(programs[0], about=lambda _: "a view")]
    prints += fingerprint([1], 2), fingerprint([1, 2])
    assert len(set(prints)) == len(prints)


def test_blocks_may_nest_deeply():
    def nested(depth):
        body = ()
        for _ in range(depth):
            body = (ir.Loop(blocks=(body,)),)
        return dataclasses.replace(scaling(), body=body)

    assert fingerprint(nested(2000)) != fingerprint(nested(2001))
