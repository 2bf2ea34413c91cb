"""Follows values through the bytecode of a function that runs without being rewritten.

This is an abstract interpreter for straight-line code. It knows the instructions that load names,
attributes and items, and that call functions. At any other instruction, and wherever paths meet,
each value on its stack *escapes*: anything in it may be read. So an instruction that is not known
here, such as one from a newer Python, makes the answer less exact but never wrong.
"""

from __future__ import annotations

import dis
import functools
import importlib.util
import inspect
import numbers
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import CellType, CodeType, FunctionType
from typing import Any, NamedTuple, Protocol

from relalg.staging.tracing.guards import MISSING

PADDING = {"PUSH_NULL", "NOP", "EXTENDED_ARG", "RESUME", "PRECALL", "NOT_TAKEN"}
_LOCALS = {"LOAD_FAST", "LOAD_FAST_CHECK", "LOAD_FAST_BORROW", "LOAD_FAST_LOAD_FAST"}
_LOCALS |= {"LOAD_FAST_BORROW_LOAD_FAST_BORROW"}
_TEXT = {"BUILD_STRING", "CONVERT_VALUE", "FORMAT_SIMPLE", "FORMAT_VALUE", "FORMAT_WITH_SPEC"}
_LEVELS = ("critical", "debug", "error", "exception", "info", "log", "warning")
_IDENTITY_ONLY = {"POP_TOP": 1, "IS_OP": 2}
_LOAD_GLOBAL = dis.opmap["LOAD_GLOBAL"]  # the lowest bit of its operand is a flag
_NAME_LOADS = re.compile(b"[%b]" % re.escape(bytes([_LOAD_GLOBAL, dis.opmap["LOAD_NAME"]])))


class Loaded(NamedTuple):
    """A value, `MISSING` if it is unknown, and how to guard the place that it came from."""

    value: Any = MISSING
    guard: Callable[[], None] | None = None

    def used(self) -> Any:
        if self.guard is not None:
            self.guard()
        return self.value


