"""Runs a Python function on symbolic values, and returns the checked program that it describes."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from types import ModuleType
from typing import Any, TypeVar

from relalg.staging import ir
from relalg.staging.advice import explained
from relalg.staging.analysis.effects import (
    Effects,
    check_races,
    check_sweep,
    effects_of,
    with_accesses,
)
from relalg.staging.analysis.sparse import sparse_grids
from relalg.staging.capture import rolling, runtime
from relalg.staging.capture.state import explain
from relalg.staging.errors import EffectError, RelalgError, StagingError
from relalg.staging.ir.dialects import Emit
from relalg.staging.ir.types import RowBase, Table, Type
from relalg.staging.ir.verifier import verify
from relalg.staging.passes.allocate_arrays import allocate_arrays
from relalg.staging.passes.counters import narrow_counters, tabulate_constants
from relalg.staging.passes.cse import eliminate_common_values
from relalg.staging.passes.dce import eliminate_dead_code
from relalg.staging.passes.emits import name_new_rows
from relalg.staging.passes.expand import expand
from relalg.staging.passes.fuse_arrays import fuse_arrays
from relalg.staging.passes.pipeline import PipelineError, ir_pass
from relalg.staging.passes.reductions import find_reductions
from relalg.staging.passes.unmark import unmarked, with_marked_entries
from relalg.staging.source import Position, defined_at, positions
from relalg.staging.tracing.derivatives import finished
from relalg.staging.tracing.forms import NOTHING
from relalg.staging.tracing.guards import Guards
from relalg.staging.tracing.symbols import Composite, Key, describe, is_symbolic
from relalg.staging.tracing.trace import (
    Auxiliary,
    Hints,
    MustUnrollError,
    Restage,
    TooLargeError,
    Trace,
    tracing,
)

Arguments = Callable[[Callable[[Type], ir.Input]], tuple[list[Any], dict[str, Any]]]
"""Given a way to declare run-time parameters, builds the arguments that follow the row."""
Rules = Callable[[ir.Program], tuple[ir.Program, Effects]]
"""Finds a program's reductions and effects, and refuses it if it races."""

_T = TypeVar("_T")
_NO_RESULT = {
    "kernel": ("a kernel", "Write the result to a field, or reduce it into a Global"),
    "operation": ("an operation", "Call abort() to give up, or write the result to a Global"),
    "invariant": ("an invariant", "Use assert for what must hold"),
    "viewdef": ("a viewdef", "Make each row with emit, and set its keys"),
}


@dataclass(frozen=True, eq=False)
class Staged:
    program: ir.Program
    effects: Effects
    guards: Guards
    tables: dict[Table, Table]  # what each declared table was taken to mean
    slow: tuple[tuple[Position, str], ...] = ()  # where staging had to take a slow way, and why
    auxiliaries: tuple[Auxiliary, ...] = ()
    # For a launch over a list: makes of the final program one over `ITEMS`, and says how many.
    listing: Callable[[ir.Program], tuple[ir.Program, int]] | None = None
    is_frontier: bool = False  # most launches over its table reach only a few rows, one by one
    unadapted: ir.Program | None = None  # before its auxiliaries rewrote their loops
    marked: Callable[[], ir.Program] | None = None  # makes it with its markers, if it had any
    over_round: tuple[Auxiliary, Staged] | None = None  # a worklist, and the kernel in this form
    reverses: Staged | None = None  # the sweep whose colours this one takes backwards
    _derived: dict[object, Any] = field(default_factory=dict, init=False, repr=False)

    def derive(self, make: Callable[..., _T], *args: Hashable) -> _T:
        """`make(self, *args)`, which is kept so that its code is compiled only once."""
        if (make, args) not in self._derived:
            self._derived[make, args] = make(self, *args)
        found: _T = self._derived[make, args]
        return found

    def unguarded(self) -> Staged:
        return replace(self, guards=Guards())

    def differentiable(self) -> ir.Program:
        """The program to differentiate. It has its markers, and no auxiliary has adapted it."""
        return self.derive(_differentiable)


def _differentiable(staged: Staged) -> ir.Program:
    from relalg.staging.derivatives.preparation import prepared

    program = staged.marked() if staged.marked else staged.unadapted or staged.program
    return replace(program, body=prepared(program.body))


