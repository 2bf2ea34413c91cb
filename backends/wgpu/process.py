"""Keeps wgpu, which has threads of its own, safe across a fork and at exit."""

from __future__ import annotations

import atexit
import ctypes
import os
import weakref
from contextlib import suppress
from typing import Protocol

from relalg.staging.errors import DeviceError


class Busy(Protocol):
    def wait(self) -> None: ...


_open = weakref.WeakSet[Busy]()
_used = _inherited = False


def enter() -> None:
    """Call this before each use of wgpu, which would wait for ever for a parent's threads."""
    global _used
    if _inherited:
        raise DeviceError(
            "wgpu was opened before this process was forked, and cannot be used in it. "
            'Start processes with multiprocessing.get_context("spawn").'
        )
    _used = True


def watch(queue: Busy) -> None:
    _open.add(queue)


def _after_fork() -> None:
    global _inherited
    _inherited = _used
    for queue in _open:  # never to be freed, since freeing a device waits for its threads
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(queue))


@atexit.register
def _finish() -> None:
    """Wait for all work at exit: wgpu calls into Python when work ends, which must not be later."""
    for queue in list(_open):
        with suppress(DeviceError, KeyboardInterrupt):
            queue.wait()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
