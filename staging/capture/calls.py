"""Dispatches calls from staged code: the user's functions are rewritten, and others are watched."""

from __future__ import annotations

import contextlib
import functools
import inspect
import operator
from collections.abc import Callable, Iterator
from types import FunctionType, MethodType, ModuleType
from typing import Any, TypeVar

import numpy as np

from relalg.staging.capture import effects
from relalg.staging.capture.convert import convert
from relalg.staging.errors import StagingError
from relalg.staging.source import derives_from_library, home, is_library, is_users
from relalg.staging.tracing import symbolic_arrays
from relalg.staging.tracing.bytecode import global_names
from relalg.staging.tracing.guards import contents
from relalg.staging.tracing.objects import CONTAINERS, ObjectSnapshot, reachable
from relalg.staging.tracing.rows import RowLoop, unknown_length
from relalg.staging.tracing.symbols import is_symbolic, key_of
from relalg.staging.tracing.trace import MustUnrollError, current

OVERRIDES: dict[int, Callable[..., Any]] = {}
"""What replaces a built-in in staged code, by the built-in's id."""
REPORTS_READS: set[int] = set()
"""The library's functions, and the built-ins whose replacements, report what they read. The
arguments of the others escape."""

_F = TypeVar("_F", bound=Callable[..., Any])
_DEPTH = 3  # how far into its arguments a call that is not rewritten is watched
_MANAGER_CODE = contextlib.contextmanager(iter).__code__
_PURE = ("builtins", "math", "cmath", "_operator", "operator", "itertools", "_functools", "typing")
_MAKERS = {"sorted", "iter", "reversed", "copy", "deepcopy", "tolist", "split", "array", "zeros"}
_MAKERS |= {"ones", "empty", "full", "eye", "arange", "linspace"}


def overriding(*originals: object) -> Callable[[_F], _F]:
    def register(function: _F) -> _F:
        OVERRIDES.update((id(original), function) for original in originals)
        return function

    return register


def reports_reads(function: _F) -> _F:
    """Mark a function that reaches the user's Python state only by calling through `callee`."""
    REPORTS_READS.add(id(function))
    return function


def special(thing: object, name: str) -> Callable[..., Any] | None:
    """An object's special method, bound and rewritten, if it is the user's."""
    method = getattr(type(thing), name, None)
    if isinstance(method, FunctionType) and is_users(home(method)):
        current().reads.class_member(thing, name)
        return MethodType(_rewritten(method), thing)
    return None


def callee(function: Any) -> Any:
    """What staged code calls in place of `function`."""
    if id(function) in OVERRIDES:
        override = OVERRIDES[id(function)]
        return override if id(function) in REPORTS_READS else functools.partial(_ours, override)
    if isinstance(function, FunctionType):
        if is_users(home(function)):
            return _rewritten(function)
        if id(function) in REPORTS_READS:
            return function
        if function.__code__ is _MANAGER_CODE and is_users(function.__module__):
            return contextlib.contextmanager(callee(vars(function)["__wrapped__"]))
        return functools.partial(_ours if is_library(home(function)) else watched, function)
    if isinstance(function, MethodType) and isinstance(function.__func__, FunctionType):
        module = home(function.__func__)
        if is_users(module) or is_library(module) or function.__func__.__code__ is _MANAGER_CODE:
            return MethodType(callee(function.__func__), function.__self__)
    if isinstance(function, functools.partial):
        current().reads.iterated(function.keywords)
        return functools.partial(callee(function.func), *function.args, **function.keywords)
    if isinstance(function, type):
        return functools.partial(_construct, function)
    if derives_from_library(type(function)):
        return special(function, "__call__") or functools.partial(_ours, function)
    return special(function, "__call__") or functools.partial(watched, function)


