"""Guards all use of llvmlite: it is imported at first use and entered by one thread at a time."""

from __future__ import annotations

import atexit
import functools
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from relalg.staging.errors import DeviceError

# Reentrant, since a finaliser or a signal handler may compile or free code at any moment.
lock = threading.RLock()
_exiting_thread: int | None = None


@contextmanager
def entered(task: str) -> Iterator[None]:
    """Hold the lock, with `llvmlite.binding` ready to import. Its failures become DeviceError."""
    with lock:
        if _exiting_thread not in (None, threading.get_ident()):
            _let_the_process_exit()
        _start()
        try:
            yield
        except RuntimeError as error:
            raise DeviceError(f"LLVM could not {task}: {str(error).strip()}") from error


@functools.cache
def _start() -> None:
    try:
        from llvmlite import binding

        binding.initialize_all_targets()
        binding.initialize_all_asmprinters()
        binding.initialize_native_asmparser()
    except (ImportError, OSError) as error:
        raise DeviceError(
            f"The CPU device needs llvmlite, which did not load: {error}\n"
            "Install it with `pip install llvmlite`."
        ) from error


def _let_the_process_exit() -> None:
    """Stall a daemon thread, but not for ever: an exit handler may be waiting for it."""
    lock.release()
    try:
        time.sleep(1)
    finally:
        lock.acquire()


@atexit.register
def _finish() -> None:
    """At exit, wait until no thread is in LLVM, whose static destructors would crash it."""
    global _exiting_thread
    _exiting_thread = threading.get_ident()
    with lock:
        pass


if hasattr(os, "register_at_fork"):
    # A child must not inherit LLVM halfway through another thread's call.
    os.register_at_fork(
        before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
    )
