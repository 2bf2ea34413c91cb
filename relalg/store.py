"""The store: all the data of one simulation, on one device."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from os import PathLike
from typing import Any, Literal, NoReturn, SupportsIndex, TypeVar, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

from relalg.algebra import keys
from relalg.algebra.sets import Map, Set, as_map, as_set, data_of, map_of, set_of, spaces_of
from relalg.algebra.spaces import check_space
from relalg.backends.device import Device
from relalg.executors.opening import open_context
from relalg.runtime import moves, parts, transfers
from relalg.runtime.activation import activate_cells, sparse_rows
from relalg.runtime.context import BaseStore
from relalg.runtime.devices import open_device
from relalg.runtime.parts import count_of
from relalg.runtime.steps import Deactivate, Step, Swap
from relalg.runtime.timings import Profile
from relalg.staging.errors import DataError, SchemaError
from relalg.staging.ir.types import Column, Table
from relalg.staging.tracing.symbols import describe
from relalg.storage import transfer
from relalg.storage.sparse import SparseRows, check_keys_of
from relalg.storage.tables import ColumnData, Style, TableData
from relalg.typed.arrays import Data, checked_slots
from relalg.typed.dtypes import FieldHolding, Holds, Numbers, RowIds, Unknown, Values
from relalg.typed.fields import Field, FieldOf, Keys, Reads, column_of, field_name, fields_of
from relalg.typed.generic import CompositeValue
from relalg.typed.globals import Global, global_kind, register_of, writable_register
from relalg.typed.grids import MAX_EXTENT, AnyGrid, check_axes
from relalg.typed.kinds import KeyKind, ScalarKind
from relalg.typed.queries import Query, inverse_of, queries_of
from relalg.typed.relations import Relation, redefinition, table_of
from relalg.typed.scalars import Bool, Integer, Real
from relalg.typed.schemas import check_settable, is_view
from relalg.typed.words import checked_words

_T = TypeVar("_T")
_D = TypeVar("_D", bound=np.generic)
_V = TypeVar("_V", bound=CompositeValue | tuple[Any, ...])
_F = TypeVar("_F", bound=Real)
_I = TypeVar("_I", bound=Integer)
_A = TypeVar("_A", bound=Relation)
_B = TypeVar("_B", bound=Relation)
_R = TypeVar("_R", bound=Relation)


class Store(BaseStore):
    """All the data of one simulation, on one device. `device` is "cpu", "cuda", "wgpu", or "python"
    for the slow interpreter.

    `threads` is for the CPU, and defaults to all cores. On a GPU, `block_size` fixes the threads in
    a block, and `synchronous` waits for each launch, to time it and to raise its errors at once.
    With `comm`, a communicator of mpi4py, its ranks share the rows, and all make the same calls.
    """

    def __init__(
        self,
        device: str = "cpu",
        *,
        threads: int | None = None,
        comm: Any = None,
        block_size: int | None = None,
        synchronous: bool = False,
    ) -> None:
        def opened(share: int | None) -> Device:
            chosen: object = device
            if isinstance(chosen, Device):
                return chosen
            return open_device(
                device, share if threads is None else threads, block_size, synchronous=synchronous
            )

        self._context = open_context(comm, device, opened)
        self._sets: dict[Table, Set[Any]] = {}

    def __repr__(self) -> str:
        every = self._context.storage.tables.values()
        counts = {rows.table: count_of(rows) for rows in every}
        tables = ", ".join(f"{table} {'?' if n is None else n}" for table, n in counts.items())
        return f"<store on {self._context.device.name}: {tables or 'empty'}>"

    def __reduce__(self) -> NoReturn:
        raise DataError("a store cannot be copied or pickled. Use its methods save and load")

    def _repr_html_(self) -> str:
        from relalg.displays.html import store_html

        return store_html(self._context)

    def add(self, relation: type[_R], size: SupportsIndex | Sequence[SupportsIndex] = 0) -> Set[_R]:
        """Make a relation's table, with `size` rows or a grid's shape. Return all its rows."""
        table = table_of(relation)
        _check_schema(table)
        with self._context.access("adding a table"):
            rows = self._context.executor.add(table, lambda: _shape(table, size))
        return self._whole(rows)

    def _whole(self, rows: TableData) -> Set[Any]:
        """The set of all of a table's rows. There is only one, since a set keeps the plans of
        launches on it."""
        if rows.table not in self._sets:
            self._sets.setdefault(rows.table, set_of(self._context, rows, None))
        return self._sets[rows.table]

    def all(self, relation: type[_R]) -> Set[_R]:
        """The set that `add` returned."""
        table = table_of(relation)
        try:
            return self._whole(self._context.storage.rows(table))
        except SchemaError as error:
            raise self._namesake(table.relation) or error from None

    def append(
        self,
        relation: type[_R],
        count: int,
        data: Mapping[Field[_R, Any], Data] | None = None,
    ) -> Set[_R]:
        """Add `count` rows after the last, and return them. If any data is bad, nothing changes.

        `data` is loaded into the new rows. It must have each key that may not be None.
        """

        def columns() -> dict[Column, Any]:
            given: object = {} if data is None else data
            if not isinstance(given, Mapping):
                raise DataError(
                    f"append takes a dict from fields to their data, not {describe(given)}"
                )
            return {self._declared(field): values for field, values in given.items()}

        context = self._context
        with context.access("appending rows") as storage:
            rows = storage.rows(table_of(relation))
            return set_of(context, rows, context.executor.append(rows, count, columns))

    def delete(self, rows: Set[Relation]) -> None:
        """Delete rows, and close up the ids of the rest. No row that stays may lead to one.

        Cells of a sparse grid become inactive, and its empty blocks are given back.
        """
        if data_of(as_set("delete", rows)).context is not self._context:
            raise SchemaError("these rows belong to another store")
        if isinstance(table := data_of(rows).rows, SparseRows) and data_of(rows).subset is None:
            run = functools.partial(table.deactivate, None)
            step = Deactivate(f"delete the cells of {table.table}", run, table=table.table)
            self._context.perform("deleting rows", run, lambda: [step])
            return
        with self._context.access("deleting rows"):
            if isinstance(table, SparseRows):
                table.deactivate(data_of(rows).ids)
            else:
                self._context.executor.delete(table, rows.ids)

    def activate(self, grid: type[AnyGrid], coordinates: ArrayLike) -> None:
        """Make cells of a sparse grid active. `coordinates` has a row for each, in any order."""
        with self._context.access("activating cells"):
            activate_cells(sparse_rows(self._context, table_of(grid), "activate"), coordinates)

    def coordinates(self, cells: Set[AnyGrid]) -> NDArray[np.int32]:
        """The coordinates of some cells of any grid, a row for each. They ascend, as ids do."""
        data = data_of(as_set("coordinates", cells))
        if data.context is not self._context:
            raise SchemaError("these rows belong to another store")
        with self._context.access("asking for coordinates"):
            if not data.rows.table.axes:
                raise SchemaError(f"coordinates needs a grid, and {data.rows.table} is none")
            return np.ascontiguousarray(data.rows.coordinates(cells.ids()).T)

    def __contains__(self, relation: object) -> bool:
        """Whether the store has this relation's table, or a subclass's."""
        wanted = table_of(relation).relation
        return any(issubclass(table.relation, wanted) for table in self._context.storage.tables)

    @overload
    def map(self, key: Field[_R, _B]) -> Map[_R, _B]: ...
    @overload
    def map(self, key: Field[_R, _B | None]) -> Map[_R, _B]: ...
    @overload
    def map(self, key: Reads[_R, Keys[_B]]) -> Map[_R, _B]: ...
    @overload
    def map(self, key: Reads[_R, tuple[Keys[_B], ...]]) -> Map[_R, _B]: ...
    @overload
    def map(self, key: Query[_R, _B]) -> Map[_R, _B]: ...
    def map(self, key: Any) -> Map[Any, Any]:
        """Each row paired with the rows that its key holds, or that its query finds, now."""
        with self._context.access("making a map") as storage:
            if isinstance(key, Query):
                slots = keys.slots_of_query(storage, key)
            elif isinstance(key, Field):
                slots = keys.slots_of(self._declared(key))
            else:
                raise SchemaError(f"a map is made of a key field or a query, not {describe(key)}")
            ends = storage.rows(slots[0][0].table), keys.target_of(storage, slots)
            found = map_of(self._context, *ends, keys.read_pairs(storage, slots))
        return found.reverse() if isinstance(key, Query) else found

    def tabulate(self, m: Map[_A, _B], first: Field[_R, _A], second: Field[_R, _B]) -> Set[_R]:
        """Add the table of two keys, with a row for each pair in the order of `m.pairs()`."""
        held = as_map("tabulate", m).pairs()
        with self._context.access("adding a table") as storage:
            keyed: list[Field[_R, Any]] = [first, second]
            for key, side in zip(keyed, spaces_of(m), strict=True):
                kind = column_of(key).kind if isinstance(key, Field) else None
                if not isinstance(kind, KeyKind):
                    raise SchemaError(f"tabulate needs fields that hold one key each, not {key!r}")
                check_settable(column_of(key))
                check_space(f"the map's side for {field_name(key)}", storage.rows(kind.type), side)
            if first is second or first.relation is not second.relation:
                raise SchemaError(f"tabulate needs two keys of one table, not {first}, {second}")
            rows = self.add(first.relation, len(held))
            self[first], self[second] = held.T
        return rows

    def _declared(self, field: object) -> Column:
        if not isinstance(field, Field):
            raise SchemaError(
                f"a store holds fields and globals, not a {describe(field)}. Name one, as in "
                "store[Vertices.pos]; for some rows of it, use read_part or load_part"
            )
        try:
            return keys.declared(self._context.storage, field)
        except SchemaError as error:
            raise self._namesake(field.relation) or error from None

    def _namesake(self, relation: type[Relation]) -> SchemaError | None:
        """The error for a class that the store lacks, if it has another of that name."""
        note = redefinition(relation, *(table.relation for table in self._context.storage.tables))
        lacks = note and relation not in self
        return SchemaError(f"the store has no {relation.__name__}{note}") if lacks else None

    def _column(self, field: object) -> ColumnData:
        with self._context.lock:
            return self._context.storage.column(self._declared(field))

    @overload
    def __getitem__(self, what: Global[_F]) -> float: ...
    @overload
    def __getitem__(self, what: Global[_I]) -> int: ...
    @overload
    def __getitem__(self, what: Global[Bool]) -> bool: ...
    @overload
    def __getitem__(self, what: Holds[Unknown]) -> Values[Any]: ...
    # mypy would take `_D` from where the array goes, and so miss a float of the wrong precision.
    @overload
    def __getitem__(self, what: Holds[Numbers[np.float32]]) -> Values[np.float32]: ...
    @overload
    def __getitem__(self, what: Holds[Numbers[np.float64]]) -> Values[np.float64]: ...
    @overload
    def __getitem__(self, what: Holds[Numbers[_D]]) -> Values[_D]: ...
    @overload
    def __getitem__(self, what: Holds[RowIds]) -> Values[np.int32]: ...
    @overload
    def __getitem__(self, what: Holds[Bool]) -> Values[np.bool_]: ...
    @overload
    def __getitem__(self, what: Global[_V] | FieldOf[Any, Any]) -> Values[Any]: ...
    def __getitem__(self, what: Any) -> Any:
        """A read-only copy, so that a write to it cannot be lost in silence."""
        with self._context.access("reading the store") as storage:
            if isinstance(what, Global):
                array = transfer.read_global(storage, register_of(what), global_kind(what))
                if isinstance(global_kind(what), ScalarKind):
                    return array.item()
            else:
                array = self._context.executor.read(self._declared(what))
        array.flags.writeable = False
        return array

    def __setitem__(self, what: FieldOf[Any, Any] | Global[Any], data: Data) -> None:
        """Load data, which is broadcast. If any of it is bad, nothing changes."""
        context = self._context
        if isinstance(what, Field):
            check_settable(self._declared(what))
        elif isinstance(what, Global):
            writable_register(what)

        def load() -> None:
            if isinstance(what, Global):
                register = register_of(what)
                context.executor.load_global(
                    register, lambda: checked_words(global_kind(what), data, register.name)
                )
            else:
                column = self._declared(what)
                (rows := context.storage.rows(column.table)).refresh()
                context.executor.load(
                    column, lambda: checked_slots(column.kind, data, rows.shape, column.name)
                )

        context.perform("loading the store", load, lambda: self._load_steps(what, data))

    @property
    def comm(self) -> Any:
        """The communicator that it was given, or None."""
        return self._context.executor.comm

    def owned(self, relation: type[_R]) -> Set[_R]:
        """The rows that this rank has now. Without `comm`, that is all of them."""
        with self._context.access("asking for a rank's rows") as storage:
            rows = storage.rows(table_of(relation))
            rows.refresh()
            return set_of(self._context, rows, self._context.executor.owned(rows))

    @overload
    def read_part(self, field: FieldHolding[Unknown], ids: ArrayLike) -> Values[Any]: ...
    @overload
    def read_part(self, field: FieldHolding[Numbers[_D]], ids: ArrayLike) -> Values[_D]: ...
    @overload
    def read_part(self, field: FieldHolding[RowIds], ids: ArrayLike) -> Values[np.int32]: ...
    @overload
    def read_part(self, field: FieldHolding[Bool], ids: ArrayLike) -> Values[np.bool_]: ...
    @overload
    def read_part(self, field: FieldOf[Any, Any], ids: ArrayLike) -> Values[Any]: ...
    def read_part(self, field: Any, ids: ArrayLike) -> NDArray[Any]:
        """A read-only copy of a field on the rows with these ids. Each rank may ask for others."""
        with self._context.access("reading the store"):
            array = parts.read(self._context, self._declared(field), ids)
        array.flags.writeable = False
        return array

    def load_part(self, field: FieldOf[Any, Any], ids: ArrayLike, data: Data) -> None:
        """Load the rows with these ids. Each rank may give any, whoever owns them."""
        with self._context.access("loading a part"):
            check_settable(column := self._declared(field))
            parts.load(self._context, column, ids, data)

    def partition(
        self, relation: type[Relation], ranks: ArrayLike, *, ids: ArrayLike | None = None
    ) -> None:
        """Give each row of a table to a rank, or with `ids` the rows that this rank names.

        Tables that have not been partitioned so will follow it.
        """
        with self._context.access("partitioning") as storage:
            parts.partition(self._context, storage.rows(table_of(relation)), ranks, ids)

    def _load_steps(self, what: FieldOf[Any, Any] | Global[Any], data: Any) -> list[Step]:
        if isinstance(what, Global):
            register = register_of(what)
            words = checked_words(global_kind(what), data, register.name)
            return [moves.fill_global(register, global_kind(what), words)]
        return transfers.load(self._context, self._declared(what), data)

    def _pair(self, verb: str, a: object, b: object) -> tuple[Column, Column]:
        first, second = self._declared(a), self._declared(b)
        if first.table is not second.table or first.kind != second.kind:
            raise SchemaError(
                f"to {verb} fields, they need one table and one type, but {first} holds "
                f"{first.kind} and {second} holds {second.kind}"
            )
        for column in (first, second) if verb == "swap" else (second,):
            check_settable(column)
        return first, second

    def swap(self, a: Field[_R, _T], b: Field[_R, _T]) -> None:
        """Exchange the values of two fields, copying nothing."""
        pair = self._pair("swap", a, b)
        self._context.perform(
            "a swap", lambda: self._context.executor.swap(*pair), lambda: [Swap(*pair)]
        )

    def copy(self, source: Field[_R, _T], target: Field[_R, _T]) -> None:
        pair, context = self._pair("copy", source, target), self._context
        context.perform(
            "a copy", lambda: context.executor.copy(*pair), lambda: [transfers.copy(context, *pair)]
        )

    def pin_layout(
        self,
        what: type[Relation] | Field[Any, Any] | Sequence[Field[Any, Any]],
        layout: Literal["soa", "aos", "blocks"],
    ) -> None:
        """Fix how a table, a field or a group of fields lies in memory. No result changes.

        "soa" is an array for each scalar, "aos" a record for each row, and "blocks" the same
        record with 16 rows' values side by side.
        """
        if layout not in [style.value for style in Style]:
            raise DataError(f'a layout is "soa", "aos" or "blocks", not {layout!r}')
        context, style = self._context, Style(layout)
        with context.access("pinning a layout") as storage:
            rows = storage.rows(table_of(what)) if isinstance(what, type) else None
            named = what if isinstance(what, Sequence) else [what]
            fields = fields_of(rows.table.relation) if rows else named
            group = list(dict.fromkeys(map(self._declared, fields)))
            if rows is None and len({column.table for column in group}) != 1:
                raise SchemaError("a group is one or more fields of one table")
            context.executor.pin(group, style, rows)

    def save(self, path: str | PathLike[str]) -> None:
        """Write a checkpoint. An earlier file at `path` stays whole until the new one is."""
        with self._context.access("saving"):
            self._context.executor.save_checkpoint(path)

    def load(
        self, path: str | PathLike[str], *relations: type[Relation] | Field[Any, Any] | Global[Any]
    ) -> None:
        """Read a checkpoint, from any device. If it does not fit, nothing changes.

        `relations` names the tables that the store lacks, and may include outside fields and
        globals, where several have a saved name.
        """
        with self._context.access("loading a checkpoint"):
            self._context.executor.load_checkpoint(path, relations)

    def check(self) -> None:
        """Raise `DataError`, naming the row, if an invariant does not hold."""
        with self._context.access("checking invariants"):
            self._context.executor.check_invariants()

    def synchronize(self) -> None:
        """Wait until every launch has ended, and raise the error of one that failed."""
        with self._context.access("waiting for the device"):
            self._context.device.wait()

    def profile(self, *, reset: bool = False) -> Profile:
        """Time and bandwidth by kernel, since the store was made or the last `reset`."""
        with self._context.access("a profile") as storage:
            found = Profile(storage.meters)
            for meter in storage.meters.values() if reset else ():
                meter.words[:] = 0
        return found

    def borrow(
        self, field: FieldOf[Any, Any], *, order: Literal["host", "storage"] = "host"
    ) -> AbstractContextManager[Any]:
        """Lend a field as a writable array, for a `with` block. Keys are read-only.

        It is CuPy's on "cuda", and otherwise NumPy's. Nothing is copied for a grid, or with
        `order="storage"`.
        """
        if order not in ("host", "storage"):
            raise DataError(f'order is "host" or "storage", not {order!r}')
        return self._lend(self._declared(field), in_place=order == "storage")

    @contextlib.contextmanager
    def _lend(self, column: Column, *, in_place: bool) -> Iterator[Any]:
        context = self._context
        with context.access("borrowing"):
            loan = context.executor.lend(column, in_place=in_place)
        context.loans.append(loan)
        try:
            yield loan.array
        finally:
            with context.lock:
                context.loans.remove(loan)
                loan.end()


def _check_schema(table: Table) -> None:
    """Resolve every annotation, so that a bad one shows when its table is added."""
    for field in fields_of(table.relation):
        _ = field.kind
        check_keys_of(column_of(field))
    for query in queries_of(table.relation):
        inverse_of(
            query, lambda other: table if issubclass(table.relation, other.relation) else other
        )


def _shape(table: Table, size: Any) -> tuple[int, ...]:
    check_axes(table)
    axes = table.axes or 1
    try:
        sizes = size if isinstance(size, tuple | list) or np.ndim(size) else (size,)
        shape = tuple(map(operator.index, sizes))
    except TypeError:
        shape = ()
    if shape == (0,):
        return shape * axes
    if len(shape) != axes or min(shape) < 0 or isinstance(size, bool):
        wanted = f"a tuple of {axes} sizes" if axes > 1 else "a number of rows"
        raise DataError(f"{table} needs {wanted}, not {size!r}")
    if is_view(table):
        raise DataError(f"the rows of the view {table} come from its viewdef. Give no size")
    if table.axes and max(shape) > MAX_EXTENT:
        raise DataError(f"a grid is limited to {MAX_EXTENT:,} cells along an axis")
    return shape
