"""Fields: a value for each row of a relation."""

# The overloads without a body describe methods that are installed at run time.
# mypy: disable-error-code="no-overload-impl"

from __future__ import annotations

import dataclasses
import typing
import weakref
from collections.abc import Callable, Sequence
from typing import (
    TYPE_CHECKING,
    Any,
    Generic,
    Literal,
    Never,
    Protocol,
    Self,
    TypeAlias,
    TypeVar,
    overload,
)

from relalg.staging.errors import SchemaError, StagingError
from relalg.staging.ir.types import Column, Inverse, Table
from relalg.staging.tracing.symbols import Key, describe
from relalg.typed import kinds, slots
from relalg.typed.kinds import Kind, kind_of
from relalg.typed.linear import Linear
from relalg.typed.matrices import Mat
from relalg.typed.relations import (
    Holder,
    Member,
    Relation,
    declare_annotations_with,
    handle_of,
    table_of,
)
from relalg.typed.rows import Rows, referrers
from relalg.typed.scalars import AnyOf, Integer, Number, Real
from relalg.typed.scopes import own_annotations, scope_of
from relalg.typed.vectors import Vec

_T = TypeVar("_T")
_T_co = TypeVar("_T_co", covariant=True)
_F = TypeVar("_F", bound=Real)
_I = TypeVar("_I", bound=Integer)
_X = TypeVar("_X", bound="Number | Vec[Any, Any] | Mat[Any, Any, Any] | Linear")
_R = TypeVar("_R", bound=Relation)
_A = TypeVar("_A", bound=Relation)
_B = TypeVar("_B", bound=Relation)
_R_co = TypeVar("_R_co", bound=Relation, covariant=True)
_R_contra = TypeVar("_R_contra", bound=Relation, contravariant=True)
Keys: TypeAlias = tuple[_B | None, ...]


class Reads(Protocol[_R_contra, _T_co]):
    """A field, for reading only."""

    def __getitem__(self, row: _R_contra, /) -> _T_co: ...


class FieldOf(Generic[_R_co, _T]):
    """For a parameter: a field of any subclass of a relation, indexed by rows of that relation.

    A `Field[Rivers, T]` is no `Field[Links, T]`, but it is a `FieldOf[Links, T]`. That a row is of
    the field's own table is checked when the kernel is staged.
    """

    if TYPE_CHECKING:

        @property
        def relation(self) -> type[_R_co]: ...
        @property
        def kind(self) -> type[_T]: ...
        @property
        def __held__(self) -> _T: ...
        def __getitem__(self, row: _R_co) -> _T: ...  # type: ignore[misc]
        @overload
        def __setitem__(self, row: _R_co, value: _T) -> None: ...  # type: ignore[misc]
        @overload
        def __setitem__(self: FieldOf[_A, _F], row: _A, value: AnyOf[_F | float]) -> None: ...
        @overload
        def __setitem__(self: FieldOf[_A, _I], row: _A, value: AnyOf[_I | int]) -> None: ...
        @overload
        def __setitem__(self: FieldOf[_A, _X], row: _A, value: _X | Literal[0]) -> None: ...


