"""Turns users' names, text and types into C identifiers, literals, comments and declarations."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

import numpy as np

from relalg.staging.errors import SchemaError

# The keywords of C and C++, and what compilers and the standard headers define as macros.
_TAKEN = frozenset(
    """alignas alignof and and_eq asm assert auto bitand bitor bool break case catch char class
    co_await co_return co_yield compl complex concept const const_cast consteval constexpr constinit
    continue decltype default delete do double dynamic_cast else enum errno explicit export extern
    false float for friend goto i386 if imaginary inline int linux long mutable namespace new
    noexcept not not_eq nullptr operator or or_eq private protected public register
    reinterpret_cast requires restrict return short signed sizeof static static_assert static_cast
    stderr stdin stdout struct switch template this thread_local throw true try typedef typeid
    typename typeof typeof_unqual union unix unsigned using virtual void volatile while xor xor_eq
    EOF I NAN NULL""".split()  # noqa: SIM905
)


def word(name: str) -> str:
    """Reduce a name to letters, digits and underscores, for use after a prefix."""
    spelled = name.replace(".", "_")
    return re.sub(r"[^A-Za-z0-9_]", lambda found: f"u{ord(found[0]):04x}", spelled)


def identifier(name: str) -> str:
    """Make a name safe for a parameter or a member, which has no prefix."""
    spelled = word(name)
    if not spelled or spelled[0] in "_0123456789":
        return "n" + spelled
    return spelled + "_" if spelled in _TAKEN or spelled.endswith("_t") else spelled


def distinct(what: str, names: Iterable[tuple[str, str]]) -> None:
    """Refuse a clash. Each pair is a name in C, and the user's name for the thing."""
    seen: dict[str, str] = {}
    for spelled, meant in names:
        if spelled in seen:
            raise SchemaError(
                f"the {what} {seen[spelled]} and {meant} would both be {spelled} in C. Rename one"
            )
        seen[spelled] = meant


def literal(text: str) -> str:
    """Quote a string for C. Question marks are escaped too, or two could start a trigraph."""
    data = text.encode(errors="backslashreplace")
    is_plain = [32 <= byte < 127 and chr(byte) not in '"\\?' for byte in data]
    pairs = zip(data, is_plain, strict=True)
    return '"' + "".join(chr(byte) if plain else f"\\{byte:03o}" for byte, plain in pairs) + '"'


def comment(text: str) -> str:
    plain = re.sub(r"[^\w .,:;'()\[\]<>=+`-]", " ", text)
    return f"/* {' '.join(plain.split())} */"


def scalar(dtype: np.dtype[Any]) -> str:
    if dtype.kind == "f":
        return "float" if dtype.itemsize == 4 else "double"
    return "bool" if dtype.kind == "b" else f"{dtype.name}_t"


def declaration(dtype: np.dtype[Any], name: str) -> str:
    """Declare a variable of this dtype, which NumPy lays out as C does."""
    base, axes = dtype.base, "".join(f"[{size}]" for size in dtype.shape)
    if base.names is None:
        return f"{scalar(base)} {name}{axes}"
    distinct("members", ((identifier(member), member) for member in base.names))
    members = " ".join(declaration(base[member], identifier(member)) + ";" for member in base.names)
    return f"struct {{ {members} }} {name}{axes}"
