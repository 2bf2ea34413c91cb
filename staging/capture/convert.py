"""Finds a function's syntax tree, makes sure that it is the code that runs, and rewrites it."""

from __future__ import annotations
import __future__

import ast
import bisect
import contextlib
import dis
import functools
import inspect
import linecache
import marshal
import pickle
import sys
import warnings
from collections.abc import Iterator
from types import CellType, CodeType, FunctionType
from typing import Any, TypeAlias, cast

from relalg.staging import cache
from relalg.staging.capture import bindings
from relalg.staging.capture.expressions import FUNCTION, at, definition, signature
from relalg.staging.capture.rewrite import rewrite
from relalg.staging.code_version import CodeVersion
from relalg.staging.notebooks import magic_texts
from relalg.staging.source import RUNTIME
from relalg.staging.tracing.bytecode import PADDING, global_names

_Function: TypeAlias = ast.FunctionDef | ast.Lambda
_BODY = "__body__"
_ASYNC = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_REWRITING_CODE = CodeVersion("relalg.staging.capture.")
RUNTIME_CELL = CellType()
"""How rewritten code finds the module `runtime`, which is above this one and puts itself here."""


def keep_source(function: object) -> None:
    """Read a function's file now, so that editing it later does no harm."""
    if isinstance(function, FunctionType):
        linecache.getlines(function.__code__.co_filename, function.__globals__)


def is_converted(code: CodeType) -> bool:
    return RUNTIME in code.co_freevars


def convert(function: FunctionType) -> FunctionType | None:
    """The function with its control flow captured, or None if its source is not at hand."""
    if is_converted(function.__code__):
        return function
    keep_source(function)
    code = _converted(function.__code__, function.__code__.co_filename)
    if code is None:
        return None
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    cells[RUNTIME], cells[FUNCTION] = RUNTIME_CELL, CellType(function)
    closure = tuple(cells[name] for name in code.co_freevars)
    result = FunctionType(code, function.__globals__, None, function.__defaults__, closure)
    result.__kwdefaults__ = function.__kwdefaults__
    return result


@functools.lru_cache(maxsize=2048)
def _converted(code: CodeType, filename: str) -> CodeType | None:
    """The rewritten code.

    Code objects are equal across files, so the file is in the cache's key.
    """
    if code.co_flags & _ASYNC:
        return None
    # pytest rewrites asserts, so there the bytecode cannot vouch for the text.
    trusted = "@pytest_ar" in global_names(code)
    key = None if trusted else _key(code, filename)
    if key is not None and (entry := cache.load(key)) is not None:
        with contextlib.suppress(EOFError, ValueError, TypeError):
            return cast(CodeType, marshal.loads(entry))
    for attempt, text in enumerate(_texts(filename, fresh=trusted)):
        for found, owner in _candidates(_parsed(text), code, ""):
            arguments, body = _parts(found, owner)
            if trusted or _does_the_same(_compile(code, found, arguments, body), code):
                if not bindings.can_rewrite(body):
                    return None
                rewritten = _compile(code, found, arguments, rewrite(arguments, body))
                if key is not None and not attempt:
                    cache.save(key, marshal.dumps(rewritten))
                return rewritten
    return None


def _key(code: CodeType, filename: str) -> str | None:
    """Names on disk what is made of this code from the first of its `_texts`."""
    if (version := _REWRITING_CODE.key()) is None:
        return None
    try:
        exact = marshal.dumps(code, 2)  # later formats depend on reference counts
    except ValueError:
        return None
    return cache.digest("rewritten", version, exact.hex(), next(_texts(filename, fresh=False)))


def _texts(filename: str, *, fresh: bool) -> Iterator[str]:
    """What some code may have been compiled from. Only a file's present text is `fresh`."""
    if not fresh:
        yield "".join(linecache.getlines(filename))
    linecache.checkcache(filename)
    yield "".join(linecache.getlines(filename))
    if filename.startswith("<") and not fresh:
        yield from magic_texts()
        if sys.argv[:1] == ["-c"]:
            yield from sys.orig_argv[1:]


@functools.lru_cache(maxsize=32)
def _parsed(text: str) -> ast.Module:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(text)
    except (SyntaxError, ValueError):
        return ast.Module([], [])