class Field(Member, FieldOf[_R, _T]):
    """Declare one as `pos: Field[Vertices, Vec3f]`, or add one from outside by a call."""

    def __init__(self, relation: type[_R], value: type[_T]) -> None:
        kind = kind_of(value)
        self._setup(table_of(relation).relation, slots.assigned_name("field"), lambda _: kind)
        slots.register_external(self)

    def _setup(self, relation: type[Any], name: str, resolve: Callable[[Any], Kind]) -> Self:
        self._relation: type[_R] = relation
        self._name = name
        # The kind depends on a subclass's type arguments. All copies of a field share this.
        self._resolve = resolve
        self._made: Column | None = None
        self._copies = weakref.WeakKeyDictionary[type[Any], Field[Any, _T]]()
        self._attribute: str | None = None
        return self

    def _copy(self, relation: type[Any], name: str) -> Field[Any, _T]:
        return object.__new__(type(self))._setup(relation, name, self._resolve)

    def _for_class(self, relation: type[Relation], name: str) -> Field[Any, _T]:
        if not issubclass(relation, self._relation):
            raise SchemaError(f"{relation.__name__}.{name} is a field of {self._relation.__name__}")
        new = self._copy(relation, f"{relation.__name__}.{name}")
        new._attribute = name
        return new

    def _on(self, relation: type[Any]) -> Field[Any, _T]:
        """The copy that a subclass has of this field."""
        if relation is self._relation:
            return self
        inherited = vars(relation).get(self._attribute or "")
        if isinstance(inherited, Field):
            return inherited
        if relation not in self._copies:  # added from outside, though the subclass may name it
            named = [f for f in fields_of(relation) if f._resolve is self._resolve]
            self._copies[relation] = named[0] if named else self._copy(relation, self._name)
        return self._copies[relation]

    @property
    def _column(self) -> Column:
        if self._made is None:
            try:
                kind = self._resolve(self._relation)
            except SchemaError as error:
                raise SchemaError(f"{self._name}: {error}") from None
            types = tuple(leaf.type for leaf in kinds.leaves(kind))
            self._made = Column(self._name, table_of(self._relation), types, kind)
        return self._made

    @property
    def relation(self) -> type[_R]:
        return self._relation

    @property
    def kind(self) -> type[_T]:
        return self._column.kind.python  # type: ignore[no-any-return]

    def __repr__(self) -> str:
        return f"<field {self._name}>"

    def __reduce__(self) -> tuple[Any, ...]:
        if self._attribute is None:
            raise SchemaError(f"{self._name} is not declared in a class, so it cannot be pickled")
        return getattr, (self._relation, self._attribute)

    def __advice__(self) -> str:
        value = f"row.{self._attribute}" if self._attribute else "field[row]"
        return f"{self._name} is the whole field. One row's value is {value}"

    def _column_for(self, row: object) -> Column:
        if not isinstance(row, self._relation):
            raise StagingError(
                f"{self._name} is a field of {self._relation.__name__}, and cannot be indexed by "
                + describe(row)
            )
        return self._on(type(row))._column

    def __getitem__(self, row: _R) -> _T:
        column, handle = self._column_for(row), handle_of(row, self._name)
        value: _T = (
            slots.load_field(column, handle) if isinstance(handle, Key) else handle.read(column)
        )
        return value

    @overload
    def __setitem__(self, row: _R, value: _T) -> None: ...
    @overload
    def __setitem__(self: Field[_R, _F], row: _R, value: AnyOf[_F | float]) -> None: ...
    @overload
    def __setitem__(self: Field[_R, _I], row: _R, value: AnyOf[_I | int]) -> None: ...
    @overload
    def __setitem__(self: Field[_R, _X], row: _R, value: _X | Literal[0]) -> None: ...
    def __setitem__(self, row: Any, value: Any) -> None:
        column, handle = self._column_for(row), handle_of(row, self._name)
        if not isinstance(handle, Key):
            raise StagingError(
                f"rows on the host are for reading. Write {self._name} in a kernel, or through "
                "store[field] = ... or store.borrow(field)"
            )
        slots.store_field(column, handle, value)

    @overload
    def __get__(self, row: None, owner: type[_A]) -> Field[_A, _T]: ...
    @overload
    def __get__(self, row: _R, owner: object) -> _T: ...  # Jedi matches nothing against Any
    @overload
    def __get__(self, row: Holder, owner: object) -> Field[_R, _T]: ...
    def __get__(self, row: Any, owner: Any) -> Any:
        return self[typing.cast(_R, row)] if isinstance(row, Relation) else self

    if TYPE_CHECKING:

        @overload
        def __set__(self, row: _R, value: _T) -> None: ...
        @overload
        def __set__(self: Field[_R, _F], row: _R, value: AnyOf[_F | float]) -> None: ...
        @overload
        def __set__(self: Field[_R, _I], row: _R, value: AnyOf[_I | int]) -> None: ...
        @overload
        def __set__(self: Field[_R, _X], row: _R, value: _X | Literal[0]) -> None: ...
        @overload
        def __set__(self, row: Holder, value: Field[_R, _T]) -> None: ...

    else:
        _assign = __setitem__
        __iter__ = None  # or Python would iterate by indexing with 0, 1, ...

    @overload
    def inverse(self: Field[_R, _B], row: _B) -> Rows[_R]: ...
    @overload
    def inverse(self: Field[_R, _B | None], row: _B) -> Rows[_R]: ...
    @overload
    def inverse(self: Reads[_A, Keys[_B]], row: _B) -> Rows[_R]: ...
    @overload
    def inverse(self: Reads[_A, tuple[Keys[_B], ...]], row: _B) -> Rows[_R]: ...
    def inverse(self: Any, row: Any) -> Rows[Any]:
        """The rows whose key is `row`, or whose keys include it."""

        def inverse(resolve: Callable[[Table], Table]) -> Inverse:
            column = self._on(resolve(table_of(self._relation)).relation)._column
            keys = tuple(
                (column, slot)
                for slot, kind in enumerate(column.slots)
                if isinstance(kind, Table) and resolve(kind).relation is type(row)
            )
            if not keys:
                raise StagingError(f"{column} holds {column.kind}, so never {describe(row)}")
            return Inverse(keys)

        return referrers(row, inverse)


def _inherited(kind: Kind, owner: type[Any], relation: type[Relation]) -> Kind:
    """In a subclass, a key from a relation to itself leads to the subclass."""
    if isinstance(kind, kinds.KeyKind) and kind.type.relation is owner:
        return dataclasses.replace(kind, type=table_of(relation))
    if isinstance(kind, kinds.Product) and kind.cls is tuple:
        parts = tuple(_inherited(part, owner, relation) for part in kind.parts)
        return dataclasses.replace(kind, parts=parts)
    return kind


