"""Symbolic values: what a staged function computes with. `arithmetic` gives them operators."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any, Self

from relalg.staging import ir
from relalg.staging.errors import KernelError, StagingError
from relalg.staging.ir.types import NO_ROW, RowBase, Scalar, Table
from relalg.staging.source import here
from relalg.staging.tracing.trace import Facts, active, current, emit, op


def needs_source(what: str) -> StagingError:
    return StagingError(
        f"{what} depends on the row, but Python needs it now. This happens inside a function that "
        "relalg cannot rewrite: a built-in, another library's, or one whose source text is not at "
        "hand (`exec`, the plain prompt, a file edited since its import). Put the function in a "
        "file, or use the builders when, select, loop_while and for_each"
    )


class Symbol:
    """One scalar. Around a constant node it is an ordinary number, also on the host."""

    __slots__ = ("_node",)
    __array_ufunc__ = None  # makes NumPy's scalars defer to our reflected operators

    def __init__(self, node: ir.Value) -> None:
        self._node = node

    def _known(self, error: StagingError | None = None) -> Any:
        if isinstance(self._node, ir.Const):
            return self._node.value.item()
        raise error or StagingError(
            f"this {describe(self)} is known only when the kernel runs, so it cannot become a "
            "Python value. Use relalg's functions (sqrt, floor ...) and casts (Int32(x))"
        )

    def __bool__(self) -> bool:
        return bool(self._known(needs_source("a condition")))

    def __hash__(self) -> int:
        return hash(self._known())

    def __format__(self, spec: str) -> str:
        return format(self._known(), spec) if spec and not is_symbolic(self) else str(self)

    def __str__(self) -> str:
        return str(self._node.value) if isinstance(self._node, ir.Const) else repr(self)

    def __repr__(self) -> str:
        if isinstance(self._node, ir.Const):
            return f"{describe(self)}({self})"
        if active.trace is not None:
            raise StagingError(
                f"this {describe(self)} is known only when the kernel runs, so it cannot become a "
                "Python string. To print it, use an f-string"
            )
        return f"<symbolic {describe(self)}>"


def node_of(symbol: Symbol) -> ir.Value:
    """The IR value that a scalar stands for. It is no attribute, so that users do not see it."""
    return symbol._node


def known_value(symbol: Symbol) -> Any:
    """The Python number that a constant holds. Any other symbol is refused."""
    return symbol._known()


class Typed(Symbol):
    """A number of a stated precision. The floor above registers a class for each."""

    __slots__ = ()


CLASSES: dict[Scalar, type[Typed]] = {}


class Truth(Symbol):
    """A symbolic `bool`, with what each outcome tells about nullable keys."""

    __slots__ = ("if_false", "if_true")

    def __init__(
        self, node: ir.Value, if_true: Facts = frozenset(), if_false: Facts = frozenset()
    ) -> None:
        self._node, self.if_true, self.if_false = node, if_true, if_false


class Weak(Symbol):
    """A symbolic Python `int` or `float`: 64 bits, until it meets a typed value.

    A float that varies by row is also computed in single precision, as `single`; whichever goes
    unused is dropped. An int is `exact` if unrolling a range would make it a real Python int, which
    cannot overflow; `bounds` then hold it, where they are known.
    """

    __slots__ = ("bounds", "exact", "single")

    def __init__(
        self,
        node: ir.Value,
        single: ir.Value | None = None,
        *,
        exact: bool = False,
        bounds: tuple[int, int] | None = None,
    ) -> None:
        self._node, self.single, self.exact, self.bounds = node, single, exact, bounds


def typed(node: ir.Value) -> Any:
    """The `Bool` or the number that holds a scalar node."""
    if node.type is Scalar.BOOL:
        return bool(node.value) if isinstance(node, ir.Const) else Truth(node)
    assert isinstance(node.type, Scalar)
    number = object.__new__(CLASSES[node.type])
    number._node = node
    return number


class InArrays(Sequence[Any]):
    """The parts of a value that the IR holds in arrays. `stored` implements them."""

    def __init__(self, shape: tuple[int, ...], item: Any, arrays: tuple[ir.Value, ...]) -> None:
        self.shape, self.arrays = shape, arrays
        self.item = item  # the form of each part


class Composite:
    """An immutable value with parts: a vector, a matrix, an array or a struct.

    Its names are dunders, so that they can never clash with the members of a user's struct.
    """

    __slots__ = ("__parts__",)
    __parts__: Sequence[Any]

    if not TYPE_CHECKING:
        __array_ufunc__ = None

    @classmethod
    def __assemble__(cls, parts: Sequence[Any]) -> Self:
        """The value with these parts, which already have the right types."""
        value = object.__new__(cls)
        is_kept = isinstance(parts, tuple | InArrays)
        object.__setattr__(value, "__parts__", parts if is_kept else tuple(parts))
        return value

    @classmethod
    def __shape__(cls) -> tuple[int, ...]:
        """The length of each axis that can be indexed. A struct has none."""
        return ()

    def __with_attribute__(self, name: str, value: Any) -> Self:
        raise StagingError(f"{describe(self)} has no component {name!r} to assign")

    def __with_item__(self, index: Any, value: Any) -> Self:
        raise StagingError(f"{describe(self)} has no items to assign")


class Key:
    """A symbolic row. `path` says how it was reached, so that one test covers a second read.

    A path is a node, `(column, slot, path of the row)` or `(Var, slot)`.
    """

    __slots__ = ("_path", "_present", "node", "nullable")

    def __init__(self, node: ir.Value, nullable: bool = False, path: Hashable = None) -> None:
        self.node, self.nullable = node, nullable
        self.reached_by(path or node)

    def reached_by(self, path: Hashable) -> None:
        self._path = path
        self._present = not self.nullable or path in current().facts

    @property
    def path(self) -> Hashable:
        """How this key was reached, or its node if a key on that path has since been written."""
        step, written = self._path, current().written
        while isinstance(step, tuple):
            if written.get(step[0], 0) > self.node.born:
                return self.node
            step = step[-1]
        return self._path

    def _names(self) -> Facts:
        """What a test of this key is about. In a later loop, a write may yet come before it."""
        looped = any(draft.repeats and draft.born > self.node.born for draft in current().drafts)
        return frozenset([self.node] if looped else [self.node, self.path])

    @property
    def table(self) -> Table:
        return ir.table_of(self.node)

    def may_be_none(self, facts: Facts) -> bool:
        return not self._present and facts.isdisjoint(self._names())

    def row(self) -> Any:
        row = object.__new__(self.table.relation)
        object.__setattr__(row, "__row__", self)
        return row

    def is_none(self) -> Truth | bool:
        trace = current()
        if trace.untested is not None and trace.untested[0] == self.path:
            trace.untested = None
        if not self.nullable:
            return False
        test = op("eq", self.node, ir.Const(self.table, NO_ROW))
        return Truth(test, if_false=self._names())

    def followed(self) -> ir.Value:
        """The node of a key that must lead to a row."""
        if not self.nullable:
            return self.node
        current().check_tested()
        if self.may_be_none(current().facts):
            raise StagingError(
                f"this key to {self.table} may be None. Test it first, with `is not None`"
            )
        # Staging has ruled None out. The check stays, since following None would crash.
        message = "a key that is None was followed"
        return emit(
            ir.Require(self.table, KernelError, message, args=(self.node,), position=here())
        )


def goes_through(path: Hashable, owner: object) -> bool:
    return isinstance(path, tuple) and (path[0] is owner or goes_through(path[-1], owner))


def key_of(value: object) -> Key | None:
    handle = value.__row__ if isinstance(value, RowBase) else None
    return handle if isinstance(handle, Key) else None


def is_symbolic(value: object) -> bool:
    """Whether anything in a value is unknown until the kernel runs."""
    if isinstance(value, Symbol):
        return not isinstance(value._node, ir.Const)
    if isinstance(value, Composite):
        return isinstance(value.__parts__, InArrays) or any(map(is_symbolic, value.__parts__))
    if isinstance(value, tuple | list):
        return any(map(is_symbolic, value))
    return key_of(value) is not None


def python_type(value: object) -> type[Any]:
    """The class that a value has to the user's code."""
    if isinstance(value, Weak):
        return float if value._node.type is Scalar.F64 else int
    return bool if isinstance(value, Truth) else type(value)


def describe(value: object) -> str:
    """A value's type, as the user would write it."""
    if isinstance(value, Truth):
        return "Bool"
    if isinstance(value, RowBase):
        return f"Row[{type(value).__name__}]"
    if isinstance(value, tuple | list):
        return f"{type(value).__name__} of {len(value)}"
    return "None" if value is None else python_type(value).__name__


def advice_on(*things: object) -> str:
    """A sentence to end an error with, if one of these things is often mistaken for another.

    A class gives its own by the method `__advice__`.
    """
    found = (thing.__advice__() for thing in things if hasattr(type(thing), "__advice__"))  # type: ignore[attr-defined]
    return next((f". {text}" for text in found), "")
