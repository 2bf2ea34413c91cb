"""Calls from staged code: the user's functions are rewritten, and other people's are watched."""

from __future__ import annotations

import contextlib
import dis
import functools
import inspect
import operator
import random
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, TypeVar

import numpy as np

from relalg.staging.capture.convert import convert
from relalg.staging.errors import StagingError
from relalg.staging.guards import contents, global_names
from relalg.staging.objects import CONTAINERS, Snapshot, reachable
from relalg.staging.rows import Selection, unknown_length
from relalg.staging.source import is_library
from relalg.staging.symbols import is_symbolic, key_of
from relalg.staging.trace import MustUnrollError, Trace, current

OVERRIDES: dict[int, Callable[..., Any]] = {}
"""What stands in for a built-in in staged code, by the built-in's id."""

_F = TypeVar("_F", bound=Callable[..., Any])
_DEPTH = 3  # how far into its arguments a call that is not rewritten is watched
_MANAGER_CODE = contextlib.contextmanager(iter).__code__
_STANDARD_LIBRARY = str(Path(inspect.__file__).parent)
_FOREIGN = ("numpy", "scipy", "typing_extensions")
_PURE = ("builtins", "math", "cmath", "_operator", "operator", "itertools", "_functools", "typing")
_MAKERS = {"sorted", "iter", "reversed", "copy", "deepcopy", "tolist", "split", "array", "zeros"}
_MAKERS |= {"ones", "empty", "full", "eye", "arange", "linspace"}


def stands_for(*originals: object) -> Callable[[_F], _F]:
    def register(function: _F) -> _F:
        OVERRIDES.update((id(original), function) for original in originals)
        return function

    return register


def is_users(module: object) -> bool:
    """Whether code from the module with this name is rewritten."""
    if not isinstance(module, str):
        return True
    top = module.partition(".")[0]
    if is_library(module) or top in _FOREIGN:
        return False
    if top not in sys.stdlib_module_names:
        return True
    file = getattr(sys.modules.get(top), "__file__", None)  # a user's own random.py is theirs
    return file is not None and not file.startswith(_STANDARD_LIBRARY)


def _home(function: FunctionType) -> Any:
    return function.__globals__.get("__name__")


def special(thing: object, name: str) -> Callable[..., Any] | None:
    """An object's special method, bound and rewritten, if it is the user's."""
    method = getattr(type(thing), name, None)
    if isinstance(method, FunctionType) and is_users(_home(method)):
        return MethodType(_rewritten(method), thing)
    return None


def callee(function: Any) -> Any:
    """What staged code calls in place of `function`."""
    if id(function) in OVERRIDES:
        return OVERRIDES[id(function)]
    if isinstance(function, FunctionType):
        if is_users(_home(function)):
            return _rewritten(function)
        if function.__code__ is _MANAGER_CODE and is_users(function.__module__):
            return contextlib.contextmanager(callee(vars(function)["__wrapped__"]))
        return function if is_library(_home(function)) else functools.partial(watched, function)
    if isinstance(function, MethodType) and isinstance(function.__func__, FunctionType):
        home = _home(function.__func__)
        if is_users(home) or is_library(home) or function.__func__.__code__ is _MANAGER_CODE:
            return MethodType(callee(function.__func__), function.__self__)
    if isinstance(function, functools.partial):
        return functools.partial(callee(function.func), *function.args, **function.keywords)
    if isinstance(function, type):
        return functools.partial(_construct, function)
    if any(is_library(base.__module__) for base in type(function).__mro__):
        return special(function, "__call__") or function
    return special(function, "__call__") or functools.partial(watched, function)


def _rewritten(function: FunctionType) -> Callable[..., Any]:
    trace = current()
    trace.guards.function(function, trace.objects.is_local)
    converted = convert(function)
    if converted is None:
        _guard_unseen(trace, function, set())
        return functools.partial(_unseen, function)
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
    for thing in (*args, *kwargs.values()):
        if not is_library(type(thing).__module__) and not trace.objects.is_local(thing):
            for name in set(function.__code__.co_names) & set(getattr(thing, "__dict__", ())):
                trace.guards.attribute(thing, name)
    return watched(function, *args, **kwargs)


