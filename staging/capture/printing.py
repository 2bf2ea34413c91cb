"""What `print`, f-strings and the built-ins that make text do with symbolic values."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from relalg.staging import ir
from relalg.staging.capture.calls import overriding, special
from relalg.staging.capture.effects import print_once
from relalg.staging.errors import StagingError
from relalg.staging.source import here
from relalg.staging.tracing.symbols import is_symbolic
from relalg.staging.tracing.text import Text, joined, text_of
from relalg.staging.tracing.trace import current

_CONVERSIONS: dict[int, Callable[[Any], Any]] = {ord("s"): str, ord("r"): repr, ord("a"): ascii}


def _is_unknown(value: object) -> bool:
    return isinstance(value, Text) or is_symbolic(value)


@overriding(print)
def _print(*values: Any, sep: str | None = " ", end: str | None = "\n", **options: Any) -> None:
    trace, shown = current(), [_str(value) for value in values]
    if not trace.barrier() and not any(map(_is_unknown, shown)):
        print_once(*shown, sep=sep, end=end, **options)
        return
    if options.get("file") is not None:
        raise StagingError("a kernel can print only to standard output")
    line = joined(map(text_of, shown), " " if sep is None else sep)
    line += "\n" if end is None else end
    trace.emit(ir.Print(line.template, args=line.values, position=here()))


@overriding(str)
def _str(value: Any = "", /, *args: Any, **kwargs: Any) -> Any:
    method = special(value, "__str__")
    if method is not None:
        return method()
    return text_of(value) if _is_unknown(value) else str(value, *args, **kwargs)


@overriding(repr)
def _repr(value: Any, /) -> Any:
    return formatted(value, ord("r"), "")


@overriding(format)
def _format(value: Any, spec: str = "", /) -> Any:
    return formatted(value, -1, spec)


def formatted(value: Any, conversion: int, spec: str) -> Any:
    """One field of an f-string."""
    if conversion != ord("r") and special(value, "__str__") and not special(value, "__format__"):
        value = value if isinstance(value, int | float | str) else _str(value)
    if _is_unknown(value):
        return text_of(value, spec)
    return format(_CONVERSIONS[conversion](value) if conversion in _CONVERSIONS else value, spec)


def concatenate(*parts: Any) -> Any:
    if any(isinstance(part, Text) for part in parts):
        return joined(map(text_of, parts), "")
    return "".join(parts)
