"""Keeps a function's effects outside the kernel from being repeated when staging starts over."""

from __future__ import annotations

import functools
import random
from collections.abc import Callable, Iterator
from typing import Any

from relalg.staging.source import here
from relalg.staging.tracing.objects import reachable
from relalg.staging.tracing.trace import Restage, current


def has_progress(thing: object) -> bool:
    """Whether this is an iterator or a source of random numbers."""
    is_numpys = type(thing).__module__.startswith("numpy.random")
    return is_numpys or isinstance(thing, Iterator | random.Random)


def advance(thing: object) -> None:
    """Allow or refuse drawing on such a thing, which is about to happen."""
    trace = current()
    trace.objects.change(thing)
    if trace.objects.is_local(thing):
        return
    if not isinstance(thing, Iterator):
        trace.objects.on_undo((advance, id(thing)), _rewinding(thing))
    elif trace.uses_arrays and any(thing is x for x in reachable(trace.reads.guards.values(), 3)):
        # It cannot be wound back, so nothing may be tried that could have to be given up.
        trace.hints.plain = here(), "it draws on an iterator from outside"
        raise Restage


def _rewinding(source: Any) -> Callable[[], None]:
    """A function that takes a source of random numbers back to its present state."""
    if isinstance(source, random.Random) and not isinstance(source, random.SystemRandom):
        return functools.partial(source.setstate, source.getstate())
    if hasattr(source, "set_state"):
        return functools.partial(source.set_state, source.get_state(legacy=False))
    if hasattr(source, "bit_generator"):
        return functools.partial(setattr, source.bit_generator, "state", source.bit_generator.state)
    return lambda: None


def print_once(*values: Any, **options: Any) -> None:
    """Print while staging, unless an earlier attempt has got this far and printed it."""
    trace, line = current(), (here(), [*map(str, values)])
    trace.objects.note_change()
    printed, trace.prints = trace.hints.printed, trace.prints + 1
    is_new = printed[trace.prints - 1 : trace.prints] != [line]
    if is_new:
        printed[trace.prints - 1 :] = [line]
    if is_new or options.get("file") is not None:  # the file may be a new one
        print(*values, **options)
