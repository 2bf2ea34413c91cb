"""The `@operation` decorator, and the steps of a call: stage, prove, open an edit phase and run."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Concatenate, Generic

from typing_extensions import ParamSpec, TypeVar

from relalg import proofs
from relalg.algebra.set_data import SetData
from relalg.algebra.sets import Set, as_set, data_of
from relalg.backends.tuning import Tuning
from relalg.constraints.schema import Schema, schema_named_by
from relalg.constraints.staged_operation import StagedOperation, stage_operation
from relalg.edits import needs, programs
from relalg.edits.view_maintenance import ViewMaintainer, maintainer_of
from relalg.frontend.abstract_arguments import AbstractArguments, UnknowableError
from relalg.frontend.specialiser import Decorated, Resolve, Specialiser, Tables
from relalg.frontend.static_arguments import ArgumentKey
from relalg.runtime.context import BaseStore, Context, context_of
from relalg.runtime.host import Handle
from relalg.runtime.launch import positions
from relalg.staging import messages
from relalg.staging.errors import (
    DataError,
    KernelError,
    SchemaError,
    StagingError,
    VerificationError,
)
from relalg.staging.ir.types import Register, Table
from relalg.staging.source import user_depth
from relalg.staging.tracing.symbols import describe
from relalg.staging.tracing.trace import active
from relalg.storage.tables import TableData
from relalg.support.memo import Memo
from relalg.typed.relations import Relation

_P = ParamSpec("_P")
_Rest = ParamSpec("_Rest", default=...)
_Own = TypeVar("_Own", bound=Relation, default=Any)
_R_contra = TypeVar("_R_contra", bound=Relation, contravariant=True)


class OperationSpecialiser(Specialiser[ArgumentKey, StagedOperation]):
    """An operation's variants, with their proofs and the programs that run them."""

    row_messages = ("{} runs for a row",)

    def __init__(self, function: Callable[..., None]) -> None:
        super().__init__(function)
        self.memo = Memo()

    def stage(self, tables: Tables, key: ArgumentKey, resolve: Resolve) -> StagedOperation:
        return stage_operation(self.name, self.function, self.signature, tables[0], key, resolve)

    def from_annotations(self, resolve: Resolve | None) -> list[StagedOperation]:
        """The variants for arguments that are made up from the annotations."""
        try:
            abstract = AbstractArguments(self.signature)
            shapes = abstract.calls()
        except UnknowableError as error:
            raise StagingError(f"{self.name} can be verified only by a call: {error}") from None
        relation = self.signature.relation()
        table = resolve(relation.__table__) if resolve and relation else abstract.table
        return [self.variant((table,), shape, resolve or abstract.resolve) for shape in shapes]

    def without_store(self) -> list[tuple[StagedOperation, Schema]]:
        """Give each variant with the schema to prove it against in the absence of a store."""
        return [
            (variant, schema_named_by(variant.staged)) for variant in self.from_annotations(None)
        ]

    def is_proved(self, variant: StagedOperation, schema: Schema) -> bool:
        """Prove a variant, once. Raise if it is refuted; warn and return False if undecided."""

        def prove() -> bool:
            reason = proofs.prove(variant, schema)
            if reason is not None:
                message = (
                    f"{self.name} could be neither proved nor refuted ({reason}). It will run "
                    f"with checks, and be undone if it fails them\n{variant.position.quote()}"
                )
                warnings.warn(message, UserWarning, stacklevel=user_depth())
            return reason is None

        return self.memo.once((variant, schema), prove)


