"""Formats C initialisers: structs, arrays, and the `LIST`s of runtime/description.h."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

NONE = -1


def _value(member: object) -> str:
    return str(int(member) if isinstance(member, bool) else member)


def record(*members: object) -> str:
    """Format an array's items. A struct goes through `named`, so that Python need not know the
    order of its members."""
    return "{" + ", ".join(map(_value, members)) + "}"


def named(**members: object) -> str:
    """Format a struct with designated initialisers. Members that are left out are zero."""
    return record(*(f".{name} = {_value(member)}" for name, member in members.items()))


def pointer(kind: str, **members: object) -> str:
    return f"&(const {kind}){named(**members)}"


def array(kind: str, items: Iterable[object], between: str = " ") -> str:
    text = f",{between}".join(map(str, items))
    return f"(const {kind}[]){{{between.strip(' ')}{text}}}" if text else "0"


def listed(kind: str, items: Iterable[object], between: str = " ") -> str:
    items = list(items)
    return named(count=len(items), at=array(kind, items, between))


def indices(items: Iterable[int]) -> str:
    return listed("int", dict.fromkeys(items))


def words(data: bytes) -> list[str]:
    return [f"{number:#x}u" for number in np.frombuffer(data, np.uint64).tolist()]


def as_word(value: Any) -> str:
    return words(np.asarray(value).tobytes().ljust(8, b"\0"))[0]
