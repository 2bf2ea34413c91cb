"""Operations as users hold them."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Concatenate, Generic

from typing_extensions import ParamSpec, TypeVar

from relalg import proofs
from relalg.algebra.set_data import SetData
from relalg.algebra.sets import Set, as_set, data_of
from relalg.constraints.schema import Schema, schema_named_by
from relalg.constraints.staged_operation import StagedOperation, stage_script
from relalg.edits import needs, programs
from relalg.edits.view_maintenance import ViewMaintainer, upkeep_of
from relalg.frontend.abstract_arguments import StandIns, UnknowableError
from relalg.frontend.parameters import Signature
from relalg.frontend.restagings import Restagings
from relalg.frontend.specialiser import Resolve, is_current
from relalg.frontend.static_arguments import ArgumentKey, is_gone
from relalg.runtime.context import BaseStore, Context, context_of
from relalg.runtime.host import Handle
from relalg.runtime.launch import positions
from relalg.staging import messages
from relalg.staging.capture.convert import keep_source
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
from relalg.typed.relations import Relation, redefinition

_P = ParamSpec("_P")
_Rest = ParamSpec("_Rest", default=...)
_Own = TypeVar("_Own", bound=Relation, default=Any)
_R_contra = TypeVar("_R_contra", bound=Relation, contravariant=True)
_MOST_VARIANTS = 64
CHECKS_PROVED = False  # for tests of the prover: check even what it has proved


class Operation(Generic[_R_contra, _P]):
    """A transaction on one row: it reads the state before it, and its effects land together."""

    def __init__(self, body: Callable[..., None]) -> None:
        if not callable(body) or isinstance(body, Operation):
            raise StagingError(f"@operation goes on a function, not on a {describe(body)}")
        self._body, self._name = body, getattr(body, "__name__", type(body).__name__)
        self._signature = Signature(self._name, body)
        self._scripts: dict[tuple[Table, ArgumentKey], list[StagedOperation]] = {}
        self._memo, self._restagings = Memo(), Restagings(self._name)
        keep_source(body)
        functools.update_wrapper(self, body, updated=())

    def __repr__(self) -> str:
        return f"<operation {self._name}>"

    def __reduce__(self) -> str:
        return self.__qualname__  # type: ignore[attr-defined, no-any-return]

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
        the relations which it names. Arguments are made up from their annotations."""
        if store is None:
            found = self._alone()
        elif isinstance(store, BaseStore):
            context = context_of(store)
            context.executor.check_alone(f"the operation {self._name}")
            with context.access("verifying an operation") as storage:
                scripts, upkeep = self._imagined(storage.resolve), upkeep_of(context)
                found = [(script, upkeep.schema_for(script)) for script in scripts]
        else:
            raise SchemaError(f"verify takes a store, or nothing, not {describe(store)}")
        for script, schema in found:
            self._is_proved(script, schema)

    def _imagined(self, resolve: Resolve | None) -> list[StagedOperation]:
        try:
            stand_ins = StandIns(self._signature)
            shapes = stand_ins.calls()
        except UnknowableError as error:
            raise StagingError(f"{self._name} can be verified only by a call: {error}") from None
        relation = self._signature.relation()
        table = resolve(relation.__table__) if resolve and relation else stand_ins.table
        return [self._script(table, shape, resolve or stand_ins.resolve) for shape in shapes]

    def _alone(self) -> list[tuple[StagedOperation, Schema]]:
        """What there is to prove with no store."""
        return [(script, schema_named_by(script.staged)) for script in self._imagined(None)]

    def _check_place(self) -> None:
        if active.trace is not None:
            raise StagingError(
                f"the operation {self._name} is called inside staged code. Make what they share a "
                "plain function, with no decorator"
            )

    def _script(self, table: Table, shape: ArgumentKey, resolve: Resolve) -> StagedOperation:
        known = self._scripts.get((table, shape), [])
        for script in known:
            if is_current(script.staged, resolve):
                return script
        for changed in filter(None, (other.staged.guards.broken() for other in known)):
            self._restagings.note(changed)
        wanted = self._signature.relation()
        if wanted is not None and not issubclass(table.relation, wanted):
            raise StagingError(
                f"{self._name} runs for a row of {wanted.__name__}, not of {table}"
                + redefinition(wanted, table.relation)
            )
        script = stage_script(self._name, self._body, self._signature, table, shape, resolve)
        kept = [item for item in list(self._scripts.items()) if not is_gone(item[0][1])]
        known = [other for other in known[-8:] if not other.staged.guards.broken()]
        self._scripts = dict(kept[-_MOST_VARIANTS:]) | {(table, shape): [*known, script]}
        return script

    def _is_proved(self, script: StagedOperation, schema: Schema) -> bool:
        def prove() -> bool:
            reason = proofs.prove(script, schema)
            if reason is not None:
                message = (
                    f"{self._name} could be neither proved nor refuted ({reason}). It will run "
                    f"with checks, and be undone if it fails them\n{script.position.quote()}"
                )
                warnings.warn(message, UserWarning, stacklevel=user_depth())
            return reason is None

        return self._memo.once((script, schema), prove)

    def _run(
        self,
        context: Context,
        rows: TableData,
        over: SetData | Handle,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
    ) -> int:
        context.executor.check_alone(f"the operation {self._name}")
        with context.access("an operation", settles=False) as storage:
            shape, numbers = self._signature.split(context, args, kwargs)
            script = self._script(rows.table, shape, storage.resolve)
            upkeep = upkeep_of(context)
            ids: Any = slice(None)
            if isinstance(over, SetData):
                upkeep.settle()
                ids = ids if over.ids is None else over.ids
            wanted, is_checked = self._prepare(upkeep, script)
            keeper, columns = upkeep.keeper, upkeep.keeper.columns(wanted)
            make = functools.partial(
                programs.operate, keeper.books, script, wanted, columns, is_checked
            )
            routine = self._memo.once((keeper.books, wanted, *columns.items()), make)
            for access in script.staged.effects.accesses:
                if isinstance(access.target, Register):
                    buffer = storage.register(access.target)
                    _ = buffer.data if access.changes else buffer.read()
            ledger = keeper.ledgers[rows.table]
            work = [over.position] if isinstance(over, Handle) else ledger.positions[ids]
            keys = (
                x
                for x, p in zip(numbers, script.program.parameters, strict=True)
                if isinstance(p.type, Table)
            )
            births = [x.birth if isinstance(x, Handle) else -1 for x in keys]
            try:
                return keeper.run(wanted, routine, rows.table, work, *positions(numbers), *births)
            except (DataError, KernelError, VerificationError) as error:
                row = Handle(context, rows, keeper.last_row())
                fields = {"name": self._name, "row": row.row_id, "table": rows.table, "message": ""}
                plain, on_row = (
                    x.format(**fields) for x in (messages.FAILURE, messages.FAILURE_ON_ROW)
                )
                raise type(error)(str(error).replace(plain, on_row, 1)) from None

    def _prepare(
        self, upkeep: ViewMaintainer, script: StagedOperation
    ) -> tuple[needs.EditNeeds, bool]:
        """Prove it, check the data that the proof assumes, and open the books."""
        schema = upkeep.schema_for(script)
        is_checked = not self._is_proved(script, schema) or CHECKS_PROVED
        make = functools.partial(needs.for_script, script, schema, is_checked=is_checked)
        wanted = self._memo.once((script, schema, is_checked), make)
        upkeep.open(wanted)
        return wanted, is_checked


def operation(body: Callable[Concatenate[_Own, _Rest], None]) -> Operation[_Own, _Rest]:
    """Make an operation of a function whose first parameter is a row."""
    return Operation(body)
