"""Finds what can be reached from a Python object, and guards the part of it that can change.

The garbage collector tells what each object refers to, so no type needs to be known here. Only the
few built-in types that hold more than references are. Other people's classes and modules are taken
to be constant.
"""

from __future__ import annotations

import array
import contextlib
import contextvars
import dataclasses
import functools
import inspect
import io
import types
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import FunctionType, ModuleType
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from relalg.staging.source import RUNTIME, home, is_library, is_users
from relalg.staging.tracing.guards import MISSING, Guards, contents, members

_LARGE_ARRAY = 1 << 16  # bytes. A larger one is not compared at each launch, if it is read-only

_ATOMS = (types.NoneType, int, float, complex, str, bytes, range, np.generic, np.dtype, np.ufunc)
_UNSEEN = (types.CodeType, types.FrameType, types.TracebackType, io.IOBase)
_QUIET = ("_abc", "logging")  # modules whose objects change often, and affect no result
_STATELESS = (object, type(np.sum), type(Literal))  # `Literal` leads only to typing's cache
CACHED = type(functools.cache(iter))
_UNCHANGING = (
    tuple, frozenset, slice, FunctionType, types.MethodType, types.BuiltinFunctionType,
    types.GeneratorType, types.MemberDescriptorType, types.GetSetDescriptorType,
)  # fmt: skip
_BINDING = (
    FunctionType, staticmethod, classmethod, types.MemberDescriptorType, types.GetSetDescriptorType,
    types.MethodDescriptorType, types.WrapperDescriptorType, types.ClassMethodDescriptorType,
    CACHED,
)  # fmt: skip


def is_inert(cls: type[Any]) -> bool:
    """Whether the objects of a class hold nothing of the user's that can change."""
    if issubclass(cls, _ATOMS) and not issubclass(cls, np.void):  # a record is a view of its array
        return not is_users(cls.__module__)
    return cls in _STATELESS or issubclass(cls, _UNSEEN) or cls.__module__ in _QUIET


def is_ours(thing: object) -> bool:
    """Whether something is a row, a value, a set or another object of the library's."""
    cls = type(thing)
    return is_library(str(cls.__module__)) or hasattr(cls, "__row__") or hasattr(cls, "__parts__")


def is_followed(function: object) -> bool:
    """Whether this is a user's function, in a form that does not report its own reads."""
    return (
        isinstance(function, FunctionType)
        and is_users(home(function))
        and RUNTIME not in function.__code__.co_freevars
    )


def is_stored(owner: object, name: str) -> bool:
    """Whether getting this attribute runs no code, other than to bind a method."""
    stored = inspect.getattr_static(owner, name, MISSING)
    if is_followed(type(owner).__getattribute__):
        return False
    if stored is MISSING:
        return not hasattr(type(owner), "__getattr__") and type(owner) is not super
    if not hasattr(type(stored), "__get__") or isinstance(stored, _BINDING):
        return True
    is_own = not isinstance(owner, type) and getattr(owner, "__dict__", {}).get(name) is stored
    return is_own or type(stored).__name__ == "_tuplegetter"


def subclasses(classes: Iterable[type[Any]]) -> Iterator[type[Any]]:
    for cls in classes:
        yield cls
        yield from subclasses(type.__subclasses__(cls))


def successors(thing: Any) -> Iterable[Any]:
    """The objects that code can get from this one in one step."""
    if isinstance(thing, FunctionType):
        if is_users(home(thing)) or is_library(home(thing)):  # its names are found in its code
            return vars(thing).values()
        return *map(contents, thing.__closure__ or ()), thing.__defaults__, *vars(thing).values()
    if _is_foreign(thing):
        return ()
    if isinstance(thing, ModuleType):
        return [value for name, value in vars(thing).items() if not name.startswith("__")]
    if isinstance(thing, type):
        return *vars(thing).values(), *thing.__bases__
    if isinstance(thing, np.ndarray):
        return _attributes(thing), *(thing.flat if thing.dtype == object else ())
    hidden = _hidden_state(thing)
    return type(thing), _attributes(thing), *members(thing), hidden and hidden()


def guard(guards: Guards, thing: Any, name: str) -> None:
    """Guard what an object holds itself."""
    if type(thing) in _UNCHANGING or _is_foreign(thing):
        return
    if isinstance(thing, np.ndarray):
        if thing.nbytes <= _LARGE_ARRAY or not _is_read_only(thing):
            guards.array(thing, name)
        return
    _attributes(thing)  # Python makes an object's dict when it is first asked for
    guards.members(vars(thing) if isinstance(thing, ModuleType) else thing, name)
    if (hidden := _hidden_state(thing)) is not None:
        guards.value(id(thing), name, hidden)


def _attributes(thing: object) -> object:
    return getattr(thing, "__dict__", None) if type(thing).__dictoffset__ else None


def _is_foreign(thing: object) -> bool:
    if isinstance(thing, type):
        return not is_users(thing.__module__)
    return isinstance(thing, ModuleType) and not is_users(thing.__name__)


def _hidden_state(thing: Any) -> Callable[[], Any] | None:
    """A way to read what some built-in types keep from the garbage collector."""
    if isinstance(thing, weakref.ref):
        return thing
    if isinstance(thing, contextvars.ContextVar):
        return functools.partial(thing.get, MISSING)
    is_buffer = isinstance(thing, bytearray | memoryview | array.array)
    if is_buffer or hasattr(type(thing), "__array__") or hasattr(type(thing), "_b_base_"):
        with contextlib.suppress(Exception):  # a tensor on a GPU, say
            np.asarray(thing)
            return lambda: np.asarray(thing).tobytes()
    return None


def _is_read_only(array: NDArray[Any] | None) -> bool:
    while isinstance(array, np.ndarray) and not array.flags.writeable:
        array = array.base
    return array is None


def only_stores(function: Any, args: Sequence[Any]) -> bool:
    """Whether this is the constructor that Python wrote for a named tuple or a dataclass."""
    if isinstance(function, type):
        cls: Any = function
        is_tuple = isinstance(cls.__new__, FunctionType) and home(cls.__new__).startswith(
            "namedtuple_"
        )
        return is_tuple and cls.__init__ is object.__init__
    if not (isinstance(function, FunctionType) and args and dataclasses.is_dataclass(args[0])):
        return False
    made: Any = args[0]
    fields = dataclasses.fields(made)
    return (
        function.__code__.co_qualname == "__create_fn__.<locals>.__init__"
        and all(is_stored(made, field.name) for field in fields)
        and all(field.default_factory in (dataclasses.MISSING, list, dict) for field in fields)
        and (not is_followed(type(made).__setattr__) or made.__dataclass_params__.frozen)
        and hasattr(made, "__post_init__") == ("__post_init__" in getattr(made, "__dict__", ()))
    )
