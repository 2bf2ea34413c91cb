"""Adding a domain's tables to a store: all of them, or none."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from numpy.typing import ArrayLike

from relalg import Field, Relation, SchemaError, Store


def check_schema(store: Store, schema: object, bases: Sequence[type[Relation]]) -> None:
    """Raise `SchemaError` unless `schema` is a subclass of each base, and new to the store."""
    _check_store(store)
    if not (
        isinstance(schema, tuple | list)
        and len(schema) == len(bases)
        and all(isinstance(relation, type) for relation in schema)
        and all(map(issubclass, schema, bases))
    ):
        names = ", ".join(base.__name__ for base in bases)
        raise SchemaError(f"a schema is your subclasses of ({names}), in that order")
    _check_new(store, schema)


def add_tables(
    store: Store,
    sizes: Mapping[type[Relation], int | tuple[int, ...]],
    values: Mapping[Field[Any, Any], ArrayLike],
    *,
    uses: Mapping[type[Relation], int | tuple[int, ...]] | None = None,
) -> None:
    """Add tables and load their fields. If anything is refused, the store is unchanged.

    `uses` gives the sizes of the tables that the store already has, and to which new keys lead.
    """
    _check_store(store)
    _check_new(store, list(sizes))
    for relation in uses or ():
        store.all(relation)
    for field in values:
        if field.relation not in sizes:
            raise SchemaError(f"{field} belongs to none of the tables that are being added")
    # A store cannot drop a table, so a scratch one meets any refusal first. It also lacks the
    # user's other tables, and so refuses a key that leads into another mesh. It has the same
    # ranks, since ranks refuse a view.
    _fill(Store("python", comm=store.comm), {**(uses or {}), **sizes}, values)
    _fill(store, sizes, values)


def _fill(
    store: Store,
    sizes: Mapping[type[Relation], int | tuple[int, ...]],
    values: Mapping[Field[Any, Any], ArrayLike],
) -> None:
    for relation, size in sizes.items():
        store.add(relation, size)
    for field, data in values.items():
        store[field] = data


def _check_store(store: object) -> None:
    if not isinstance(store, Store):
        raise SchemaError(f"a domain needs a Store first, not a {type(store).__name__}")


def _check_new(store: Store, relations: Sequence[type[Relation]]) -> None:
    for relation in relations:
        if relation in store or any(_holds(store, base) for base in relation.__mro__):
            raise SchemaError(
                f"the store already has {relation.__name__}, or a base or subclass of it. Subclass "
                "the domain's relations anew for each use"
            )


def _holds(store: Store, cls: type[Any]) -> bool:
    """Whether the store has a table of exactly this class. `in` also finds its subclasses."""
    try:
        return cls in store and not any(subclass in store for subclass in cls.__subclasses__())
    except SchemaError:  # a mixin, or Relation itself
        return False
