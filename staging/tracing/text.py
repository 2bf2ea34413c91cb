"""Text with holes for values that are known only when a kernel runs."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from relalg.staging import ir
from relalg.staging.errors import StagingError
from relalg.staging.ir.types import NO_ROW, Scalar
from relalg.staging.source import here
from relalg.staging.tracing.arithmetic import negate
from relalg.staging.tracing.forms import parts_of
from relalg.staging.tracing.symbols import Symbol, Weak, is_symbolic, key_of, node_of
from relalg.staging.tracing.trace import Draft, active, const, current


@dataclass(frozen=True, eq=False)
class Text:
    """What an f-string of symbolic values gives. Only `print` and `assert` can use it."""

    template: ir.Template = ()
    values: tuple[ir.Value, ...] = ()

    def __add__(self, other: Text | str) -> Text:
        other = text_of(other)
        return Text(self.template + other.template, self.values + other.values)

    def __radd__(self, other: str) -> Text:
        return text_of(other) + self

    def __eq__(self, other: object) -> bool:
        raise self._unknown()

    def __hash__(self) -> int:
        raise self._unknown()

    def __len__(self) -> int:
        raise self._unknown()

    def __getattr__(self, name: str) -> Any:
        raise self._unknown() if hasattr("", name) else AttributeError(name)

    def __bool__(self) -> bool:
        return bool(self.values) or any(self.template)

    def __repr__(self) -> str:
        if active.trace is not None:
            raise self._unknown()
        return "".join(part if isinstance(part, str) else "..." for part in self.template)

    def _unknown(self) -> StagingError:
        return StagingError("this text is known only when the kernel runs; it can only be printed")


class RowNumber(int):
    """Shows a key in a template: its row id, or None."""

    def __format__(self, spec: str) -> str:
        return "None" if self == NO_ROW else format(int(self), spec)


def text_of(value: Any, spec: str = "") -> Text:
    if isinstance(value, Text):
        if spec:
            raise value._unknown()
        return value
    if not is_symbolic(value):
        return Text((format(value, spec),))
    if isinstance(value, Symbol):
        kind = node_of(value).type
        assert isinstance(kind, Scalar)
        python = type(kind.dtype.type(0).item())
        format(python(0), spec)  # a bad spec is the user's error now, not the launch's later
        return Text(
            ((spec, python if isinstance(value, Weak) or spec else None),), (node_of(value),)
        )
    if key_of(value) is not None:
        return f"{type(value).__name__}[" + Text(((spec, RowNumber),), (_row_id(value),)) + "]"
    parts = [text_of(repr(x) if isinstance(x, str) else x, spec) for x in parts_of(value) or ()]
    if isinstance(value, list):
        return "[" + joined(parts, ", ") + "]"
    if type(value) is tuple:
        return "(" + joined(parts, ", ") + (",)" if len(parts) == 1 else ")")
    if hasattr(value, "_fields"):
        parts = [f"{name}=" + part for name, part in zip(value._fields, parts, strict=True)]
    return f"{type(value).__name__}(" + joined(parts, ", ") + ")"


def _row_id(row: Any) -> ir.Value:
    trace, key, position = current(), row.__row__, here()
    result, present = ir.Variable(Scalar.I32), negate(key.is_none())
    row_id = ir.RowId(Scalar.I32, args=(key.node,), position=position)
    if isinstance(present, bool):
        return trace.emit(row_id)
    found = Draft([row_id, ir.Assign(result, args=(row_id,))])
    absent = Draft([ir.Assign(result, args=(const(Scalar.I32, NO_ROW),))])
    trace.emit(ir.If(args=(node_of(present),), position=position), found, absent)
    return trace.emit(ir.Read(Scalar.I32, result, position=position))


def joined(texts: Iterable[Text], separator: str) -> Text:
    result = Text()
    for i, text in enumerate(texts):
        result = result + separator + text if i else text
    return result


def render(template: ir.Template, numbers: Sequence[Any]) -> str:
    """Fill a template with NumPy scalars."""
    values = iter(numbers)

    def shown(spec: str, python: type[Any] | None) -> str:
        return format(python(next(values)), spec) if python else str(next(values))

    return "".join(part if isinstance(part, str) else shown(*part) for part in template)
