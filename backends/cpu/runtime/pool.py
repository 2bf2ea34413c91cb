"""The process's one pool of native threads, and the jobs that run on it.

A step's function has the C type `i32 f(ptr arguments, i64 part, i64 parts, ptr context)`, and stops
the job by returning non-zero. The first word of `context` points to `i32 poll(ptr context)`. A long
part calls that at least every few milliseconds, and returns non-zero as soon as it does.

Parts must not wait for each other, since one thread may run them all.
"""

from __future__ import annotations

import ctypes
import functools
import itertools
import os
import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple

from relalg.backends.cpu.runtime import jit, pool_ir
from relalg.backends.cpu.runtime.cores import default_threads
from relalg.backends.cpu.runtime.pool_records import MAX_THREADS, POOL_WORDS, PoolField
from relalg.backends.cpu.runtime.target import host
from relalg.backends.lowering_cache import cached
from relalg.staging.errors import DeviceError

__all__ = ["Job", "Step", "default_threads"]


class Step(NamedTuple):
    """The addresses of a function and of its arguments, and the number of parts to run it in."""

    function: int
    arguments: int
    parts: int
    meter: int = 0  # if given, two words: the nanoseconds spent in this step, and its runs


def jump(test: int, arguments: int, target: int) -> Step:
    """A step that makes the job go on at step `target`, if its function returns non-zero."""
    return Step(test, arguments, -1 - target)


class Job:
    """Steps to run in order, each on up to `threads` threads, with a barrier after each.

    `run()` releases the GIL and returns 0, or 1 + the index of the step that failed. If a signal
    handler raises, so does `run`, once every worker has left the job. While the pool is busy with
    another job, the calling thread runs all the parts. The owner keeps the steps' code and
    arguments alive.
    """

    __slots__ = ("run",)

    def __init__(self, steps: Sequence[Step], threads: int) -> None:
        widest = max((step.parts for step in steps), default=1)
        threads = max(1, min(threads, widest, MAX_THREADS))
        words = [threads, len(steps), *itertools.chain.from_iterable(steps)]
        record = (ctypes.c_int64 * len(words))(*words)
        self.run: Callable[[], int] = functools.partial(_entry(), ctypes.byref(record))


@functools.cache
def _entry() -> Callable[..., int]:
    if os.name != "posix":
        raise DeviceError("The CPU device needs a POSIX system. On Windows, run it under WSL.")
    # Threads that race to get here are given the same library, and so the same pool.
    library = jit.load(cached(pool_ir.text, host().triple), host(), ["run", "pool"], 0)
    # Workers never end, so their code and mailboxes must outlive the interpreter.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(library))
    pool = (ctypes.c_uint64 * POOL_WORDS).from_address(library["pool"])

    def introduce(main_thread: int | None) -> None:
        pool[PoolField.MAIN_THREAD] = main_thread or 0
        pool[PoolField.ERROR_TYPE] = id(DeviceError)
        pool[PoolField.CORES] = len(getattr(os, "sched_getaffinity", lambda _: ())(0))

    def start_afresh() -> None:
        # A child has no workers. The pool stays at its address, so older jobs still find it.
        forks = pool[PoolField.FORKS]
        ctypes.memset(pool, 0, ctypes.sizeof(pool))
        pool[PoolField.FORKS] = forks + 1
        introduce(threading.get_ident())

    introduce(threading.main_thread().ident)
    os.register_at_fork(after_in_child=start_afresh)
    # With no argument types, ctypes passes a `byref` on without converting it.
    return ctypes.PYFUNCTYPE(ctypes.c_int32)(library["run"])
