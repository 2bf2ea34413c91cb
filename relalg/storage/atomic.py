"""Changes to storage that Ctrl-C must not leave half done."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable


def complete(*steps: Callable[[], None]) -> None:
    """Run all the steps before passing an interruption on. Each must be idempotent."""
    finish(deque(steps))


def finish(steps: deque[Callable[[], None]]) -> None:
    """Like `complete`, and it lets go of each step, with the memory it holds, once that is done."""
    try:
        _drain(steps)
    except BaseException:
        _drain(steps)
        raise


def _drain(steps: deque[Callable[[], None]]) -> None:
    while steps:
        steps[0]()
        steps.popleft()
