"""Queries: a key of another relation, seen from the row that it leads to."""

from __future__ import annotations

import copy
import typing
from collections.abc import Callable, Iterator, Sequence
from types import FunctionType
from typing import Any, ClassVar, Generic, Protocol, Self, TypeVar, overload

from relalg.staging import ir
from relalg.staging.capture.calls import callee
from relalg.staging.errors import RelalgError, SchemaError, StagingError
from relalg.staging.ir.types import Inverse, Table
from relalg.staging.tracing.forms import parts_of
from relalg.staging.tracing.symbols import Key, key_of
from relalg.staging.tracing.trace import Hints, Trace, tracing
from relalg.typed.fields import Keys
from relalg.typed.kinds import KeyKind, kind_of
from relalg.typed.relations import Holder, Member, Relation, table_of
from relalg.typed.rows import Rows, referrers
from relalg.typed.scopes import own_annotations, scope_of

_R = TypeVar("_R", bound=Relation)
_R_contra = TypeVar("_R_contra", bound=Relation, contravariant=True)
_A = TypeVar("_A", bound=Relation)
_B = TypeVar("_B", bound=Relation)
_B_co = TypeVar("_B_co", bound=Relation, covariant=True)


class _Base(Protocol[_R_contra]):
    """A row of some base class of a relation, which is all that a type variable's bound can say."""

    __table__: ClassVar[Table]

    def __eq__(self, other: _R_contra, /) -> bool: ...  # type: ignore[override]


class _Probe(Trace):
    def check_tested(self) -> None:
        """Do nothing: a query's function only names keys, so it need not test the nullable ones."""


class Query(Member, Generic[_R, _B_co]):
    """`edges: Query[Vertices, Edges] = Query(lambda e: e.tail)`: the rows whose key is this row."""

    def __init__(
        self,
        key: Callable[[_B_co], _R | Keys[_R] | _Base[_R] | tuple[_Base[_R] | None, ...] | None],
    ) -> None:
        if not callable(key):
            raise SchemaError(f"Query needs a function, as in Query(lambda e: e.tail), not {key!r}")
        self._key = key
        self._relation: Any = None
        self._name = ""
        self._annotation: Any = None

    def __repr__(self) -> str:
        return f"<query {self._name}>"

    def __set_name__(self, owner: type[Any], name: str) -> None:
        if self._relation is None:  # otherwise `owner` only keeps it, as a dataclass's default
            self._owner = owner
            self._annotation = self._annotation or own_annotations(owner).get(name)

    def _annotations(self) -> Sequence[object]:
        return [self._annotation] if self._annotation else []

    def _for_class(self, relation: type[Relation], name: str) -> Member:
        new = copy.copy(self)
        new._relation, new._name = relation, f"{relation.__name__}.{name}"
        return new

    def _source(self) -> Table:
        declared, scope = scope_of(self._relation, self._owner).unfold(self._annotation)
        if typing.get_origin(declared) in (Query, Rows):
            source = kind_of(typing.get_args(declared)[-1], scope)
            if isinstance(source, KeyKind):
                is_own = source.type.relation is self._owner  # like a key, it follows the subclass
                return table_of(self._relation) if is_own else source.type
        raise SchemaError(
            f"annotate it as Query[{self._relation.__name__}, SomeRelation], or have its @query "
            "return Rows[SomeRelation]"
        )

    def _inverse(self, resolve: Callable[[Table], Table]) -> Inverse:
        """Run the key's function on a symbolic row, to see which slots it reads."""
        try:
            row = ir.Input(resolve(self._source()))
            with tracing(_Probe(resolve, Hints())):
                found = callee(self._key)(Key(row).row())
            return Inverse(tuple(dict.fromkeys(self._slots(found, row))))
        except (RelalgError, AttributeError, TypeError, IndexError) as error:
            raise SchemaError(f"the query {self._name}: {error}") from None

    def _slots(self, found: object, row: ir.Value) -> Iterator[Any]:
        parts, key = parts_of(found), key_of(found)
        if parts:
            for part in parts:
                yield from self._slots(part, row)
            return
        node = key.node.args[0] if key and isinstance(key.node, ir.Require) else key and key.node
        if not isinstance(node, ir.LoadField) or node.args[0] is not row:
            raise SchemaError("its function must return a key field of its row, as in e.tail")
        if ir.table_of(node).relation is not self._relation:
            raise SchemaError(f"{node.column} leads to {node.type}, not {self._relation.__name__}")
        yield node.column, node.slot

    @overload
    def __get__(self, row: None, owner: object) -> Self: ...
    @overload
    def __get__(self, row: _R, owner: object) -> Rows[_B_co]: ...
    @overload
    def __get__(self, row: Holder, owner: object) -> Self: ...
    def __get__(self, row: Any, owner: Any) -> Any:
        if row is not None and self._relation is None:
            raise SchemaError("a Query must be declared in the body of its relation")
        return referrers(row, self._inverse) if isinstance(row, Relation) else self

    def _assign(self, row: Any, value: Any) -> None:
        raise StagingError(f"{self._name} is a query. Write the key that it inverts")


class InheritedQuery(Protocol[_B_co]):
    """What `@query` is to a checker: on each subclass, a query of that subclass."""

    @overload
    def __get__(self, row: None, owner: type[_A]) -> Query[_A, _B_co]: ...
    @overload
    def __get__(self, row: Relation, owner: object) -> Rows[_B_co]: ...


def query(key: Callable[[Any], object]) -> Callable[[Callable[[_R], Rows[_B]]], InheritedQuery[_B]]:
    """Declare a query whose rows are a type parameter of its class; the body returns stored().

    mypy refuses `Vertices.edges` on a subclass where the generic base declared it by annotation.
    """
    if isinstance(key, FunctionType) and key.__code__.co_varnames[:1] == ("self",):
        raise SchemaError("@query needs the key, as in @query(lambda e: e.tail)")
    made: Any = Query(typing.cast(Any, key))

    def declare(declaration: Callable[..., Any]) -> Any:
        made._annotation = own_annotations(declaration).get("return")
        if made._annotation is None:
            raise SchemaError(
                f"@query {declaration.__name__} needs a return annotation, such as Rows[Edges]"
            )
        return made

    return declare


def query_name(query: Query[Any, Any]) -> str:
    return query._name


def query_relation(query: Query[Any, Any]) -> Any:
    """The relation that declares a query, or None."""
    return query._relation


def query_source(query: Query[Any, Any]) -> Table:
    """The table whose rows a query finds."""
    return query._source()


def inverse_of(query: Query[Any, Any], resolve: Callable[[Table], Table]) -> Inverse:
    """The keys that a query inverts."""
    return query._inverse(resolve)


def queries_of(relation: type[Relation]) -> list[Query[Any, Any]]:
    return [member for member in vars(relation).values() if isinstance(member, Query)]
