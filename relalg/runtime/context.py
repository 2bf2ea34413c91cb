"""What a store and its sets share: the data, the device, and the rules for touching them."""

from __future__ import annotations

import contextlib
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Protocol

from relalg.backends.device import Device
from relalg.runtime.executor import Executor, Lending
from relalg.runtime.steps import Step
from relalg.staging.errors import DataError, StagingError
from relalg.staging.ir.types import Column
from relalg.staging.tracing.trace import active
from relalg.storage.storage import Storage
from relalg.storage.tables import ColumnData


class StepRecorder(Protocol):
    """Takes the steps that a function makes, in place of their being run."""

    def record(self, context: Context, step: Callable[[], list[Step]]) -> None: ...


class _Recording(threading.local):
    recorder: StepRecorder | None = None


recording = _Recording()
_contexts: weakref.WeakSet[Context] = weakref.WeakSet()


def on_host(what: str, advice: str = "") -> None:
    """Refuse, in a kernel, something whose result would be frozen into its code."""
    if active.trace is not None:
        raise StagingError(
            f"{what} belongs on the host, not in a kernel. Pass the value as a parameter, or use a "
            f"Global's `value`{advice}"
        )


class Context:
    """A store's storage, device, executor and lock."""

    executor: Executor
    """Set by whoever opens a store. A context that only stages code, or holds one rank's share of
    another's rows, has none."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.storage = Storage(optimises=device.optimises, tuning=device.tuning)
        self.lock = threading.RLock()
        self.loans: list[Lending] = []
        _contexts.add(self)

    def __del__(self) -> None:
        """Free the data at once. Everything that can reach it holds the context."""
        self.storage.release()

    @contextlib.contextmanager
    def access(self, what: str, *, flushes: bool = True) -> Iterator[Storage]:
        """A block in which the host may touch the data. Arrays on loan stay in step with it."""
        on_host(what)
        if recording.recorder is not None:
            raise StagingError(
                f"{what} cannot be part of a graph: it would happen now, and not when the graph "
                "runs. Keep what changes in a Global"
            )
        with self.lock:
            self.device.check()
            if flushes:
                self.storage.flush()
            for loan in self.loans:
                loan.put_back()
            try:
                yield self.storage
            finally:
                for loan in self.loans:
                    loan.refresh()

    def perform(self, what: str, run: Callable[[], None], steps: Callable[[], list[Step]]) -> None:
        """Change data now, or add the steps that would to the graph that is being recorded."""
        if recording.recorder is not None:
            on_host(what)
            with self.lock:
                self.storage.flush()
                recording.recorder.record(self, steps)
        elif self.loans or active.trace is not None:
            with self.access(what):
                run()
        else:
            with self.lock:
                self.storage.flush()
                run()

    def check_not_lent(self, *columns: ColumnData | Column) -> None:
        for loan in self.loans:
            if loan.column in columns:
                raise DataError(f"{loan.column.name} is borrowed. Leave that `with` block first")


class BaseStore:
    """`Store`, for the packages below it that accept one."""

    _context: Context


def context_of(store: BaseStore) -> Context:
    return store._context


def _unlock_all() -> None:
    """Renew the locks in a forked child, where the threads that held them do not exist."""
    for context in _contexts:
        context.lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unlock_all)
