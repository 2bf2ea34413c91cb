"""CUDA text, compiled by g++ and run by runtime.cpp."""

import ctypes
import functools
import hashlib
import re
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

from .errors import CompileException, MisuseError

HERE = Path(__file__).resolve().parent
CACHE = HERE.parents[2] / ".pytest_cache" / "cupy_standin"
_KERNEL_FLAGS = (
    "-O0",
    "-nostdinc",
    "-nostdlib",
    "-fno-exceptions",
    "-fno-strict-aliasing",
    "-fno-gnu-unique",  # or two modules would share the variables of their templates
    "-Wl,-Bsymbolic",
    "--param=tsan-instrument-func-entry-exit=0",
    "-fsanitize=thread,signed-integer-overflow,integer-divide-by-zero,shift-exponent",
    "-fsanitize=bounds,bool,float-cast-overflow,return,unreachable",
)
_BOUNDS = r"(?:__launch_bounds__\s*\(\s*(\w+)[^)]*\)\s*)?"
_KERNEL = re.compile(rf'extern\s+"C"\s+__global__\s+{_BOUNDS}void\s+{_BOUNDS}(\w+)\s*\(')


class Parameter(NamedTuple):
    """The kinds are NumPy's letters, and "P" for a pointer."""

    kind: str
    size: int
    pointee_kind: str
    pointee_size: int


def _build(text, flags):
    path = CACHE / f"{hashlib.sha256(repr((text, flags)).encode()).hexdigest()[:32]}.so"
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as folder:
            output = Path(folder) / "module.so"
            common = ["g++", "-std=c++17", "-shared", "-fPIC", "-pipe", "-w", "-xc++", "-"]
            done = subprocess.run(
                [*common, *flags, "-o", output], input=text, capture_output=True, encoding="utf-8"
            )
            if done.returncode:
                raise CompileException(done.stderr, text, "kernel.cu", flags)
            output.replace(path)
    return str(path)


@functools.cache
def runtime():
    # A fortified longjmp refuses to change stacks.
    flags = ("-O2", "-U_FORTIFY_SOURCE", "-Wl,--no-as-needed", "-lm")
    library = ctypes.CDLL(_build((HERE / "runtime.cpp").read_text(), flags))
    library.standin_admit.argtypes = [ctypes.c_size_t] * 2
    library.standin_retire.argtypes = [ctypes.c_size_t]
    library.standin_launch.restype = ctypes.c_char_p
    return library


class Kernel:
    def __init__(self, library, name, bound):
        self.name = name
        self.max_threads = int(bound) if bound.isdigit() else 1024
        self._entry = library[f"standin_call_{name}"]
        self._anchor = library.standin_anchor
        self._module = (ctypes.c_size_t * 4)()
        runtime().standin_inspect(self._anchor, self._module)
        self.shared_bytes = self._module[3] - 1  # less the anchor
        describe = library[f"standin_signature_{name}"]
        describe.restype = ctypes.POINTER(ctypes.c_int * 4)
        self.parameters = []
        for kind, size, pointee_kind, pointee_size in describe():
            if not kind:
                break
            self.parameters.append(Parameter(chr(kind), size, chr(pointee_kind), pointee_size))

    def run(self, grid, block, arguments):
        """`arguments` holds the bytes of each."""
        pointers = (ctypes.c_char_p * len(arguments))(*arguments)
        sizes = (ctypes.c_uint * 6)(*grid, *block)
        fault = runtime().standin_launch(self._anchor, self._module, self._entry, pointers, sizes)
        if fault:
            raise MisuseError(f"in the kernel {self.name}: {fault.decode()}")


@functools.cache
def kernels(text, macros=()):
    """The kernels of a text that have C linkage, by name."""
    found = {name: before or after for before, after, name in _KERNEL.findall(text)}
    entries = "".join(f"STANDIN_KERNEL({name})\n" for name in found)
    whole = f'{(HERE / "builtins.h").read_text()}#line 1 "kernel.cu"\n{text}\n{entries}'
    library = ctypes.CDLL(_build(whole, (*_KERNEL_FLAGS, *macros, "-xnone", runtime()._name)))
    return {name: Kernel(library, name, bound) for name, bound in found.items()}
