"""The little of LLVM that running cached code needs: the host's name, and the ORC linker.

Importing `llvmlite.binding` takes four times as long as loading the shared library under it. So
until something has imported it, that library is called directly. Its functions are no stable
interface, so this is done only for the releases that they were checked against.

Every call here must be made inside `toolchain.entered`.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from ctypes import POINTER, c_bool, c_char_p, c_int, c_size_t, c_uint8, c_uint64, c_void_p
from typing import Any, NamedTuple, Protocol

from relalg.backends.cpu import toolchain

CHECKED_RELEASES = ("0.50.",)
_OBJECT, _LIBRARY = 2, 3  # kinds of `_Element`. The library with no name is the process


class Linked(NamedTuple):
    addresses: dict[str, int]
    unload: Callable[[], None]


class Engine(Protocol):
    """A linker. All that it has linked must be unloaded before it is closed."""

    def link(self, image: bytes, names: Sequence[str], label: str) -> Linked: ...
    def close(self) -> None: ...


def processor() -> tuple[str, str, str]:
    """This process's triple, the processor's name, and its features."""
    if (library := _direct()) is None:
        binding = toolchain.binding()
        features = binding.get_host_cpu_features().flatten()
        return binding.get_process_triple(), binding.get_host_cpu_name(), features
    answers = []
    for name in ("GetProcessTriple", "GetHostCPUName", "GetHostCPUFeatures"):
        with _string(library) as answer:
            library[name](answer)
            answers.append((answer.value or b"").decode())
    triple, cpu, features = answers
    return triple, cpu, ",".join(sorted(features.split(","), key=lambda feature: feature[1:]))


def new_engine() -> Engine:
    """Its errors stay on: only its line on stderr names a symbol that the code lacks."""
    library = _direct()
    return _BindingEngine() if library is None else _DirectEngine(library)


class _BindingEngine:
    def __init__(self) -> None:
        self._engine = toolchain.binding().create_lljit_compiler()

    def link(self, image: bytes, names: Sequence[str], label: str) -> Linked:
        builder = toolchain.binding().JITLibraryBuilder()
        builder.add_object_img(image).add_current_process()
        for name in names:
            builder.export_symbol(name)
        code = builder.link(self._engine, label)
        return Linked({name: code[name] for name in names}, code.close)

    def close(self) -> None:
        self._engine.close()


class _Element(ctypes.Structure):
    _fields_ = (("element_kind", c_uint8), ("value", c_char_p), ("value_len", c_size_t))


class _Symbol(ctypes.Structure):
    _fields_ = (("name", c_char_p), ("address", c_uint64))


_OUT, _SYMBOLS = POINTER(c_char_p), (POINTER(_Symbol), c_size_t)
SIGNATURES: dict[str, tuple[Any, ...]] = {  # the result first
    "InitializeNativeTarget": (None,),
    "InitializeNativeAsmPrinter": (None,),
    "DisposeString": (None, c_char_p),
    "GetProcessTriple": (None, _OUT),
    "GetHostCPUName": (None, _OUT),
    "GetHostCPUFeatures": (c_int, _OUT),
    "CreateLLJITCompiler": (c_void_p, c_void_p, c_bool, c_bool, _OUT),
    "LLJITDispose": (None, c_void_p),
    "LLJIT_Link": (
        c_void_p, c_void_p, c_char_p, POINTER(_Element), c_size_t, *_SYMBOLS, *_SYMBOLS, _OUT,
    ),
    "LLJIT_Dylib_Tracker_Dispose": (c_bool, c_void_p, _OUT),
}  # fmt: skip


class _DirectEngine:
    def __init__(self, library: dict[str, Any]) -> None:
        self._library = library
        self._engine = self._call("CreateLLJITCompiler", None, False, False)

    def link(self, image: bytes, names: Sequence[str], label: str) -> Linked:
        elements = (_Element * 2)(_Element(_OBJECT, image, len(image)), _Element(_LIBRARY, b"", 0))
        exports = (_Symbol * len(names))(*(_Symbol(name.encode(), 0) for name in names))
        code = self._call(
            "LLJIT_Link", self._engine, label.encode(), elements, 2, None, 0, exports, len(names)
        )
        addresses = {name: export.address for name, export in zip(names, exports, strict=True)}
        return Linked(addresses, lambda: self._call("LLJIT_Dylib_Tracker_Dispose", code))

    def close(self) -> None:
        self._library["LLJITDispose"](self._engine)

    def _call(self, name: str, *arguments: object) -> Any:
        with _string(self._library) as error:
            result = self._library[name](*arguments, error)
            if error.value is not None:
                raise RuntimeError(error.value.decode(errors="replace"))
        return result


@contextlib.contextmanager
def _string(library: dict[str, Any]) -> Iterator[c_char_p]:
    """A place for LLVM to put a string that it has allocated."""
    text = c_char_p()
    try:
        yield text
    finally:
        if text:
            library["DisposeString"](text)


def _direct() -> dict[str, Any] | None:
    # Once the binding is there it costs nothing, and its lock keeps out Numba's threads too.
    return None if "llvmlite.binding" in sys.modules else _library()


@functools.cache
def _library() -> dict[str, Any] | None:
    """The functions, if all is as expected. Otherwise the binding will say what is wrong."""
    try:
        import llvmlite

        if not llvmlite.__version__.startswith(CHECKED_RELEASES):
            return None
        name = "libllvmlite.dylib" if sys.platform == "darwin" else "libllvmlite.so"
        shared = ctypes.CDLL(os.path.join(llvmlite.__path__[0], "binding", name))  # noqa: PTH118
        library = {name: shared[f"LLVMPY_{name}"] for name in SIGNATURES}
    except (ImportError, OSError, AttributeError):
        return None
    for name, (result, *parameters) in SIGNATURES.items():
        library[name].restype, library[name].argtypes = result, parameters
    library["InitializeNativeTarget"]()
    library["InitializeNativeAsmPrinter"]()
    return library
