"""Compiles CUDA C with NVRTC, which needs neither a GPU nor its driver.

CuPy would do this too, but it flushes subnormal numbers to zero, with no way to refuse.
"""

from __future__ import annotations

import re
from typing import Any, NamedTuple

from relalg.staging import cache
from relalg.staging.errors import DeviceError

INSTALL = (
    "Run `pip install 'relalg-sim[cuda13]'`, or `pip install 'relalg-sim[cuda12]'` if `nvidia-smi` "
    "shows CUDA 12 or the GPU is older than Turing"
)
_OPTIONS = ("--std=c++17", "--ftz=false", "--prec-div=true", "--prec-sqrt=true", "--fmad=false")


class Usage(NamedTuple):
    """What each thread of a kernel needs."""

    registers: int
    spilled: int  # bytes that are stored to memory for want of registers
    stack: int  # bytes of that memory, which some maths functions use too


def version() -> str:
    return "{}.{}".format(*_call("nvrtcVersion"))


def architectures() -> list[int]:
    """The architectures that NVRTC compiles for: 75 stands for sm_75."""
    return sorted(_call("nvrtcGetSupportedArchs")[0])


def build(text: str, architecture: int) -> bytes:
    """A cubin, or for a GPU that NVRTC does not know, PTX that the GPU's driver can finish."""
    known = architectures()
    if architecture < known[0]:
        raise DeviceError(
            f"NVRTC {version()} compiles for sm_{known[0]} and later, and this GPU is "
            f"sm_{architecture}. {INSTALL}"
        )
    nearest = max(n for n in known if n <= architecture)
    target = f"sm_{nearest}" if nearest == architecture else f"compute_{nearest}"
    key = cache.digest("nvrtc", version(), target, *_OPTIONS, text)
    image = cache.load(key)
    if image is None:
        image = _compile(text, target)[0]
        cache.save(key, image)
    return image


def usage(text: str, architecture: int) -> Usage:
    log = _compile(text, f"sm_{architecture}", "--ptxas-options=-v")[1]
    registers, spilled, stack = (
        [int(n) for n in re.findall(rf"(\d+) {what}", log)]
        for what in ("registers", "bytes spill stores", "bytes stack frame")
    )
    if not (registers and spilled and stack):
        raise DeviceError(f"NVRTC {version()} did not report the kernel's registers:\n{log}")
    return Usage(max(registers), sum(spilled), max(stack))


def ptx(text: str, architecture: int) -> str:
    return _compile(text, f"compute_{architecture}")[0].rstrip(b"\0").decode()


def _compile(text: str, target: str, *more: str) -> tuple[bytes, str]:
    """The image and the log."""
    if _call("nvrtcVersion") >= [12, 9]:
        more += ("--no-cache",)  # we have our own, and the log must come from a real compilation
    options = [option.encode() for option in (f"--gpu-architecture={target}", *_OPTIONS, *more)]
    (program,) = _call("nvrtcCreateProgram", text.encode(), b"kernel.cu", 0, [], [])
    try:
        (status,) = _library().nvrtcCompileProgram(program, len(options), options)
        log = _fetch(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
        if status:
            raise DeviceError(f"NVRTC {version()} failed to compile for {target}:\n{log}")
        return _fetch(program, "CUBIN" if target.startswith("sm_") else "PTX"), log
    finally:
        _call("nvrtcDestroyProgram", program)


def _fetch(program: object, what: str) -> bytes:
    data = bytearray(_call(f"nvrtcGet{what}Size", program)[0])
    _call(f"nvrtcGet{what}", program, data)
    return bytes(data)


def _call(name: str, *args: object) -> list[Any]:
    status, *results = getattr(_library(), name)(*args)
    if status:
        raise DeviceError(f"{name} failed with {status!r}")
    return list(results)


def _library() -> Any:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()  # the bindings look for the library at their first call
    except (ImportError, OSError, RuntimeError) as error:
        reason = str(error).partition("\n")[0]
        raise DeviceError(f"NVRTC, CUDA's compiler, is missing ({reason}). {INSTALL}") from error
    return nvrtc