def _guard_unseen(trace: Trace, function: FunctionType, seen: set[FunctionType]) -> None:
    """Without source, the bytecode tells which helpers and attributes a function may read."""
    seen.add(function)
    trace.guards.function(function, trace.objects.is_local)
    known = _outer_names(function)
    for code in _nested(function.__code__):
        thing = None
        for instruction in dis.get_instructions(code):
            if instruction.opname in ("LOAD_GLOBAL", "LOAD_DEREF"):
                thing = known.get(instruction.argval)
            elif instruction.opname in ("LOAD_ATTR", "LOAD_METHOD") and thing is not None:
                owner, thing = thing, getattr(thing, "__dict__", {}).get(instruction.argval)
                if thing is None and not isinstance(owner, type):
                    thing = vars(type(owner)).get(instruction.argval)
                if not is_library(type(owner).__module__) and thing is not None:
                    trace.guards.attribute(owner, instruction.argval)
            elif instruction.opname not in ("EXTENDED_ARG", "PUSH_NULL"):
                thing = None
            if isinstance(thing, FunctionType) and thing not in seen and is_users(_home(thing)):
                _guard_unseen(trace, thing, seen)


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _construct(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    objects = current().objects
    if any(is_library(base.__module__) for base in cls.__mro__):
        return cls(*args, **kwargs)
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
    if isinstance(function, FunctionType) and is_users(_home(function)):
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
    if trace.rolling and not _is_pure(function, owner):
        raise MustUnrollError("a call may give another result at each turn")
    given = (owner, *args, *kwargs.values())
    if function in (list, tuple, set, iter, zip) and any(isinstance(x, Selection) for x in given):
        raise unknown_length()
    _guard_inputs(trace, function, given)
    for thing in given:
        if isinstance(thing, Iterator | random.Random) or _is_numpy_generator(thing):
            objects.change(thing)
    snapshots = []
    for thing in _at_risk(function, given):
        if not objects.may_change(thing):
            snapshots.append((thing, Snapshot(thing)))
        elif not isinstance(thing, np.ndarray):
            objects.remember(thing)
    if function in _CALLING or getattr(function, "__module__", None) == "itertools":
        args = tuple(map(_callback, args))
        kwargs = {name: _callback(value) for name, value in kwargs.items()}
    try:
        result = function(*args, **kwargs)
    except (TypeError, StagingError) as error:
        if not is_symbolic(given) or (
            isinstance(function, FunctionType) and is_users(_home(function))
        ):
            raise
        name = getattr(function, "__name__", type(function).__name__)
        if isinstance(function, np.ufunc) or _is_numpys(function):
            raise StagingError(
                f"NumPy's {name}() fails on a value that depends on the row. Use relalg's vectors, "
                "matrices and functions (Vec3f, length, dot, sqrt, minimum ...), or Python's sum"
            ) from None
        if isinstance(error, StagingError):
            raise
        raise StagingError(
            f"{name}() fails on a value that depends on the row: {error}. Use relalg's functions, "
            "or write one of your own"
        ) from None
    for thing, snapshot in snapshots:
        if snapshot.differs():
            snapshot.restore()
            raise objects.refusal(thing)
    if isinstance(result, Iterator) and (sources := [x for x in given if isinstance(x, Iterator)]):
        objects.draws_on(result, list(sources))
    return objects.made(result) if getattr(function, "__name__", "") in _MAKERS else result


def _is_numpys(function: object) -> bool:
    return str(getattr(function, "__module__", "")).partition(".")[0] == "numpy"


def _at_risk(function: Any, given: tuple[Any, ...]) -> Iterator[Any]:
    """The objects that a call may change. A built-in changes only what it is handed."""
    if not isinstance(function, FunctionType | MethodType) or not current().barrier():
        return reachable(given, 0)
    if isinstance(function, FunctionType) and is_users(_home(function)):
        given += tuple(_outer_names(function).values())
    return reachable(given, _DEPTH)


def _outer_names(function: FunctionType) -> dict[str, Any]:
    """The values of the globals and the closure variables that a function reads."""
    code = function.__code__
    known = {name: function.__globals__.get(name) for name in global_names(code)}
    return known | dict(
        zip(code.co_freevars, map(contents, function.__closure__ or ()), strict=True)
    )


def _guard_inputs(trace: Trace, function: Any, given: tuple[Any, ...]) -> None:
    """Watch the user's functions that other code may call, and the dicts that it may read."""
    for thing in (getattr(function, "__wrapped__", None), *given):
        if isinstance(thing, FunctionType) and is_users(_home(thing)):
            _guard_unseen(trace, thing, set())
        elif isinstance(thing, dict) and not trace.objects.is_local(thing):
            if thing is given[0] and function.__name__ == "get" and len(given) > 1:
                trace.guards.item(thing, given[1], f"the item {given[1]!r}")
            else:
                trace.guards.every_item(thing)


_CALLING = (map, functools.reduce, operator.call)


def _callback(value: Any) -> Any:
    return callee(value) if callable(value) and key_of(value) is None else value


def _is_numpy_generator(thing: object) -> bool:
    return type(thing).__module__.startswith("numpy.random")