class Observer(Protocol):
    """The callbacks that are told what the code does with values from outside it."""

    def load_global(self, names: dict[str, Any], name: str) -> Loaded: ...
    def load_cell(self, cell: CellType, name: str) -> Loaded: ...
    def load_attribute(self, owner: Any, name: str) -> Loaded: ...
    def load_item(self, container: Any, index: Any) -> Loaded: ...
    def store_attribute(self, owner: Any, name: str) -> None: ...
    def call(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Loaded: ...
    def escape(self, thing: Any) -> None: ...


def nested(code: CodeType) -> Iterator[CodeType]:
    """A function's code, and that of every function defined in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested(constant)


@functools.lru_cache(maxsize=1024)
def _instructions(code: CodeType) -> tuple[dis.Instruction, ...]:
    kept = (i for i in dis.get_instructions(code) if i.is_jump_target or i.opname not in PADDING)
    return tuple(kept)


@functools.lru_cache(maxsize=4096)
def global_names(code: CodeType) -> frozenset[str]:
    """The global names that a function, or one defined in it, reads."""
    names = set()
    for inner in nested(code):
        raw = inner.co_code  # `dis` takes 50 times as long, and rewritten functions are large
        for found in _NAME_LOADS.finditer(raw[::2]):
            at = 2 * found.start()
            opcode, index, shift = raw[at], raw[at + 1], 8
            while at and raw[(at := at - 2)] == dis.EXTENDED_ARG:
                index, shift = index | raw[at + 1] << shift, shift + 8
            names.add(inner.co_names[index >> 1 if opcode == _LOAD_GLOBAL else index])
    return frozenset(names)


@functools.lru_cache(maxsize=4096)
def _imports(code: CodeType) -> tuple[tuple[str, tuple[str, ...]], ...]:
    every = (_instructions(x) for x in nested(code) if dis.opmap["IMPORT_NAME"] in x.co_code[::2])
    return tuple(
        ("." * steps[i - 2].argval + step.argval, steps[i - 1].argval or ())
        for steps in every
        for i, step in enumerate(steps)
        if step.opname == "IMPORT_NAME"
    )


@functools.lru_cache(maxsize=1024)
def _aliases(code: CodeType) -> frozenset[str]:
    """The local names that are assigned in one place, before any use, and that no closure sees."""
    uses = defaultdict[str, list[str]](list)
    for step in _instructions(code):
        if "_FAST" in step.opname:
            for name in step.argval if isinstance(step.argval, tuple) else (step.argval,):
                uses[name].append(step.opname)
    count = code.co_argcount + code.co_kwonlyargcount
    starred = bool(code.co_flags & inspect.CO_VARARGS) + bool(
        code.co_flags & inspect.CO_VARKEYWORDS
    )
    others = {*code.co_varnames[: count + starred], *code.co_cellvars}
    once = (x for x, (first, *rest) in uses.items() if first == "STORE_FAST" and {*rest} <= _LOCALS)
    return frozenset(once) - others if "locals" not in code.co_names else frozenset()


def _has_spec(step: dis.Instruction) -> bool:
    return step.opname == "FORMAT_VALUE" and step.argval[1]


def imports(function: FunctionType) -> Iterator[tuple[str, tuple[str, ...]]]:
    """Each module that a function imports, with the names that it takes from it."""
    for name, taken in _imports(function.__code__):
        if (package := function.__globals__.get("__package__")) or not name.startswith("."):
            yield importlib.util.resolve_name(name, package), taken


def follow(function: FunctionType, arguments: Mapping[str, Any], observer: Observer) -> None:
    """Tell the observer all that a call with these arguments may do, on any path."""
    code, names = function.__code__, dict(arguments)
    cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
    if not global_names(code).isdisjoint(("super", "locals", "eval", "exec")):  # they use the frame
        observer.escape((*names.values(), *cells.values()))
    if not global_names(code).isdisjoint(("globals", "eval", "exec")):
        observer.escape(function.__globals__)
    for inner in nested(code):
        visible = names if inner is code else {x: names.get(x, MISSING) for x in inner.co_freevars}
        _Interpreter(function, inner, visible, cells, observer).run()


def _only_reports(function: object) -> bool:
    """Whether a call shows its arguments to the user, and to nothing else."""
    is_log = getattr(function, "__module__", "") == "logging"
    return function is print or (is_log and getattr(function, "__name__", "") in _LEVELS)


class _Interpreter:
    """Interprets one code object.

    Its stack is the top part of Python's, without the slots that a call keeps for `self`.
    """

    def __init__(
        self,
        function: FunctionType,
        code: CodeType,
        names: Mapping[str, Any],
        cells: Mapping[str, CellType],
        observer: Observer,
    ) -> None:
        self._globals, self._code, self._observer = function.__globals__, code, observer
        self._names, self._cells, self._aliases = dict(names), cells, _aliases(code)
        self._stack: list[Loaded] = []
        self._keywords: tuple[str, ...] = ()

    def run(self) -> None:
        for step in _instructions(self._code):
            if step.is_jump_target:
                self._escape(len(self._stack))
            if step.opname not in PADDING:
                self._execute(step)
        self._escape(len(self._stack))

    def _pop(self, count: int) -> list[Loaded]:
        return [self._stack.pop() if self._stack else Loaded() for _ in range(count)][::-1]

    def _use(self, count: int) -> list[Any]:
        return [loaded.used() for loaded in self._pop(count)]

    def _escape(self, count: int) -> None:
        for value in self._use(count):
            self._observer.escape(value)

    def _execute(self, step: dis.Instruction) -> None:
        name, value, observer, push = step.opname, step.argval, self._observer, self._stack.append
        if name in ("LOAD_CONST", "LOAD_SMALL_INT"):
            push(Loaded(value))
        elif name == "LOAD_GLOBAL":
            push(observer.load_global(self._globals, value))
        elif name == "LOAD_DEREF" and value in self._cells:
            push(observer.load_cell(self._cells[value], value))
        elif name == "LOAD_DEREF" or name in _LOCALS:
            for each in value if isinstance(value, tuple) else (value,):
                push(Loaded(self._names.get(each, MISSING)))
        elif name in ("LOAD_ATTR", "LOAD_METHOD"):
            push(observer.load_attribute(self._use(1)[0], value))
        elif name == "BINARY_SUBSCR" or (name == "BINARY_OP" and step.argrepr == "[]"):
            push(observer.load_item(*self._use(2)))
        elif name == "BINARY_OP":
            self._combine(is_in_place=step.argrepr.endswith("="))
        elif name in _TEXT:
            self._derive(
                {"BUILD_STRING": value, "FORMAT_WITH_SPEC": 2}.get(name, 1 + _has_spec(step))
            )
        elif name == "STORE_FAST" and value in self._aliases:
            (self._names[value],) = self._use(1)
        elif name in ("BUILD_TUPLE", "BUILD_LIST"):
            push(Loaded(tuple(self._use(value))))
        elif name == "COPY" and value == 1 and self._stack:
            push(self._stack[-1])
        elif name == "SWAP" and value == 2:
            self._stack += self._pop(2)[::-1]
        elif name == "STORE_ATTR":
            observer.store_attribute(self._use(1)[0], value)
            self._escape(1)
        elif name in _IDENTITY_ONLY:
            self._use(_IDENTITY_ONLY[name])
            self._stack += [Loaded()] * (_IDENTITY_ONLY[name] - 1)
        elif name == "KW_NAMES":
            self._keywords = self._code.co_consts[step.arg or 0]
        elif name in ("CALL", "CALL_KW"):
            self._call(value, self._use(1)[0] if name == "CALL_KW" else self._keywords)
        else:
            self._other(name, value)

    def _derive(self, count: int) -> None:
        """A value that is computed from some others, which matter only if it is used."""
        operands, escape = self._pop(count), self._observer.escape
        self._stack.append(Loaded(MISSING, lambda: escape(tuple(x.used() for x in operands))))

    def _combine(self, *, is_in_place: bool) -> None:
        if is_in_place and self._stack[1:] and isinstance(self._stack[-2].value, numbers.Number):
            self._stack[-2] = Loaded()  # `calls += 1` tells the rest of the function nothing
        self._derive(2)

    def _call(self, count: int, keywords: Sequence[str]) -> None:
        callee, *arguments = self._pop(count + 1)
        split, self._keywords = count - len(keywords), ()
        if _only_reports(callee.value):
            self._stack.append(Loaded(None))
            return
        function, *given = (loaded.used() for loaded in (callee, *arguments))
        named = dict(zip(keywords, given[split:], strict=True))
        self._stack.append(self._observer.call(function, given[:split], named))

    def _other(self, name: str, value: Any) -> None:
        """Handle any other instruction.

        `LOAD_NAME` and the like are told by their operand alone, so what they load escapes.
        """
        if name.startswith(("LOAD_", "STORE_FAST_LOAD_")):
            for each in value if isinstance(value, tuple) else (value,):
                if each in self._names:
                    is_cell = name == "LOAD_CLOSURE"  # the inner function is followed in its turn
                    self._stack += [] if is_cell else [Loaded(self._names[each])]
                elif each in self._cells and name != "LOAD_CLOSURE":
                    self._stack.append(self._observer.load_cell(self._cells[each], each))
                elif name in ("LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"):
                    self._stack.append(self._observer.load_global(self._globals, each))
        self._escape(len(self._stack))