class Operation(Decorated[OperationSpecialiser], Generic[_R_contra, _P]):
    """A transaction on one row: it reads the state before it, and its effects land together."""

    def __init__(self, body: Callable[..., None]) -> None:
        if not callable(body) or isinstance(body, Operation):
            raise StagingError(f"@operation goes on a function, not on a {describe(body)}")
        super().__init__(OperationSpecialiser(body))
        self._name = self._specialiser.name

    def __repr__(self) -> str:
        return f"<operation {self._name}>"

    def __call__(self, row: _R_contra, /, *args: _P.args, **kwargs: _P.kwargs) -> bool:
        """Run it for a row taken from a set. False if it aborted."""
        self._check_place()
        handle = row.__row__ if isinstance(row, Relation) else None
        if not isinstance(handle, Handle):
            advice = (
                f"a set. Use {self._name}.each(rows)" if isinstance(row, Set) else describe(row)
            )
            raise StagingError(f"{self._name} runs for one row of a table, not for {advice}")
        return bool(self._run(handle.context, handle.rows, handle, args, kwargs))

    def each(self, over: Set[_R_contra], /, *args: _P.args, **kwargs: _P.kwargs) -> int:
        """Run it for each row in turn that has not gone by then. Count the runs that did not abort.

        If one fails, those before it stand.
        """
        self._check_place()
        chosen = data_of(as_set(self._name, over))
        return self._run(chosen.context, chosen.rows, chosen, args, kwargs)

    def verify(self, store: BaseStore | None = None) -> None:
        """Raise `VerificationError` if it can break the store's schema; or with no store, that of
        the relations which it names. Arguments are made up from their annotations.

        `store` is a `Store`.
        """
        if store is None:
            found = self._specialiser.without_store()
        elif isinstance(store, BaseStore):
            context = context_of(store)
            context.executor.check_alone(f"the operation {self._name}")
            with context.access("verifying an operation") as storage:
                variants, maintainer = (
                    self._specialiser.from_annotations(storage.resolve),
                    maintainer_of(context),
                )
                found = [(variant, maintainer.schema_for(variant)) for variant in variants]
        else:
            raise SchemaError(f"verify takes a store, or nothing, not {describe(store)}")
        for variant, schema in found:
            self._specialiser.is_proved(variant, schema)

    def _check_place(self) -> None:
        if active.trace is not None:
            raise StagingError(
                f"the operation {self._name} is called inside staged code. Make what they share a "
                "plain function, with no decorator"
            )

    def _run(
        self,
        context: Context,
        rows: TableData,
        over: SetData | Handle,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
    ) -> int:
        context.executor.check_alone(f"the operation {self._name}")
        with context.access("an operation", flushes=False) as storage:
            shape, numbers = self._specialiser.signature.split(context, args, kwargs)
            variant = self._specialiser.variant((rows.table,), shape, storage.resolve)
            maintainer = maintainer_of(context)
            ids: Any = slice(None)
            if isinstance(over, SetData):
                maintainer.flush()
                ids = ids if over.ids is None else over.ids
            wanted, is_checked = self._prepare(maintainer, variant, storage.tuning)
            phase, columns = maintainer.phase, maintainer.phase.columns(wanted)
            make = functools.partial(
                programs.operate, phase.metadata, variant, wanted, columns, is_checked
            )
            routine = self._specialiser.memo.once((phase.metadata, wanted, *columns.items()), make)
            for access in variant.staged.effects.accesses:
                if isinstance(access.target, Register):
                    buffer = storage.register(access.target)
                    _ = buffer.data if access.changes else buffer.read()
            allocator = phase.allocators[rows.table]
            work = [over.position] if isinstance(over, Handle) else allocator.positions[ids]
            keys = (
                x
                for x, p in zip(numbers, variant.program.parameters, strict=True)
                if isinstance(p.type, Table)
            )
            stable_ids = [x.stable_id if isinstance(x, Handle) else -1 for x in keys]
            try:
                return phase.run(
                    wanted, routine, rows.table, work, *positions(numbers), *stable_ids
                )
            except (DataError, KernelError, VerificationError) as error:
                row = Handle(context, rows, phase.last_row())
                fields = {"name": self._name, "row": row.row_id, "table": rows.table, "message": ""}
                plain, on_row = (
                    x.format(**fields) for x in (messages.FAILURE, messages.FAILURE_ON_ROW)
                )
                raise type(error)(str(error).replace(plain, on_row, 1)) from None

    def _prepare(
        self, maintainer: ViewMaintainer, variant: StagedOperation, tuning: Tuning
    ) -> tuple[needs.EditNeeds, bool]:
        """Prove the operation, check the data that the proof assumes, and open an edit phase."""
        schema = maintainer.schema_for(variant)
        is_checked = not self._specialiser.is_proved(variant, schema) or tuning.checks_proved
        make = functools.partial(needs.for_operation, variant, schema, is_checked=is_checked)
        wanted = self._specialiser.memo.once((variant, schema, is_checked), make)
        maintainer.open(wanted)
        return wanted, is_checked


def operation(body: Callable[Concatenate[_Own, _Rest], None]) -> Operation[_Own, _Rest]:
    """Make an operation of a function whose first parameter is a row."""
    return Operation(body)
