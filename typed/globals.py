"""Globals: one value in each store, which kernels read or reduce."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar

from relalg.staging.errors import SchemaError, StagingError
from relalg.staging.ir.types import Register
from relalg.staging.tracing.promotion import operand
from relalg.staging.tracing.trace import active
from relalg.typed import kinds, slots
from relalg.typed.arrays import Data
from relalg.typed.kinds import Kind, ScalarKind
from relalg.typed.scalars import NumberAttribute
from relalg.typed.words import as_type, checked_words

_T = TypeVar("_T")


class Global(Generic[_T]):
    """`g.value` in a kernel, and `store[g]` on the host. Each store starts it at `initial`."""

    __slots__ = ("__weakref__", "_kind", "_register")

    def __init__(self, kind: type[_T], initial: Data = 0) -> None:
        self._kind, name = kinds.kind_of(kind), slots.assigned_name("global")
        leaves = kinds.leaves(self._kind)
        scalars = tuple(leaf.type for leaf in leaves if isinstance(leaf, ScalarKind))
        if len(scalars) != len(leaves):
            raise SchemaError(f"{name} cannot hold a key. Keep it in a table of one row")
        words = checked_words(self._kind, initial, name)
        views = {scalar: as_type(words, scalar.dtype) for scalar in set(scalars)}
        self._register = Register(name, scalars, tuple(views[x][i] for i, x in enumerate(scalars)))
        self._register.has_global = True
        slots.register_external(self)

    def __repr__(self) -> str:
        return f"<global {self._register}>"

    def __deepcopy__(self, memo: object) -> Self:
        return self  # a copy would be another global, which no kernel writes

    def __advice__(self) -> str:
        return "In a kernel, read or reduce a Global's `value`, as in `total.value += x`"

    if TYPE_CHECKING:
        value: NumberAttribute[_T]

        @property
        def __held__(self) -> _T: ...

    else:
        __hash__ = object.__hash__

        def __bool__(self):
            raise _no_number(self._register)

        def __eq__(self, other):
            if operand(other) is not None:
                raise _no_number(self._register)
            return NotImplemented

        @property
        def value(self):
            if self._register.is_read_only and active.trace and active.trace.role == "operation":
                raise StagingError(
                    f"an operation cannot read {self._register}, which is not kept up to date "
                    "while rows come and go. Read it on the host, and pass it as an argument"
                )
            return slots.load_global(_in_kernel(self._register), self._kind)

        @value.setter
        def value(self, value):
            slots.store_global(_in_kernel(writable_register(self)), self._kind, value)


def register_of(scalar: Global[Any]) -> Register:
    """The IR's name for a global."""
    return scalar._register


def global_for(register: Register, kind: Kind) -> Global[Any]:
    """A global for one of the library's own registers. Checkpoints leave it out."""
    made: Global[Any] = object.__new__(Global)
    made._kind, made._register, register.has_global = kind, register, True
    return made


def writable_register(scalar: Global[Any]) -> Register:
    if (register := scalar._register).is_read_only:
        raise SchemaError(f"{register} is kept by the library, and can only be read")
    return register


def global_kind(scalar: Global[Any]) -> Kind:
    return scalar._kind


def _no_number(register: Register) -> StagingError:
    use = "its `value`" if active.trace else "store[...]"
    return StagingError(f"a Global is no number or truth value. For that of {register}, use {use}")


def _in_kernel(register: Register) -> Register:
    if active.trace is None:
        raise StagingError(f"{register} has a value in each store. On the host, use store[...]")
    return register
