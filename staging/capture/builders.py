"""The public builders: control flow and variables that need no source text."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from relalg.staging import ir
from relalg.staging.capture.calls import callee
from relalg.staging.capture.sourceless import keeping_names, sourceless_frame
from relalg.staging.errors import StagingError
from relalg.staging.ir.types import Scalar
from relalg.staging.source import here
from relalg.staging.tracing import forms
from relalg.staging.tracing.arithmetic import negate, truth
from relalg.staging.tracing.merge_points import Carrier
from relalg.staging.tracing.rows import RowLoop
from relalg.staging.tracing.symbols import Truth, describe, goes_through, key_of, node_of
from relalg.staging.tracing.trace import Draft, Facts, Restage, Trace, const, current


class Block(AbstractContextManager[Any, Any]):
    """A builder's context manager, as users get it.

    It is tracked until it is entered, since one that never is would silently guard nothing.
    """

    def __init__(self, name: str, manager: AbstractContextManager[Any, Any]) -> None:
        self._manager, self._unentered = manager, current().unentered
        self._unentered[self] = name, here()

    def __enter__(self) -> Any:
        self._unentered.pop(self, None)
        return self._manager.__enter__()

    def __exit__(self, *error: Any) -> Any:
        return self._manager.__exit__(*error)


class BuilderVariable:
    """Holds a value across the builders' blocks. A weak one takes the type assigned to it."""

    def __init__(self, initial: Any) -> None:
        trace = current()
        trace.variables += 1
        self._site = trace.variables, here()
        self._start = forms.Same(initial, trace.facts)
        hint = trace.hints.variables.get(self._site)
        form = self._start if hint is None else forms.unify(hint, self._start)
        self._carrier = Carrier([forms.every_leaf(form)])
        self._assign(initial)

    def get(self) -> Any:
        trace, values = current(), self._carrier.read()
        for slot, key in enumerate(map(key_of, self._carrier.split(values))):
            if key is not None:
                key.reached_by((self, slot))  # so that one test covers the next read
                if key.may_be_none(trace.facts) and sourceless_frame():
                    trace.untested = key.path, here()
        return values[0]

    def set(self, value: Any) -> None:
        trace, (form,) = current(), self._carrier.forms
        given = forms.Same(value, trace.facts)
        wanted = forms.every_leaf(forms.unify(form, given))
        if isinstance(wanted, forms.Unset):  # a zero may yet become a vector
            wanted = forms.every_leaf(forms.unify(self._start, given))
            if isinstance(wanted, forms.Unset) or self._site in trace.hints.variables:
                raise StagingError(f"this Var cannot hold {describe(value)} as well")
        if wanted != form:
            trace.hints.variables[self._site] = wanted
            raise Restage
        self._assign(value)

    def _assign(self, value: Any) -> None:
        self._carrier.assign([value])
        trace = current()
        trace.written[self] = ir.tick()
        trace.facts = frozenset(fact for fact in trace.facts if not goes_through(fact, self))


def _node(test: Truth | bool) -> ir.Value:
    return node_of(test) if isinstance(test, Truth) else const(Scalar.BOOL, test)


def _facts(test: Truth | bool) -> tuple[Facts, Facts]:
    return (test.if_true, test.if_false) if isinstance(test, Truth) else (frozenset(), frozenset())


@contextmanager
def _guarded(trace: Trace, test: Truth | bool) -> Iterator[None]:
    """Emit a block that runs where `test` holds."""
    outer, position = trace.facts, here()
    if_true, if_false = _facts(test)
    trace.open()
    trace.facts |= if_true
    with keeping_names(repeats=False):
        yield
    trace.facts = (outer | if_false) & trace.facts if trace.alive else outer | if_false
    trace.alive = True
    trace.emit(ir.If(args=(_node(test),), position=position), trace.close(), Draft())


@contextmanager
def when(test: object) -> Iterator[None]:
    trace, known = current(), truth(test)
    with _guarded(trace, known):
        yield
    trace.last_when = trace.draft.items[-1], known


@contextmanager
def otherwise() -> Iterator[None]:
    trace = current()
    if (
        not trace.last_when
        or not trace.draft.items
        or trace.draft.items[-1] is not trace.last_when[0]
    ):
        raise StagingError("otherwise() must come straight after a when() block")
    with _guarded(trace, negate(trace.last_when[1])):
        yield


@contextmanager
def _repeating(trace: Trace) -> Iterator[None]:
    """A loop in which a turn may write a key, so that a test before the loop no longer holds."""
    position = here()
    if position in trace.hints.forgetful:
        trace.facts = frozenset(fact for fact in trace.facts if isinstance(fact, ir.Value))
    facts = trace.facts
    yield
    if not facts <= trace.facts and position not in trace.hints.forgetful:
        trace.hints.forgetful.add(position)
        raise Restage


@contextmanager
def loop_while(test: Callable[[], object]) -> Iterator[None]:
    trace, label, position = current(), ir.Label(), here()
    trace.open(repeats=True)
    with _repeating(trace):
        known = truth(callee(test)())
        if_true, if_false = _facts(known)
        facts, leave = trace.facts | if_false, Draft([ir.Leave(label)])
        trace.emit(ir.If(args=(_node(known),), position=position), Draft(), leave)
        trace.facts |= if_true
        with keeping_names(repeats=True):
            yield
    loop = Draft([(ir.Loop(position=position), (trace.close(),))])
    trace.emit(ir.Scope(label, position=position), loop)
    trace.alive, trace.facts = True, facts


@contextmanager
def for_each(rows: object) -> Iterator[Any]:
    if not isinstance(rows, RowLoop):
        raise StagingError(f"for_each() needs a query's rows, not {describe(rows)}")
    trace = current()
    facts = trace.facts
    with rows.__visit__(trace) as row, _repeating(trace), keeping_names(repeats=True):
        yield row
    trace.facts &= facts
