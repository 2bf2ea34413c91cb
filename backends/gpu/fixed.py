"""The shaders that come from no kernel: fills, copies, and the decisions of a graph."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import TypeAlias

from relalg.backends.gpu import status
from relalg.backends.gpu.frame import ShaderBuilder
from relalg.backends.memory import Packing
from relalg.backends.needs import Word
from relalg.staging import ir
from relalg.staging.ir.shaders import Address, Shader
from relalg.staging.ir.types import Scalar

Slots: TypeAlias = tuple[tuple[int, Packing, int], ...]  # an operand, a place in it, and a size
EXCHANGED = 16  # bytes a thread
_BITS = {1: Scalar.U8, 2: Scalar.U16, 4: Scalar.U32}


def _operands(f: ShaderBuilder, count: int) -> list[int]:
    return [f.binding(Word.OPERAND, i) for i in range(count)]


def _pieces(f: ShaderBuilder, slots: Slots) -> Iterator[tuple[Scalar, Address, list[ir.Value]]]:
    """Each slot as unsigned integers of up to 32 bits, which any device can move unchanged."""
    for operand, packing, size in slots:
        _operands(f, operand + 1)
        address, *terms = f.slot(f.binding(Word.OPERAND, operand), packing, size, f.thread)
        for start in range(0, size, 4):
            yield _BITS[min(size, 4)], replace(address, offset=address.offset + start), terms


@functools.lru_cache(256)
def fill(slots: Slots) -> Shader:
    """A shader that fills slots. It takes each slot's value, four bytes to a uniform."""
    f, values = ShaderBuilder(), []
    for kind, address, terms in _pieces(f, slots):
        values.append(ir.Input(kind))
        f.put(address, *terms, values[-1])
    return f.shader("fill", values)


@functools.lru_cache(256)
def copy(sources: Slots, targets: Slots) -> Shader:
    f = ShaderBuilder()
    values = [f.fetch(kind, address, *terms) for kind, address, terms in _pieces(f, sources)]
    for (_, address, terms), value in zip(_pieces(f, targets), values, strict=True):
        f.put(address, *terms, value)
    return f.shader("copy", ())


@functools.cache
def exchange() -> Shader:
    f = ShaderBuilder()
    a, b = _operands(f, 2)
    with f.scope() as end:
        f.test_predicate(end)
        for offset in range(0, EXCHANGED, 4):
            places = [Address(binding, offset, (EXCHANGED,)) for binding in (a, b)]
            values = [f.fetch(Scalar.U32, place, f.thread) for place in places]
            for place, value in zip(places, reversed(values), strict=True):
                f.put(place, f.thread, value)
    return f.shader("swap", ())


def _flag(f: ShaderBuilder) -> ir.Value:
    return f.cast(f.fetch(Scalar.BOOL, Address(f.binding(Word.OPERAND, 0))), Scalar.I32)


@functools.cache
def branch() -> Shader:
    """A shader that sets the given predicate if its operand is true, and otherwise the next one."""
    f, first = ShaderBuilder(), ir.Input(Scalar.I32)
    predicates = first, f.op("add", first, 1)
    for predicate in predicates:
        f.put(status.WORD, predicate, f.const(0))
    with f.scope() as end:
        f.test_predicate(end)
        f.put(status.WORD, f.op("sub", predicates[1], _flag(f)), f.const(1))
    return f.shader("when", [first])


@functools.cache
def begin_turns() -> Shader:
    """A shader that starts a batch of a loop. It takes the most turns that the batch may make."""
    f, room = ShaderBuilder(), ir.Input(Scalar.I32)
    for index, value in (status.GOING, f.const(1)), (status.TURNS, f.const(0)), (status.ROOM, room):
        f.put(status.word(index), value)
    return f.shader("loop_while", [room])


@functools.cache
def next_turn() -> Shader:
    """A shader that counts a turn if its operand is true and there is room, or ends the loop."""
    f = ShaderBuilder()
    with f.scope() as end:
        f.test_predicate(end)
        holds = _flag(f)
        turns, room = (f.fetch(Scalar.I32, status.word(i)) for i in (status.TURNS, status.ROOM))
        going = f.op("and", holds, f.cast(f.op("lt", turns, room), Scalar.I32))
        f.put(status.word(status.HOLDS), holds)
        f.put(status.word(status.GOING), going)
        f.put(status.word(status.TURNS), f.op("add", turns, going))
    return f.shader("loop_while", ())
