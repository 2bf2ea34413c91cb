"""Turns an exception from staged code into an error that says where it is, and what to do."""

from __future__ import annotations

import difflib
import traceback

from relalg.staging.capture.state import explain
from relalg.staging.errors import EffectError, RelalgError, SchemaError, StagingError
from relalg.staging.ir.types import RowBase
from relalg.staging.source import positions
from relalg.staging.tracing.symbols import Symbol, advice_on, describe
from relalg.staging.tracing.trace import Trace


def explained(name: str, trace: Trace, error: Exception) -> Exception:
    """The error as one of ours, with the user's lines."""
    if isinstance(error, EffectError):
        return error
    message = _message(trace, error).removeprefix(f"in {name}: ")
    quotes = (position.quote() for position in positions(error.__traceback__)[-6:])
    lines = [quote for quote in quotes if quote not in message]
    for (_, position), reason in trace.unbound.items():
        is_quoted = position.quote() in (*lines, *message.splitlines())
        lines += [x for x in (reason, *[position.quote()][is_quoted:]) if x not in lines]
    kind = SchemaError if isinstance(error, SchemaError) else StagingError
    return kind("\n".join([f"in {name}: {message}", *lines]))


def no_field(row: object, name: str) -> str:
    known = [each for each in dir(type(row)) if not each.startswith("_")]
    guesses = difflib.get_close_matches(name, known, 1)
    hint = f". Did you mean {guesses[0]!r}?" if guesses else f". It has {', '.join(known)}"
    return f"{type(row).__name__} has no field {name!r}{hint if known else ''}"


def _message(trace: Trace, error: Exception) -> str:
    if isinstance(error, RelalgError):
        return str(error)
    if isinstance(error, RecursionError):
        return "recursion must end by a test on plain Python values. Otherwise, write a loop"
    if isinstance(error, AttributeError) and error.name is not None:
        if isinstance(error.obj, RowBase) and not hasattr(type(error.obj), error.name):
            return no_field(error.obj, error.name)
        if (advice := advice_on(error.obj)) or isinstance(error.obj, Symbol):
            return f"{describe(error.obj)} has no .{error.name}{advice}"
    message = explain(trace, error) or f"{type(error).__name__}: {error}{_shadowed(error)}"
    if trace.barrier() and not isinstance(error, NameError | TypeError | AttributeError):
        message += (
            "\nBoth sides of a branch on a row's values run while staging, whether or not any "
            "row takes them"
        )
    return message


def _shadowed(error: Exception) -> str:
    """Advice on the module's `total`, where `total += x` has made that name a local one."""
    if not isinstance(error, NameError):
        return ""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    return advice_on(frame.f_globals.get(str(error).partition("'")[2].partition("'")[0]))
