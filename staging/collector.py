"""Pauses Python's garbage collector while IR is made.

Staging and lowering make many objects, and almost no cycles. The collections that those set off
free nothing, and a full one takes as long as the rest of a small kernel's first call.
"""

from __future__ import annotations

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager

_pauses: set[object] = set()


@contextmanager
def collector_paused() -> Iterator[None]:
    """If it is off already, whoever turned it off also turns it on."""
    if not gc.isenabled():
        yield
        return
    pause = object()
    try:
        _pauses.add(pause)
        gc.disable()
        yield
    finally:
        gc.enable()
        _pauses.discard(pause)


def _resume() -> None:
    """A forked child may not have the thread that would have ended the pause."""
    if _pauses:
        _pauses.clear()
        gc.enable()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_resume)
