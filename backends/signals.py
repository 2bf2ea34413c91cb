"""Holds Ctrl-C back from Python code that must not stop halfway."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType


@contextlib.contextmanager
def held_back() -> Iterator[Callable[[], None]]:
    """Defer Ctrl-C until the block ends, or calls the function that it is given."""
    is_main = threading.current_thread() is threading.main_thread()
    handler = signal.getsignal(signal.SIGINT) if is_main else None
    if not callable(handler):
        yield lambda: None
        return
    pending: list[FrameType | None] = []

    def let_through() -> None:
        if pending:
            handler(signal.SIGINT, pending.pop())

    def defer(_: int, frame: FrameType | None) -> None:
        pending[:] = [frame]

    try:
        signal.signal(signal.SIGINT, defer)
        yield let_through
    finally:
        signal.signal(signal.SIGINT, handler)
        let_through()
