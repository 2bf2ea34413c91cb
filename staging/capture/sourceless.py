"""What bytecode can tell about a function that has no source text, and so is not rewritten."""

from __future__ import annotations

import dis
import functools
import re
from collections.abc import Iterator
from contextlib import contextmanager
from types import CodeType, FrameType
from typing import NamedTuple

from relalg.staging.capture.convert import is_converted
from relalg.staging.errors import StagingError
from relalg.staging.source import user_frame


class _Use(NamedTuple):
    offset: int
    name: str
    stores: bool


def sourceless_frame() -> FrameType | None:
    """The user's innermost frame, if its function is not rewritten."""
    frame = user_frame()
    return None if frame is None or is_converted(frame.f_code) else frame


@functools.lru_cache(maxsize=256)
def _uses(code: CodeType) -> list[_Use]:
    """Each read and assignment of a local name, in order."""
    uses: list[_Use] = []
    borrowed = set()  # by a comprehension, which gives the name its value back
    for step in dis.get_instructions(code):
        names = step.argval if isinstance(step.argval, tuple) else (step.argval,)
        if step.opname == "LOAD_FAST_AND_CLEAR":
            borrowed.add(step.argval)
        verbs = re.findall("(LOAD|STORE)_(?:FAST|DEREF)", step.opname)  # two, if they are fused
        pairs = zip(names, verbs, strict=False)
        uses += [_Use(step.offset, name, verb == "STORE") for name, verb in pairs]
    return [use for use in uses if use.name not in borrowed]


@contextmanager
def keeping_names(*, repeats: bool) -> Iterator[None]:
    """Refuse a name that carries a value out of a builder's block, or round it.

    Python assigns it once, whichever rows run the block and however often.
    """
    frame = sourceless_frame()
    start = frame.f_lasti if frame else 0
    yield
    if frame is None:
        return
    uses = _uses(frame.f_code)
    inside = [use for use in uses if start < use.offset < frame.f_lasti]
    after = [use for use in uses if use.offset > frame.f_lasti]
    for name in sorted({use.name for use in inside if use.stores}):
        for span in (after, inside) if repeats else (after,):
            if not next((use.stores for use in span if use.name == name), True):
                raise StagingError(f"{name} is assigned in a builder's block. Hold it in a Var")
