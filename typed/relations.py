"""Relations: a subclass declares a table, and its instances are that table's rows."""

from __future__ import annotations

import inspect
import typing
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Protocol, Self, TypeVar

from relalg.staging import ir
from relalg.staging.advice import no_field
from relalg.staging.errors import SchemaError, StagingError
from relalg.staging.ir.types import Column, Inverse, RowBase, Scalar, Table
from relalg.staging.source import here
from relalg.staging.tracing.arithmetic import negate, truth
from relalg.staging.tracing.symbols import Key, Truth, describe, key_of, typed
from relalg.staging.tracing.trace import active, emit, op
from relalg.typed.scalars import Bool, Int32
from relalg.typed.scopes import QuotedArgument, is_class_variable, own_annotations, record_namespace


class HostRow(Protocol):
    """What a row that the host reads gets from its store."""

    @property
    def row_id(self) -> int: ...
    @property
    def is_gone(self) -> bool: ...
    def resolve(self, table: Table) -> Table: ...
    def read(self, column: Column) -> Any: ...
    def referrers(self, inverse: Inverse) -> list[Any]: ...
    def coordinates(self) -> tuple[int, ...]: ...
    def cell(self, table: Table, coordinates: Sequence[int]) -> Any: ...


def declare_annotations_with(declare: Callable[[type[Relation], Any], Member]) -> None:
    """Set how an annotation with no value becomes a member. The module `fields` calls this."""
    Member._declare = staticmethod(declare)


class Member:
    """A field or a query. Each subclass of its relation gets a copy of its own."""

    _declare: ClassVar[Any]  # makes the member for an annotation with no value

    def _for_class(self, relation: type[Relation], name: str) -> Member:
        raise NotImplementedError

    def _assign(self, row: Any, value: Any) -> None:
        """Do `row.name = value`. A `__set__` would also catch a dataclass's attribute."""
        raise NotImplementedError

    def _annotations(self) -> Sequence[object]:
        return ()

    def __deepcopy__(self, memo: object) -> Self:
        return self  # like a class, it names data and holds none


class Holder(Protocol):
    """Any object but a row, whose `==` takes only its like. It may keep a field or a query."""

    def __eq__(self, other: object, /) -> bool: ...


class Relation(RowBase):
    """A subclass declares a table; its instances are that table's rows."""

    __slots__ = ()
    __table__: ClassVar[Table]
    __definitions__: ClassVar[dict[object, Any]]  # its own viewdefs and invariants
    __primary_key__: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls, *, primary_key: tuple[str, str] | None = None) -> None:
        """`primary_key` names the two keys in which a join puts its pair, one row for each."""
        super().__init_subclass__()
        if cls.__module__ != "relalg.typed.grids":
            cls.__table__ = Table(
                cls.__name__,
                cls,
                getattr(cls, "__periodic__", ()),
                getattr(cls, "__sparse__", False),
            )
            _install_members(cls)
        if primary_key is not None:
            cls.__primary_key__ = _checked_key(cls, primary_key)

    if TYPE_CHECKING:

        def __eq__(self, other: Self) -> Bool: ...  # type: ignore[override]
        def __ne__(self, other: Self) -> Bool: ...  # type: ignore[override]
        def __hash__(self) -> int: ...

    else:

        def __init__(self, *args, **kwargs):
            name = type(self).__name__
            raise SchemaError(f"rows are not made by hand. Use store.add({name}, count)")

        def __class_getitem__(cls, arguments):
            if not hasattr(super(), "__class_getitem__"):
                raise TypeError(f"type {cls.__name__!r} is not subscriptable")
            given = arguments if isinstance(arguments, tuple) else (arguments,)
            return super().__class_getitem__(tuple(map(QuotedArgument.of, given)))

        def __setattr__(self, name, value):
            member = inspect.getattr_static(type(self), name, None)
            if isinstance(member, Member):
                member._assign(self, value)
            elif hasattr(member, "__set__"):
                object.__setattr__(self, name, value)
            else:
                raise StagingError(no_field(self, name))

        def __eq__(self, other):
            return _equal(self, other)

        def __ne__(self, other):
            return negate(_equal(self, other))

        def __hash__(self):
            if key_of(self) is not None:
                raise StagingError("a row in a kernel cannot be a key of a dict or a set")
            return hash(self.__row__)

        def __bool__(self):
            return key_of(self) is None or bool(truth(self))

        def __advice__(self):
            offsets = ", ".join(("dx", "dy", "dz")[: self.__table__.axes])
            ways = f"c({offsets}) for a neighbour, index(c)" if offsets else "row_id"
            return f"A row is no number and no array. Use a field, a key or {ways}"

        def __copy__(self):
            return self

        def __deepcopy__(self, memo):  # a row names data, and must not take its store along
            return self

        def __repr__(self):
            name = type(self).__name__
            return f"<a row of {name}>" if key_of(self) else str(self.__row__)