def _unbound(owner: type[Relation], declared: Callable[[Any], Kind]) -> Field[Any, Any]:
    """A field of `owner`, for `_for_class` to copy and name."""
    field: Field[Any, Any] = object.__new__(Field)
    return field._setup(owner, "", lambda cls: _inherited(declared(cls), owner, cls))


def _annotated(owner: type[Relation], annotation: Any) -> Field[Any, Any]:
    """The field for an annotation in a class's body."""

    def resolve(relation: type[Relation]) -> Kind:
        declared, scope = scope_of(relation, owner).unfold(annotation)
        if typing.get_origin(declared) is not Field:
            raise SchemaError(
                f"declare a field as Field[{owner.__name__}, Float32], and a query with its key, "
                f"as Query[{owner.__name__}, Edges] = Query(lambda e: e.tail)"
            )
        home, value = typing.get_args(declared)
        home = scope.unfold(home)[0]
        home = typing.get_origin(home) or home
        if isinstance(home, type) and home is not Any and not issubclass(relation, home):
            raise SchemaError(f"it is declared as a field of {home.__name__}")
        return kind_of(value, scope)

    return _unbound(owner, resolve)


declare_annotations_with(_annotated)


class _Declaration(Member):
    """What `@field` leaves in a class's body, until the class exists."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._annotation = own_annotations(function).get("return")
        if self._annotation is None:
            raise SchemaError(f"@field {function.__name__} needs its type as a return annotation")

    def __set_name__(self, owner: type[Any], name: str) -> None:
        self._field = _unbound(owner, lambda cls: kind_of(self._annotation, scope_of(cls, owner)))

    def _annotations(self) -> Sequence[object]:
        return [self._annotation]

    def _for_class(self, relation: type[Relation], name: str) -> Member:
        return self._field._for_class(relation, name)


class InheritedField(Generic[_T]):
    """What `@field` is to a checker: on each subclass, a field of that subclass.

    `__set__` is generic in its row, since ty then lets the class's type parameters be covariant.
    """

    if TYPE_CHECKING:

        @overload
        def __get__(self, row: None, owner: type[_A]) -> Field[_A, _T]: ...
        @overload
        def __get__(self, row: Relation, owner: object) -> _T: ...
        @overload
        def __set__(self, row: _A, value: _T) -> None: ...
        @overload
        def __set__(self: InheritedField[_F], row: _A, value: AnyOf[_F | float]) -> None: ...
        @overload
        def __set__(self: InheritedField[_I], row: _A, value: AnyOf[_I | int]) -> None: ...
        @overload
        def __set__(self: InheritedField[_X], row: _A, value: _X | Literal[0]) -> None: ...


def field(declaration: Callable[[_R], _T]) -> InheritedField[_T]:
    """Declare a field whose type names a type parameter of its class; the body returns stored().

    mypy refuses `Edges.head` on a subclass where the generic base declared it by annotation.
    """
    return typing.cast("InheritedField[_T]", _Declaration(declaration))


def stored() -> Never:
    """The body of a `@field` or a `@query`, which is never run."""
    raise SchemaError("stored() stands only in a method that is marked with @field or @query")


# What the library asks of a field. These are no methods, so that users do not see them.


def column_of(field: Field[Any, Any], relation: type[Relation] | None = None) -> Column:
    """The IR's name for a field, or for the copy of it that a subclass of its relation has."""
    return (field if relation is None else field._on(relation))._column


def column_for(field: Field[Any, Any], row: object) -> Column:
    """The column that `field[row]` means. A row of another relation is refused."""
    return field._column_for(row)


def field_name(field: Field[Any, Any]) -> str:
    return field._name


def attribute_of(field: Field[Any, Any]) -> str | None:
    """The name under which its class declares a field; None for one that was added from outside."""
    return field._attribute


def named_field(relation: type[_R], value: type[_T], name: str) -> Field[_R, _T]:
    field = Field(relation, value)
    field._name = name
    return field


def field_for(column: Column) -> Field[Any, Any]:
    """A field for one of the library's own columns. Checkpoints and files leave it out."""
    field: Field[Any, Any] = object.__new__(Field)
    kind = column.kind
    field._setup(column.table.relation, column.name, lambda _: kind)._made = column
    return field


def fields_of(relation: type[Relation]) -> list[Field[Any, Any]]:
    return list({id(m): m for m in vars(relation).values() if isinstance(m, Field)}.values())


def added_columns(relation: type[Relation]) -> list[Column]:
    """Those of the fields that `Field(...)` has added to a relation, oldest first."""
    things = (reference() for reference in slots.externals.valuerefs())
    fields = (f for f in things if isinstance(f, Field) and issubclass(relation, f.relation))
    return [field._on(relation)._column for field in fields]