def stage(
    name: str,
    function: Callable[..., Any],
    table: Table,
    arguments: Arguments,
    resolve: Callable[[Table], Table],
    rules: Rules | None = None,
    *,
    kind: ir.ProgramKind = "rows",
    forwards_keys: bool = True,
    takes_auxiliaries: bool = False,
    is_sweep: bool = False,
) -> Staged:
    """Stage a function for the rows of a table. By default, the `rules` are a kernel's."""
    hints, tables = Hints(), dict[Table, Table]()
    first_error: Exception | None = None
    race: Exception | None = None
    while True:
        trace = Trace(lambda declared: tables.setdefault(declared, resolve(declared)), hints)
        trace.indexes_fields = rules is None
        trace.may_emit = takes_auxiliaries and rules is None and not is_sweep
        trace.auxiliaries = {} if takes_auxiliaries else None
        try:
            with tracing(trace):
                traced = _record(trace, name, function, table, arguments, kind)
            traced = replace(traced, is_sweep=is_sweep)
            has_arrays = trace.has_arrays and not trace.has_derivatives
            body = unmarked(traced.body) if trace.has_markers else traced.body
            verify(program := replace(traced, body=_in_scalars(body, has_arrays)))
            marked = partial(
                _marked, program, traced.body, has_arrays, trace.role, forwards_keys, rules
            )
            if rules is not None or kind != "rows" or is_sweep:
                _refuse_sparse_grids(program)
            program = _simplified(program, trace.role, forwards_keys)
            may_sweep = takes_auxiliaries and not (trace.auxiliaries or sparse_grids(program))
            program, effects = rules(program) if rules else _kernel_rules(program, may_sweep)
            unadapted = program if trace.auxiliaries else None
            if trace.auxiliaries:
                listed = (table for x in trace.auxiliaries for table in x.tables)
                effects = with_accesses(effects, chain(*trace.auxiliaries.values()), listed)
                (check_sweep if is_sweep else check_races)(name, effects)
                for auxiliary in trace.auxiliaries:
                    program = auxiliary.adapt(program)
                effects = replace(effects, scratch=effects_of(program).scratch)
        except Restage:
            trace.objects.undo()
        except PipelineError:
            raise
        except Exception as error:
            trace.objects.undo()
            if _is_misspelling(trace, error):  # unrolling large loops would only delay the news
                raise explained(name, trace, error) from error
            if isinstance(error, EffectError) and trace.has_selected and not hints.never_selects:
                hints.never_selects = True  # selects read every entry, which can hide a reduction
            elif trace.rolled:
                if not isinstance(error, MustUnrollError):
                    first_error = first_error or explained(name, trace, error)
                _blame_a_range(trace, error)
            elif not hints.plain and (trace.has_arrays or trace.has_guessed):
                # Scalars keep track of more: which parts are constants, and which keys are tested.
                first_error = first_error or explained(name, trace, error)
                where = (defined_at(function), *positions(error.__traceback__))[-1]
                why = where, f"it fails with arrays: {_summary(error)}"
                hints = Hints(plain=why, printed=hints.printed)
                race = error if isinstance(error, EffectError) else None
            elif race and isinstance(error, EffectError):
                # In scalars, an update at a computed index reads and writes every entry.
                raise race from None
            else:
                # A range too long to unroll hides the fault that kept it from being a loop.
                hidden = first_error if isinstance(error, TooLargeError) else None
                raise hidden or explained(name, trace, error) from _cause(error)
        else:
            trace.reads.seal(trace.objects.published(), (RowBase, Composite))
            used = tuple(trace.auxiliaries or ())
            return Staged(
                program,
                effects,
                trace.reads.guards,
                tables,
                _slow_ways(trace),
                used,
                unadapted=unadapted,
                marked=marked if trace.has_markers else None,
            )


def _in_scalars(body: ir.Block, has_arrays: bool) -> ir.Block:
    return allocate_arrays(fuse_arrays(body)) if has_arrays else body


@ir_pass
def _simplified(program: ir.Program, role: str, forwards_keys: bool) -> ir.Program:
    if role != "kernel":  # the prover and edits know only plain loops
        program = eliminate_dead_code(expand(program))
    else:
        program = narrow_counters(tabulate_constants(eliminate_dead_code(program)))
    return eliminate_dead_code(eliminate_common_values(program, forwards_keys=forwards_keys))


