"""Stream compaction: queues the lanes that pass a test, so that the rest runs on full vectors."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import TypeAlias

from relalg.backends.cpu.arithmetic import element
from relalg.backends.cpu.lanes import Lanes
from relalg.backends.cpu.llvm import I32, I64, LlvmValue, Type, constant, constants
from relalg.backends.cpu.unchecked_stores import compressor
from relalg.staging.ir import types

_LENGTH = 256  # items that wait before any is run, so that the branch to them is seldom taken
_Loop: TypeAlias = AbstractContextManager[tuple[list[LlvmValue], LlvmValue]]
"""A loop over vectors of items, which yields their values and their mask."""


class Queue:
    """Items of a few values each, on the stack. Each value is kept as 32-bit words."""

    def __init__(self, lanes: Lanes, kinds: Sequence[types.Type]) -> None:
        self._lanes, self._fn, fn = lanes, lanes.fn, lanes.fn
        self._types = [element(kind).times(lanes.width) for kind in kinds]
        words = sum(2 if kind.bits == 64 else 1 for kind in self._types)
        vectors = _LENGTH // lanes.width + 2
        self._planes = [fn.variable(I32.times(lanes.width), vectors) for _ in range(words)]
        self._count = fn.variable(I64)
        fn.store(constant(I64, 0), self._count)

    @contextlib.contextmanager
    def push(self, values: Sequence[LlvmValue], mask: LlvmValue) -> Iterator[_Loop]:
        """Add the lanes that are on. The block runs when the queue is full, and must empty it."""
        fn, bits, kind = self._fn, self._lanes.bits(mask), I32.times(self._lanes.width)
        count, compress = fn.load(I64, self._count), compressor(self._lanes, mask, bits)
        words = [word for value in values for word in self._words(value)]
        for plane, word in zip(self._planes, words, strict=True):
            fn.store(compress(word), fn.offset(plane, count, 4))
        fn.store(count := fn.binary("add", count, fn.intrinsic("ctpop", bits)), self._count)
        with fn.when(fn.compare("sge", count, _LENGTH), rarely=True):
            yield self._items(constant(I64, _LENGTH))
            for plane in self._planes:
                fn.store(fn.load(kind, fn.offset(plane, 4 * _LENGTH)), plane)
            fn.store(fn.binary("sub", count, _LENGTH), self._count)

    def drain(self) -> _Loop:
        return self._items(self._fn.load(I64, self._count))

    @contextlib.contextmanager
    def _items(self, count: LlvmValue) -> Iterator[tuple[list[LlvmValue], LlvmValue]]:
        fn, lanes, kind = self._fn, self._lanes, I32.times(self._lanes.width)
        with fn.count(constant(I64, 0), count, lanes.width) as at:
            left = lanes.splat(fn.cast("trunc", fn.binary("sub", count, at), I32))
            words = (fn.load(kind, fn.offset(plane, at, 4)) for plane in self._planes)
            values = [self._value(words, each) for each in self._types]
            yield values, fn.compare("sgt", left, constants(I32, range(lanes.width)))

    def _words(self, value: LlvmValue) -> list[LlvmValue]:
        fn, width = self._fn, self._lanes.width
        if value.type.bits == 64:
            halves = fn.cast("bitcast", value, I32.times(2 * width))
            return [fn.shuffle(halves, halves, range(k, 2 * width, 2)) for k in (0, 1)]
        return [fn.cast("bitcast" if value.type.bits == 32 else "zext", value, I32.times(width))]

    def _value(self, words: Iterator[LlvmValue], kind: Type) -> LlvmValue:
        fn, width = self._fn, self._lanes.width
        if kind.bits == 64:
            picks = [lane + half for lane in range(width) for half in (0, width)]
            return fn.cast("bitcast", fn.shuffle(next(words), next(words), picks), kind)
        return fn.cast("bitcast" if kind.bits == 32 else "trunc", next(words), kind)
