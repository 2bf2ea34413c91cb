"""What a store and its sets share: the data, the device, and the rules for touching them."""

from __future__ import annotations

import contextlib
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Protocol

from numpy.typing import NDArray

from relalg.backends.device import Device
from relalg.runtime.steps import Step
from relalg.staging.errors import DataError, DeviceError, StagingError
from relalg.staging.ir.types import Column, Register
from relalg.staging.tracing.trace import active
from relalg.storage import transfer
from relalg.storage.columns import ColumnData
from relalg.storage.storage import Storage

if TYPE_CHECKING:
    from relalg.distributed.executor import DistributedExecutor

Check = Callable[[], list[NDArray[Any]]]
"""Gives the slots of some data, or raises if it is bad."""


class Lending(Protocol):
    """A field that the host has as an array."""

    array: Any

    @property
    def column(self) -> ColumnData | Column: ...
    def put_back(self) -> None: ...
    def refresh(self) -> None: ...
    def end(self) -> None: ...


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


def one_rank_only(what: str) -> DeviceError:
    return DeviceError(
        f"{what} runs on one rank for now, and not on a store that has `comm`. Use a store "
        "without it"
    )


class Context:
    def __init__(self, device: Device) -> None:
        self.device = device
        self.storage = Storage(optimises=device.optimises, is_eager=device.is_eager)
        self.lock = threading.RLock()
        self.loans: list[Lending] = []
        self.team: DistributedExecutor | None = (
            None  # if ranks share the store. Its storage then holds no fields
        )
        _contexts.add(self)

    def __del__(self) -> None:
        """All that can reach the data holds the context, so the data goes with it."""
        self.storage.release()

    @contextlib.contextmanager
    def access(self, what: str, *, settles: bool = True) -> Iterator[Storage]:
        """Touch the data now. Arrays on loan stay in step with it."""
        on_host(what)
        if recording.recorder is not None:
            raise StagingError(
                f"{what} cannot be part of a graph: it would happen now, and not when the graph "
                "runs. Keep what changes in a Global"
            )
        with self.lock:
            self.device.check()
            if settles:
                self.storage.settle()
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
                self.storage.settle()
                recording.recorder.record(self, steps)
        elif self.loans or active.trace is not None:
            with self.access(what):
                run()
        else:
            with self.lock:
                self.storage.settle()
                run()

    def check_not_lent(self, *columns: ColumnData | Column) -> None:
        for loan in self.loans:
            if loan.column in columns:
                raise DataError(f"{loan.column.name} is borrowed. Leave that `with` block first")

    def check_alone(self, what: str) -> None:
        if self.team is not None:
            raise one_rank_only(what)

    def read(self, column: Column) -> NDArray[Any]:
        if self.team is not None:
            return self.team.data.read(column)
        return transfer.read(self.storage, self.storage.column(column))

    def load(self, target: Column | Register, check: Check) -> None:
        if isinstance(target, Register):
            if self.team is not None:
                return self.team.data.load_global(target, check)
            return transfer.set_global(self.storage, target, check())
        if self.team is not None:
            return self.team.data.load(target, check)
        return transfer.prepare_slots(self.storage, self.storage.column(target), check())()

    def forget(self, column: Column) -> None:
        if self.team is not None:
            self.team.holdings.forget(column)
        self.storage.rows(column.table).columns.pop(column, None)

    def copy(self, source: Column, target: Column) -> None:
        if self.team is not None:
            return self.team.data.move("copy", source, target)
        return transfer.copy(self.storage, *map(self.storage.column, (source, target)))

    def swap(self, a: Column, b: Column) -> None:
        if self.team is not None:
            self.check_not_lent(a, b)
            return self.team.data.move("swap", a, b)
        pair = self.storage.column(a), self.storage.column(b)
        self.check_not_lent(*pair)
        return transfer.swap(self.storage, *pair)


def _unlock_all() -> None:
    """A thread that held a store's lock does not exist in a forked child."""
    for context in _contexts:
        context.lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unlock_all)