def _checked_key(cls: type[Relation], names: object) -> tuple[str, ...]:
    if not isinstance(names, tuple | list) or len(names) != 2 or names[0] == names[1]:
        raise SchemaError(f"the primary key of {cls.__name__} is two fields' names, not {names!r}")
    for name in names:
        if not isinstance(name, str) or not isinstance(vars(cls).get(name), Member):
            raise SchemaError(f"{cls.__name__} has no field {name!r} for its primary key")
    return tuple(names)


def _install_members(cls: type[Relation]) -> None:
    declared = [value for value in vars(cls).values() if isinstance(value, Member)]
    record_namespace(cls, [text for member in declared for text in member._annotations()])
    members: dict[str, Member] = {}
    for name, annotation in own_annotations(cls).items():
        if name not in vars(cls) and not is_class_variable(annotation):
            members[name] = Member._declare(cls, annotation)
        elif "Field[" in str(annotation) and not isinstance(vars(cls).get(name), Member):
            raise SchemaError(
                f"{cls.__name__}.{name} is a field, and takes no default. Values start at zero; "
                "load others with store[field] = ..."
            )
    for base in cls.__mro__:
        for name, value in vars(base).items():
            if isinstance(value, Member) and inspect.getattr_static(cls, name) is value:
                members.setdefault(name, value)
    copies: dict[int, Member] = {}
    for name, member in members.items():
        copy = copies.setdefault(id(member), member._for_class(cls, name))
        setattr(cls, name, copy)
        private = f"_{cls.__name__.lstrip('_')}__"
        if name.startswith(private):  # `__x` keeps its name outside the class too
            setattr(cls, name[len(private) - 2 :], copy)


def table_of(relation: object) -> Table:
    """The table that a relation, or `Row[relation]`, declares."""
    if (
        isinstance(relation, type)
        and issubclass(relation, Relation)
        and hasattr(relation, "__table__")
    ):
        return relation.__table__  # as for each swap and load, which `typing` would slow
    if typing.get_origin(relation) is Annotated:
        return table_of(typing.get_args(relation)[0])
    cls = typing.get_origin(relation) or relation
    if not (isinstance(cls, type) and issubclass(cls, Relation) and hasattr(cls, "__table__")):
        raise SchemaError(f"{relation!r} is no table. Declare one by subclassing Relation")
    if any(part is not Any and not isinstance(part, TypeVar) for part in typing.get_args(relation)):
        raise SchemaError(
            f"type arguments alone make no table. Declare one: class Mine({cls.__name__}[...]): ..."
        )
    return cls.__table__


def redefinition(wanted: type[Any], *found: type[Any]) -> str:
    """A sentence to end an error with, if a class is taken for another of the same name."""
    if all(other is wanted or other.__name__ != wanted.__name__ for other in found):
        return ""
    return (
        f". There are two classes named {wanted.__name__}, as when a notebook's cell runs again. "
        "After redefining a class, make its stores and kernels anew"
    )


def handle_of(row: object, user: str) -> Key | HostRow:
    """A row's handle, for use where the caller is: in a kernel or on the host."""
    if not isinstance(row, Relation):
        raise StagingError(f"{user} needs a row, not {describe(row)}")
    if active.trace is not None and key_of(row) is None:
        raise StagingError(f"{row!r} is a row of the host. Pass it to the kernel as an argument")
    handle: Key | HostRow = row.__row__
    return handle


def _equal(row: Relation, other: object) -> Truth | bool:
    key = key_of(row)
    if other is None:
        return key is not None and key.is_none()
    if key is None and active.trace is None:
        return isinstance(other, Relation) and bool(row.__row__ == other.__row__)
    if type(other) is not type(row):
        raise StagingError(f"{describe(row)} cannot be compared with {describe(other)}")
    a, b = (handle_of(each, "==") for each in (row, other))
    assert isinstance(a, Key)
    assert isinstance(b, Key)
    return a.node is b.node or Truth(op("eq", a.node, b.node))


def row_id(row: Relation) -> Int32:
    """The row's position in `store[field]`; for a grid, in that array flattened."""
    handle = handle_of(row, "row_id")
    if not isinstance(handle, Key):
        return Int32(handle.row_id)
    number: Int32 = typed(emit(ir.RowId(Scalar.I32, args=(handle.followed(),), position=here())))
    return number


class View(Relation):
    """A subclass declares a table whose rows come from `@viewdef`s, ordered by their keys."""

    __slots__ = ()


del View.__table__