def _candidates(parent: ast.AST, code: CodeType, owner: str) -> Iterator[tuple[_Function, str]]:
    """The functions with the code's name and first line, each with the class that it stands in."""
    line = code.co_firstlineno
    nodes = bindings.children(parent)
    if isinstance(parent, ast.Module):  # which may have thousands of functions
        start = bisect.bisect_left(parent.body, line, key=lambda node: node.end_lineno or line)
        stop = bisect.bisect_right(parent.body, line, key=lambda node: node.lineno)
        nodes = nodes[start : stop + 1]  # the last may have a decorator on the line
    for node in nodes:
        first = min(getattr(x, "lineno", 0) for x in (node, *getattr(node, "decorator_list", ())))
        if isinstance(node, ast.stmt) and not first <= line <= (node.end_lineno or line):
            continue
        is_named = getattr(node, "name", "<lambda>") == code.co_name
        if isinstance(node, ast.FunctionDef | ast.Lambda) and is_named and first == line:
            yield node, owner
        yield from _candidates(node, code, node.name if isinstance(node, ast.ClassDef) else owner)


def _parts(found: _Function, owner: str) -> tuple[ast.arguments, list[ast.stmt]]:
    node: _Function = pickle.loads(pickle.dumps(found))  # a deep copy, several times quicker
    if owner:
        bindings.mangle(node, owner)
    for parameter in bindings.parameters(node.args):
        parameter.annotation = None
    node.args.defaults, node.args.kw_defaults = [], [None] * len(node.args.kwonlyargs)
    if isinstance(node, ast.Lambda):
        return node.args, [at(node.body, ast.Return(node.body))]
    return node.args, node.body


def _compile(
    like: CodeType, source: ast.AST, arguments: ast.arguments, body: list[ast.stmt]
) -> CodeType:
    """Compile a function inside another, which supplies the names of its closure."""
    inner = at(source, definition(_BODY, arguments, body))
    names = signature(RUNTIME, FUNCTION, *like.co_freevars)
    outer = at(source, definition("__outer__", names, [inner]))
    _locate(outer)
    module = ast.Module([outer], [])
    flags = like.co_flags & __future__.annotations.compiler_flag
    with warnings.catch_warnings(action="ignore"):  # the user has seen them, at the import
        code: CodeType = compile(module, like.co_filename, "exec", flags, dont_inherit=True)
    for _ in (outer, inner):
        code = next(const for const in code.co_consts if isinstance(const, CodeType))
    return code.replace(co_name=like.co_name, co_qualname=like.co_qualname)


def _locate(root: ast.AST) -> None:
    """Put each node that has no place at its parent's, like the slower `fix_missing_locations`."""
    pending = [root]
    while pending:
        place = vars(parent := pending.pop())
        for child in bindings.children(parent):
            if "lineno" not in (own := vars(child)):
                own["lineno"], own["col_offset"] = place["lineno"], place["col_offset"]
                own["end_lineno"], own["end_col_offset"] = (
                    place["end_lineno"],
                    place["end_col_offset"],
                )
            pending.append(child)


def _does_the_same(first: CodeType, second: CodeType) -> bool:
    def exact(code: CodeType) -> tuple[Any, ...]:
        names = code.co_names, code.co_varnames, code.co_cellvars, code.co_freevars
        counts = code.co_argcount, code.co_kwonlyargcount
        return code.co_code, names, counts, repr(code.co_consts)

    return exact(first) == exact(second) or _digest(first) == _digest(second)


def _digest(code: CodeType) -> list[Any]:
    """What a function does, without the details that depend on where it was compiled.

    Two lambdas on one line with the same digest are interchangeable.
    """
    kept = [i for i in dis.get_instructions(code) if i.opname not in PADDING]
    offsets = [instruction.offset for instruction in kept]
    digest: list[Any] = [code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]]
    for instruction in kept:
        name, value = instruction.opname, instruction.argval
        if instruction.opcode in dis.hasconst:
            value = code.co_consts[instruction.arg or 0]
            if isinstance(value, CodeType):
                value = _digest(value)
            elif not isinstance(value, frozenset):
                value = repr(value).rpartition("<locals>")[2]
        elif instruction.opcode in dis.hasjrel:
            name, value = name.replace("_NO_INTERRUPT", ""), bisect.bisect_left(offsets, value)
        digest.append((name.replace("LOAD_METHOD", "LOAD_ATTR"), value))
    return digest


_REWRITING_CODE.watch()
