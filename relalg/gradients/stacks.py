"""Holds saved values. Each target has a stack, since values are restored in reverse order.

A field's stack is a list of hidden fields. The depth is known when the steps are made, and values
go in and out by swaps, through one spare field, so that one program serves every depth.
A global's is one long hidden global with a run-time top. Keys, which must follow their rows, and
other `HostState` are kept by the host.
"""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Callable, Mapping
from typing import TypeAlias, TypeGuard

from relalg.gradients.counters import increase, scalar
from relalg.gradients.rules import Derivation, HostState, Target, has_keys
from relalg.runtime import moves
from relalg.runtime.context import Context
from relalg.runtime.steps import Launch, OnHost, Step, Swap
from relalg.staging import ir
from relalg.staging.ir.builder import Builder
from relalg.staging.ir.types import Column, Register, Scalar
from relalg.typed.arrays import dtype_of

Depths: TypeAlias = Counter[Target]


def is_swappable(target: Target) -> TypeGuard[Column]:
    return isinstance(target, Column) and not has_keys(target)


def size_of(context: Context, target: Target) -> int:
    """The bytes of one saved value."""
    if isinstance(target, HostState):
        return target.size()
    if isinstance(target, Register):
        return 8 * len(target.slots)
    return context.storage.rows(target.table).capacity * dtype_of(target.kind).itemsize


class Stacks:
    """Makes the steps that save and restore values, up to `most` of each target at once."""

    def __init__(self, derivation: Derivation, most: Mapping[Target, int]) -> None:
        self.derivation, self._most = derivation, most
        self._slots: dict[tuple[Column, int], Column] = {}
        self._tops: list[Register] = []
        self._of_globals: dict[Register, tuple[Launch, Launch]] = {}
        self.on_host: dict[Target, list[Callable[[], None]]] = {}

    def slot(self, column: Column, depth: int) -> Column:
        if (column, depth) not in self._slots:
            assert depth < self._most[column]
            self._slots[column, depth] = dataclasses.replace(column, name=f"saved {column} {depth}")
        return self._slots[column, depth]

    def copy(self, source: Column, target: Column, like: Launch | None = None) -> Launch:
        """Copy a field, on all rows or on those of another launch."""
        name = f"copy {source} to {target}"
        step = self.derivation.once(
            ("copy", source, target), lambda: moves.copy(name, (source, target))
        )
        return step if like is None else Launch(step.stage, like.subset, (), like.versions)

    def save(
        self, target: Target, depth: int, like: Launch | None = None
    ) -> tuple[list[Step], list[Step]]:
        """The steps that push a copy, and those that pop it."""
        if isinstance(target, Register):
            push, pop = self._of_globals.get(target) or self._global(target)
            return [push], [pop]
        if is_swappable(target):
            slot, spare = self.slot(target, depth), self.derivation.spare(target)
            back = self.copy(spare, target, like) if like else Swap(target, spare)
            return [self.copy(target, spare, like), Swap(spare, slot)], [Swap(spare, slot), back]
        stack, save = self.on_host.setdefault(target, []), saver(self.derivation.context, target)
        return (
            [OnHost(f"save {target.name}", lambda: stack.append(save()))],
            [OnHost(f"restore {target.name}", lambda: stack.pop()())],
        )

    def _global(self, register: Register) -> tuple[Launch, Launch]:
        most, top = self._most[register], Register.zeros(f"the top of {register}", Scalar.I32)
        slots = tuple(kind for kind in register.slots for _ in range(most))
        stack = Register(f"saved {register}", slots, tuple(x.dtype.type(0) for x in slots))

        def move(c: Builder, *, pops: bool) -> None:
            at = (c.load_global(top) - int(pops)).max(0).min(most - 1)
            for kind, slot, axes, indices in moves.each_slot(c, register):
                ours = register, slot, axes, indices
                spread = (*((length, most) for length, _ in axes), (most, 1))
                theirs = stack, slot * most, spread, (*indices, at.node)
                _move(c, kind, *((theirs, ours) if pops else (ours, theirs)))
            increase(c, top, -1 if pops else 1)

        self._tops.append(top)
        self._of_globals[register] = (
            scalar(f"save {register}", lambda c: move(c, pops=False)),
            scalar(f"restore {register}", lambda c: move(c, pops=True)),
        )
        return self._of_globals[register]

    def rotation(self, depths: Depths, each: Depths, times: int) -> list[Step]:
        """The swaps that move the last of `times` groups of slots out of the next turn's way.

        The same swaps in reverse order bring them back.
        """
        return [
            Swap(self.slot(column, first + (times - 1) * each[column]), self.slot(column, other))
            for column in filter(is_swappable, self.derivation.ordered(each))
            for first in range(depths[column], depths[column] + each[column])
            for other in range(first, first + (times - 1) * each[column], each[column])
        ]

    def empty(self, c: Builder) -> None:
        """Write the code that begins a run, with empty stacks of globals."""
        c.store_global(self.derivation.is_backward, 0, False)
        for top in self._tops:
            c.store_global(top, 0, 0)


def saver(context: Context, target: Target) -> Callable[[], Callable[[], None]]:
    if isinstance(target, HostState):
        return target.save
    return lambda: context.executor.backup([target], [])


def copy_global(c: Builder, source: Register, target: Register) -> None:
    for kind, slot, axes, indices in moves.each_slot(c, source):
        _move(c, kind, (source, slot, axes, indices), (target, slot, axes, indices))


_Place: TypeAlias = tuple[Register, int, ir.Axes, tuple[ir.Value, ...]]


def _move(c: Builder, kind: Scalar, source: _Place, target: _Place) -> None:
    value = c.emit(ir.LoadGlobal(kind, *source[:3], args=source[3]))
    c.emit(ir.StoreGlobal(*target[:2], None, target[2], args=(*target[3], value)))
