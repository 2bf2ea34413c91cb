"""A digest of what programs compute, which is the same in every process."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
from collections.abc import Callable
from typing import Any

import numpy as np

from relalg.staging.ir.types import Column, Register, Table

_FIELDS: dict[type, tuple[str, ...]] = {
    Table: ("name", "periodic"),
    Column: ("name", "table", "slots"),
    Register: ("name", "slots"),
}
_OPTIONAL = "axes", "is_sweep"  # checkpoints hold digests that were made without these
_IGNORED = "position", "born", "usual_turns", "is_filtered"


def fingerprint(*things: object, about: Callable[[Table], object] = lambda _: None) -> str:
    """The SHA-256, in hexadecimal, of programs, their parts, plain values and sequences of these.

    Source positions and the initial values of globals do not count. Names may repeat, so objects
    are numbered as they appear. `about` gives whatever else matters about a table.
    """
    numbers: dict[object, int] = {}
    words: list[object] = []
    pending: list[Any] = [things]  # blocks nest too deeply for recursion
    while pending:
        thing = pending.pop()
        if isinstance(thing, tuple | list):
            words.append([len(thing)])
            pending += reversed(thing)
        elif isinstance(thing, np.generic):
            words.append((thing.dtype.str, thing.tobytes()))
        elif isinstance(thing, type):
            words.append(thing.__name__)
        elif not dataclasses.is_dataclass(thing):
            words.append(thing)
        elif thing in numbers:
            words.append({numbers[thing]})
        else:
            numbers[thing] = len(numbers)
            cls: type = type(thing)
            fields = ((name, getattr(thing, name)) for name in _fields(cls))
            pending.append([value for name, value in fields if name not in _OPTIONAL or value])
            pending += about(thing) if isinstance(thing, Table) else None, cls
    return hashlib.sha256(ascii(words).encode()).hexdigest()


@functools.cache
def _fields(cls: type) -> tuple[str, ...]:
    names = (field.name for field in dataclasses.fields(cls))
    return _FIELDS.get(cls) or tuple(name for name in names if name not in _IGNORED)
