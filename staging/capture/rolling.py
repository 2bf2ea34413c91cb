"""Decides which plain ranges become real loops.

A short range starts out unrolled, and its turns are measured. Once the whole is seen to cost too
much code, they are forgotten and the range is rolled. That is possible only while the turns have
changed nothing in Python.
"""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Hashable, Sequence
from types import FrameType
from typing import Any

from relalg.staging import ir
from relalg.staging.source import here
from relalg.staging.tracing import forms
from relalg.staging.tracing.forms import Form
from relalg.staging.tracing.trace import Trace, Turn

LONG_RANGE = 64  # more turns than this are a real loop, whatever they cost
SHORT_RANGE = 16
MOST_OPERATIONS, MOST_UNLESS_SHORT = 1500, 256  # in all the turns of a range that stays unrolled
# Unrolled, an offset on a grid is a constant and its cell a plain load, which is worth more code.
MOST_WITH_CELLS = 6000
_FEW_OPERATIONS = 64  # are never worth a loop, however often they are copied
_FEW_TURNS = 8
_MANY_COPIES = 256  # of a cell; or of any body, where costs are not measured
_HUGE = 6000
_HOLE = forms.Same(forms.NOTHING)
_MOST_TURNS = 2**44  # no run takes more, so `range(sys.maxsize)` stays far from overflow


def length(span: range) -> int:
    """The length of a range. `len` refuses to go beyond 64 bits."""
    return max(-((span.start - span.stop) // span.step), 0)


def reachable(span: range) -> range:
    """As much of a range as a run can get through."""
    return span[:_MOST_TURNS]


def can_count(span: range) -> bool:
    """Whether a loop with a 64-bit counter can give these numbers."""
    if not span[1:]:
        return False
    reached = max(abs(span.start), abs(reachable(span)[-1]), abs(span.step))
    return reached < 2**62 and abs(span[-1]) < 2**63


def site(trace: Trace) -> Hashable:
    """Names the present point of staging: the calls that led here, and the open loops' turns."""
    calls: list[object] = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if "__frame__" in frame.f_code.co_cellvars + frame.f_code.co_varnames:  # it is rewritten
            calls += frame.f_code, frame.f_lasti
        frame = frame.f_back
    return *calls, *((turn.position, turn.number) for turn in trace.turns.values() if turn.number)


def is_rolled_at_once(trace: Trace, span: range) -> bool:
    count = length(span)
    if not trace.uses_arrays:
        return count > SHORT_RANGE or count * trace.copies > _MANY_COPIES
    return count > LONG_RANGE or (bool(trace.hints.costly) and site(trace) in trace.hints.costly)


class Trial:
    """Measures the turns of a range while they are unrolled."""

    def __init__(self, trace: Trace, span: range, *, may_roll: bool) -> None:
        self._trace, self._count, self.turn = trace, length(span), Turn(here(), trace.work)
        self._began, self._changes = ir.tick(), len(trace.objects.changes)
        self._cells, self._copies = trace.cells, trace.copies
        self.is_open = may_roll and trace.uses_arrays  # the turns can still be forgotten
        self._rewind = trace.checkpoint()

    def is_too_costly(self) -> bool:
        """Whether to roll the range, after the turns so far."""
        trace, changes, turns = self._trace, self._trace.objects.changes, self.turn.number
        self.is_open &= min(changes[self._changes :], default=self._began) >= self._began
        self._changes = len(changes)
        if not self.is_open or not trace.alive or turns == self._count:
            return False
        total = (trace.work - self.turn.work) * self._count // turns
        is_short = self._count <= SHORT_RANGE
        if cells := (trace.cells - self._cells) * self._count // turns:
            return total > MOST_WITH_CELLS and not (is_short and cells <= _MANY_COPIES)
        is_nested = bool(trace.rolling) or trace.last_rolled > self._began
        if is_nested and self._count > _FEW_TURNS:  # a back end can block a nest of real loops
            return total > _FEW_OPERATIONS
        is_copied = total > _FEW_OPERATIONS and total * self._copies > _HUGE
        return is_copied or total > (MOST_OPERATIONS if is_short else MOST_UNLESS_SHORT)

    def forget(self, before: Sequence[Any], after: Sequence[Any]) -> None:
        """Drop the turns. How they changed the names saves the real loop a round of staging."""
        trace = self._trace
        pairs = zip(before, after, strict=True)
        found = [forms.unify(*(forms.form_of(x, trace.facts) for x in pair)) for pair in pairs]
        self._rewind()
        trace.hints.costly.add(where := site(trace))
        trace.earlier[where] = [
            [_HOLE if isinstance(x, forms.Unset) else outline(x) for x in found]
        ]

    def report(self, *, is_collected: bool) -> None:
        if not self.is_open:
            reason = "Python collects its items" if is_collected else "it has an effect in Python"
            report(
                self._trace, self.turn, self._trace.hints.unrolled.get(self.turn.position, reason)
            )


def report(trace: Trace, turn: Turn, reason: str) -> None:
    """Tell `explain` of a loop that has just ended, if it was unrolled to a great size."""
    total = trace.work - turn.work
    if total > _HUGE and turn.number > 1 and trace.uses_arrays:
        text = f"this loop is unrolled to {total:,} operations, since {reason}"
        trace.slow.append((turn.position, text))


def outline(form: Form) -> Form:
    """What a loop found out about a name, without the values that it saw."""
    if isinstance(form, forms.Parts):
        return dataclasses.replace(form, parts=tuple(map(outline, form.parts)))
    return _HOLE if isinstance(form, forms.Same) else form


def widened(shapes: Sequence[Form], outlines: Sequence[Form]) -> list[Form]:
    """The forms at a loop's start, as far on to their fixed point as its last staging got."""
    if len(shapes) != len(outlines):
        return list(shapes)
    unified = map(forms.unify, shapes, outlines)
    trios = zip(shapes, outlines, unified, strict=True)
    return [shape if is_lost(earlier, new) else new for shape, earlier, new in trios]


def is_lost(before: Form, after: Form) -> bool:
    """Whether a name has just turned out to have no one form."""
    return isinstance(after, forms.Unset) and not isinstance(before, forms.Unset)
