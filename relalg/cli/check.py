"""`relalg check`: stages, race-checks, proves and compiles a file's code, with no data."""

from __future__ import annotations

import ast
import inspect
import textwrap
from collections import Counter
from collections.abc import Callable, Iterator
from enum import Enum
from pathlib import Path
from typing import Any, NamedTuple

from relalg import proofs
from relalg.cli.compilers import DeviceCompiler
from relalg.cli.importing import Made, imported
from relalg.constraints.definitions import Definition
from relalg.constraints.schema import check_viewdef, schema_named_by
from relalg.edits.operation import Operation
from relalg.frontend.abstract_arguments import AbstractArguments, UnknowableError
from relalg.frontend.specialiser import Specialiser, specialiser_of
from relalg.frontend.static_arguments import ArgumentKey
from relalg.joins.join import Join
from relalg.kernels.kernel import Kernel
from relalg.kernels.sweep import Sweep
from relalg.staging.errors import (
    DataError,
    DeviceError,
    EffectError,
    RelalgError,
    SchemaError,
    VerificationError,
)
from relalg.staging.source import Position

_KINDS = ("kernel", "sweep", "join", "operation", "viewdef", "invariant")


class CheckStatus(Enum):
    OK = "ok"
    ERROR = "error"
    UNCHECKED = "not checked"


class CheckResult(NamedTuple):
    line: int
    name: str
    status: CheckStatus
    detail: str = ""
    kind: str = "kernel"


class _UndecidedError(Exception): ...


def check_file(file: Path, compiler: DeviceCompiler | None = None) -> list[CheckResult]:
    """A verdict for each decorated function. Raises DataError if the file cannot be imported."""
    tree, verdicts = _parsed(file), []
    with imported(file) as module:
        for made, line in module.made:
            kind, specialiser = _about(made)
            name, function = specialiser.name, specialiser.function
            code = getattr(inspect.unwrap(function), "__code__", None)
            if code is not None and Path(code.co_filename) == file.resolve():
                line = code.co_firstlineno
            verdicts.append(CheckResult(line, name, *_judge(made, module.stopped, compiler), kind))
    judged = {verdict.line for verdict in verdicts}
    for line, name, kind, owner in _decorated(tree):
        if line not in judged:
            why = _absence(owner, module.stopped)
            verdicts.append(CheckResult(line, name, CheckStatus.UNCHECKED, why, kind))
    return sorted(verdicts, key=lambda verdict: verdict.line)


def report(file: Path, verdicts: list[CheckResult]) -> str:
    if not verdicts:
        return f"{file} makes no kernels when it is imported."
    lines = []
    for line, name, status, detail, _ in verdicts:
        lines.append(f"{file}:{line}: {name}: {status.value}")
        if detail:
            lines.append(textwrap.indent(detail, "    "))
    counts = Counter(verdict.status for verdict in verdicts)
    kinds = Counter(verdict.kind for verdict in verdicts)
    parts = [f"{kinds[kind]} {kind}{'s' * (kinds[kind] != 1)}" for kind in _KINDS if kinds[kind]]
    total = " and ".join(filter(None, [", ".join(parts[:-1]), parts[-1]]))
    lines.append(
        f"{total}: {counts[CheckStatus.OK]} ok, {counts[CheckStatus.ERROR]} with errors, "
        f"{counts[CheckStatus.UNCHECKED]} not checked"
    )
    return "\n".join(lines)


def _parsed(file: Path) -> ast.Module:
    try:
        return ast.parse(file.read_bytes(), file)
    except OSError as error:
        raise DataError(f"{file}: cannot be read ({error.strerror}). Check the path") from None
    except SyntaxError as error:
        raise DataError(f"{file}:{error.lineno or 1}: SyntaxError: {error.msg}") from None
    except ValueError:  # null bytes
        raise DataError(f"{file} is no Python source") from None