@ir_pass
def _marked(
    program: ir.Program,
    traced: ir.Block,
    has_arrays: bool,
    role: str,
    forwards_keys: bool,
    rules: Rules | None,
) -> ir.Program:
    """The program again, from its body as that was traced, with the markers."""
    verify(program := replace(program, body=_in_scalars(with_marked_entries(traced), has_arrays)))
    program = _simplified(program, role, forwards_keys)
    return (rules(program) if rules else _kernel_rules(program, False))[0]


def _refuse_sparse_grids(program: ir.Program) -> None:
    for table, node in sparse_grids(program).items():
        raise StagingError(
            f"{program.name} uses the sparse grid {table}, which works only in a kernel or a "
            "filter, and not in a join, a sweep, an operation, an invariant, a scalar step or the "
            f"function of an index\n{node.position.quote()}"
        )


def _is_misspelling(trace: Trace, error: Exception) -> bool:
    """Whether every row comes to a name or a field that does not exist."""
    is_field = isinstance(error, AttributeError) and isinstance(error.obj, RowBase | ModuleType)
    is_name = isinstance(error, NameError) and explain(trace, error) is None
    return (is_field or is_name) and not trace.barrier()


def _blame_a_range(trace: Trace, error: Exception) -> None:
    """Have the next attempt unroll the innermost open range, or else the shortest."""
    hints = trace.hints
    culprit = (
        trace.rolling[-1] if trace.rolling else min(trace.rolled, key=trace.rolled.__getitem__)
    )
    # The ranges inside this one may have been blamed for its fault, so each gets one more chance.
    for inner, outer in list(hints.suspects.items()):
        if culprit in outer and culprit != inner:
            hints.unrolled.pop(inner, None)
            outer.remove(culprit)
    hints.suspects.setdefault(culprit, set(trace.rolling))
    reason, is_plain = _summary(error), isinstance(error, MustUnrollError)
    hints.unrolled[culprit] = reason if is_plain else f"as a real loop it fails: {reason}"


def _summary(error: Exception) -> str:
    return str(error).partition("\n")[0].partition(". ")[0]


def _slow_ways(trace: Trace) -> tuple[tuple[Position, str], ...]:
    if trace.hints.plain is None or trace.work <= rolling.MOST_UNLESS_SHORT:
        return tuple(trace.slow)
    position, reason = trace.hints.plain
    text = f"values are held in scalars and short ranges unrolled, to {trace.work:,} operations"
    return (position, f"{text}, since {reason}"), *trace.slow


def _kernel_rules(program: ir.Program, may_sweep: bool) -> tuple[ir.Program, Effects]:
    if program.kind == "scalar":  # one row cannot race
        return program, effects_of(program)
    if any(isinstance(node, Emit) for node in ir.walk(program.body)):
        program = name_new_rows(program)
    program = eliminate_dead_code(find_reductions(program))
    effects = effects_of(program)
    if program.is_sweep:
        check_sweep(program.name, effects)
    else:
        check_races(program.name, effects, may_sweep=may_sweep)
    return program, effects


def _record(
    trace: Trace,
    name: str,
    function: Callable[..., Any],
    table: Table,
    arguments: Arguments,
    kind: ir.ProgramKind,
) -> ir.Program:
    row, parameters = ir.Input(table), []

    def declare(of_type: Type) -> ir.Input:
        parameters.append(ir.Input(of_type))
        return parameters[-1]

    args, kwargs = arguments(declare)
    result = runtime.callee(function)(Key(row).row(), *args, **kwargs)
    trace.check_tested()
    if result is not None and result is not NOTHING:
        what, advice = _NO_RESULT.get(trace.role, _NO_RESULT["kernel"])
        raise StagingError(
            f"{what} returns nothing, but this one gives {describe(result)}. {advice}\n"
            + defined_at(function).quote()
        )
    trace.objects.check_kept(is_symbolic, trace.reads.guards.values)
    for builder, position in trace.unentered.values():
        raise StagingError(f"{builder}() does nothing outside a `with`\n{position.quote()}")
    if len(trace.drafts) != 1:
        raise StagingError("a builder's block was entered and never left")
    # A proof takes a sum in an operation's guard to equal the same sum in an invariant.
    contracts = trace.role not in ("operation", "invariant", "viewdef")
    body = finished(trace) if trace.has_derivatives else trace.draft.freeze()
    return ir.Program(name, row, tuple(parameters), body, kind, contracts)


def _cause(error: Exception) -> BaseException | None:
    return None if isinstance(error, RelalgError) else error