def _ours(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call the library, which may look into anything that it is given, except a class."""
    given = (*args, *kwargs.values())
    current().reads.escape(tuple(thing for thing in given if not isinstance(thing, type)))
    return function(*args, **kwargs)


def _rewritten(function: FunctionType) -> Callable[..., Any]:
    trace = current()
    converted = convert(function)
    if converted is None:
        return functools.partial(_unseen, function)
    trace.reads.function(function)
    return rewritten_call(converted)


def rewritten_call(function: FunctionType) -> Callable[..., Any]:
    if not function.__code__.co_flags & inspect.CO_GENERATOR:
        return function
    return lambda *args, **kwargs: current().objects.made(function(*args, **kwargs))


def _unseen(function: FunctionType, /, *args: Any, **kwargs: Any) -> Any:
    """Call a user's function whose source is not at hand."""
    trace = current()
    keys = filter(None, map(key_of, (*args, *kwargs.values())))
    if function.__name__ != "__init__" and any(key.may_be_none(trace.facts) for key in keys):
        raise StagingError(
            f"{function.__name__} is given a key that may be None, but its source text is not at "
            "hand, so `is None` cannot be seen there. Test the key first"
        )
    return watched(function, *args, **kwargs)


def _construct(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    objects = current().objects
    if derives_from_library(cls):
        return _ours(cls, *args, **kwargs)
    plain = type(cls).__call__ is type.__call__ and cls.__new__ is object.__new__
    if plain:
        instance = objects.made(object.__new__(cls))
        if hasattr(instance, "__dict__"):
            objects.made(instance.__dict__)
        if is_users(cls.__module__) and (initialise := special(instance, "__init__")):
            # A dataclass's own `__init__` has no source, so it must find this one rewritten.
            members, hook = getattr(instance, "__dict__", {}), special(instance, "__post_init__")
            members.update({"__post_init__": hook} if hook else {})
            initialise(*args, **kwargs)
            members.pop("__post_init__", None)
            return instance
    return objects.made(watched(cls, *args, **kwargs))


def _is_pure(function: Any, owner: object) -> bool:
    """Whether equal arguments are sure to give equal results."""
    if isinstance(function, FunctionType) and is_users(home(function)):
        return function.__name__ == "__init__"
    if owner is not None:
        return isinstance(owner, (*CONTAINERS, str, tuple, int, float, np.generic))
    module = getattr(function, "__module__", None)
    return isinstance(function, np.ufunc | type) or module in (*_PURE, "numpy")


def watched(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call code that is not rewritten, and refuse it if it changes what it must not."""
    trace = current()
    objects, owner = trace.objects, getattr(function, "__self__", None)
    owner = None if isinstance(owner, ModuleType | type) else owner
    if not _is_pure(function, owner):
        if trace.rolling:
            raise MustUnrollError("a call may give another result at each turn")
        objects.note_change()
    given = (owner, *args, *kwargs.values())
    if function in (list, tuple, set, iter, zip) and any(isinstance(x, RowLoop) for x in given):
        raise unknown_length()
    trace.reads.call(function, args, kwargs)
    for thing in filter(effects.has_progress, given):
        effects.advance(thing)
    snapshots, is_on_trial = [], any(turn.is_on_trial for turn in trace.turns.values())
    for thing in _at_risk(function, given):
        if is_on_trial or not objects.may_change(thing):
            snapshots.append((thing, ObjectSnapshot(thing), objects.may_change(thing)))
        if objects.may_change(thing) and not isinstance(thing, np.ndarray):
            objects.remember(thing)
    if function in _CALLING or getattr(function, "__module__", None) == "itertools":
        args = tuple(map(_callback, args))
        kwargs = {name: _callback(value) for name, value in kwargs.items()}
    try:
        if _is_numpys(function) and symbolic_arrays.holds_symbols(given):
            result = symbolic_arrays.call(function, args, kwargs)
        else:
            result = function(*args, **kwargs)
    except (TypeError, StagingError) as error:
        if not is_symbolic(given) or (
            isinstance(function, FunctionType) and is_users(home(function))
        ):
            raise
        name = getattr(function, "__name__", type(function).__name__)
        if _is_numpys(function):
            raise symbolic_arrays.refusal(f"{name}()") from None
        if isinstance(error, StagingError):
            raise
        raise StagingError(
            f"{name}() fails on a value that depends on the row: {error}. Use relalg's functions, "
            "or write one of your own"
        ) from None
    for thing, snapshot, is_allowed in snapshots:
        if snapshot.differs():
            if not is_allowed:
                snapshot.restore()
                raise objects.refusal(thing)
            objects.note_change(thing)
    if isinstance(result, Iterator) and (sources := [x for x in given if isinstance(x, Iterator)]):
        objects.draws_on(result, list(sources))
    return objects.made(result) if getattr(function, "__name__", "") in _MAKERS else result


def _is_numpys(function: object) -> bool:
    """Whether this is a function, a class, a method or an object of NumPy's or SciPy's."""
    owner = getattr(function, "__self__", None)
    modules = (str(getattr(x, "__module__", "")) for x in (function, type(function), type(owner)))
    is_method = isinstance(owner, np.ndarray) or getattr(function, "__objclass__", 0) is np.ndarray
    return is_method or any(name.partition(".")[0] in ("numpy", "scipy") for name in modules)


def _at_risk(function: Any, given: tuple[Any, ...]) -> Iterator[Any]:
    """The objects that a call may change. A built-in changes only what it is handed."""
    if not isinstance(function, FunctionType | MethodType) or not current().barrier():
        return reachable(given, 0)
    if isinstance(function, FunctionType) and is_users(home(function)):
        given += tuple(_outer_names(function).values())
    return reachable(given, _DEPTH)


def _outer_names(function: FunctionType) -> dict[str, Any]:
    """The values of the globals and the closure variables that a function reads."""
    code = function.__code__
    known = {name: function.__globals__.get(name) for name in global_names(code)}
    return known | dict(
        zip(code.co_freevars, map(contents, function.__closure__ or ()), strict=True)
    )


_CALLING = (map, functools.reduce, operator.call)


def _callback(value: Any) -> Any:
    return callee(value) if callable(value) and key_of(value) is None else value