def _about(made: Made) -> tuple[str, Specialiser[Any, Any]]:
    """The name of its decorator, and its specialiser."""
    if isinstance(made, Definition):
        return made.role, made
    if isinstance(made, Sweep):
        return "sweep", specialiser_of(made)
    kind = (
        "join" if isinstance(made, Join) else "kernel" if isinstance(made, Kernel) else "operation"
    )
    return kind, specialiser_of(made)


def _judge(
    made: Made, stopped: Position | None, compiler: DeviceCompiler | None
) -> tuple[CheckStatus, str]:
    """Stage, prove and compile one function, and return its status with the details."""
    try:
        abstract = AbstractArguments(_about(made)[1].signature)
        calls = abstract.calls()
    except (UnknowableError, RelalgError) as error:
        return CheckStatus.UNCHECKED, str(error)
    assumed = f"assuming that {' and '.join(abstract.guesses)}" if abstract.guesses else ""
    try:
        compile_for = _staged(made, abstract, calls)
    except _UndecidedError as error:
        return CheckStatus.UNCHECKED, f"{assumed}\n{error}".strip()
    except RelalgError as error:
        fault = f"{type(error).__name__}: {error}"
        is_unnamed = isinstance(error.__cause__, NameError)
        if is_unnamed and stopped:
            return CheckStatus.UNCHECKED, f"{_absence(None, stopped)}\n{fault}"
        if isinstance(error, SchemaError) and abstract.generic:
            return (
                CheckStatus.UNCHECKED,
                f"{abstract.generic} is generic, and has no subclass here",
            )
        if assumed and not (is_unnamed or isinstance(error, EffectError | VerificationError)):
            return CheckStatus.UNCHECKED, f"it fails {assumed}. Annotate it more closely\n{fault}"
        return CheckStatus.ERROR, fault
    try:
        needs = compile_for(compiler) if compiler else ""
    except RelalgError as error:
        # Any other error is the fault of the made-up store.
        status = CheckStatus.ERROR if isinstance(error, DeviceError) else CheckStatus.UNCHECKED
        return status, f"{assumed}\n{type(error).__name__}: {error}".strip()
    return CheckStatus.OK, f"{assumed}\n{needs}".strip()


def _staged(
    made: Made, abstract: AbstractArguments, calls: list[ArgumentKey]
) -> Callable[[DeviceCompiler], str]:
    """Stage and prove each call, and return a function that compiles them for a GPU."""
    variants = [
        _about(made)[1].variant(tuple(abstract.tables), call, abstract.resolve) for call in calls
    ]
    if isinstance(made, Kernel):
        return lambda compiler: compiler.compile(variants)
    if isinstance(made, Join):
        return lambda compiler: compiler.compile_joins(variants)
    if isinstance(made, Operation):
        reasons = [proofs.prove(variant, schema_named_by(variant.staged)) for variant in variants]
        for reason in filter(None, reasons):
            raise _UndecidedError(
                f"it could be neither proved nor refuted ({reason}), so it will run with checks"
            )
    elif made.role == "viewdef":
        check_viewdef(variants[0])
    return lambda _: ""  # edits run on the host


def _absence(owner: str | None, stopped: Position | None) -> str:
    """Explain why the import did not make a function."""
    if owner is not None:
        return f"it is made inside {owner}(), which the import does not call"
    if stopped is not None:
        return (
            f"the import was stopped at {stopped}, which launches a kernel. Put launches under "
            '`if __name__ == "__main__":`'
        )
    return "the import does not reach it"


def _decorated(
    node: ast.AST, owner: str | None = None
) -> Iterator[tuple[int, str, str, str | None]]:
    """Each function under a decorator of ours: its line, name, kind and enclosing function."""
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
        for kind in (ast.unparse(d).rpartition(".")[2] for d in node.decorator_list):
            if kind in _KINDS:
                yield node.decorator_list[0].lineno, node.name, kind, owner
        owner = node.name
    for child in ast.iter_child_nodes(node):
        yield from _decorated(child, owner)
