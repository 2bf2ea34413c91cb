"""Compiles a library's tasks with LLVM, and links them to the runtime with a C compiler."""

from __future__ import annotations

import dataclasses
import functools
import os
import re
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from relalg.backends.cpu.runtime import jit, routines, wavefront
from relalg.backends.cpu.runtime.target import Target, host
from relalg.export import _generated
from relalg.export._contents import LibraryContents
from relalg.export._description import Description
from relalg.export._interface import Interface
from relalg.staging.errors import DataError, DeviceError
from relalg.support.replacing import scratch_for

_RUNTIME = Path(__file__).with_name("runtime")
_PRELUDE = """\
#include "public.h"
#include "edits.h"
#include "joins.h"

static int _run(store *s, int entry, uint64_t *numbers, int64_t *applied) {
    int status = ra_run(s, entry, numbers);
    if (s && applied) *applied = s->applied;
    return status;
}
"""
# LLVM aborts the process on some names, so it is asked in another.
_PROBE = """
import sys
from llvmlite import binding
binding.initialize_all_targets(), binding.initialize_all_asmprinters()
machine = binding.Target.from_triple(sys.argv[1]).create_target_machine(sys.argv[2])
kind = "<16 x i32>"
text = f"define void @f(ptr %p) {{ %a = load {kind}, ptr %p\\n %b = mul {kind} %a, %a\\n"
text += f"store {kind} %b, ptr %p\\n ret void }}"
print(machine.emit_assembly(binding.parse_assembly(text)))
"""


def target_for(cpu: str) -> Target:
    """Give the target for a processor's name, finding its vector width by a trial compilation."""
    if cpu == "native":
        return host()
    if isinstance(cpu, str) and re.fullmatch(r"[a-z0-9][a-z0-9_.-]*", cpu):
        command = [sys.executable, "-c", _PROBE, host().triple, cpu]
        probe = subprocess.run(command, capture_output=True, text=True, check=False)
        if not probe.returncode and "not a recognized processor" not in probe.stderr:
            products = [line for line in probe.stdout.splitlines() if "mul" in line]
            width = 16 if "zmm" in str(products) else 8 if "ymm" in str(products) else 4
            return dataclasses.replace(host(), cpu=cpu, features="", width=width)
    raise DeviceError(
        f"LLVM knows no processor {cpu!r} for {host().triple}. Give a name that Clang's -march or "
        '-mcpu takes, such as "x86-64-v3", or "native"'
    )


class Sources(NamedTuple):
    header: str
    module: str  # in C
    tasks: Sequence[str]  # in LLVM


def sources_of(contents: LibraryContents) -> Sources:
    description = Description(contents)
    data, interface = description.text(), Interface(contents)
    module = _PRELUDE + data + interface.definitions()
    return Sources(interface.header(), module, list(description.tasks.texts))


def build(name: str, sources: Sources, target: Target, folder: Path) -> Path:
    library = folder / f"lib{name}.so"
    with tempfile.TemporaryDirectory(prefix="relalg-export-") as scratch:
        work = Path(scratch)
        (work / "public.h").write_text(sources.header, encoding="utf-8")
        (work / "module.c").write_text(sources.module, encoding="utf-8")
        for number, code in enumerate(sources.tasks):
            text = re.sub(
                r"^define i32 @(rows|merge)\(",
                rf"define hidden i32 @\g<1>{number}(",
                code,
                flags=re.MULTILINE,
            )
            (work / f"{number}.o").write_bytes(jit.emit_object(text, target, is_shared=True))
        for number, text in enumerate(
            [routines.llvm_text(routines.ROUTINES), wavefront.llvm_text()]
        ):
            (work / f"routines{number}.o").write_bytes(_compiled_routines(text, target))
        _link(work, [path.name for path in sorted(work.glob("*.o"))], library.name)
        try:
            folder.mkdir(parents=True, exist_ok=True)
            for made, path in (library.name, library), ("public.h", folder / f"{name}.h"):
                with scratch_for(path) as new:
                    new.write_bytes((work / made).read_bytes())
        except OSError as error:
            raise DataError(f"cannot write to {folder}: {error.strerror or error}") from error
    return library


def _link(work: Path, objects: list[str], output: str) -> None:
    compiler = tuple(shlex.split(os.environ.get("CC") or "cc"))
    header = _generated.header()
    (work / "generated.h").write_text(header, encoding="utf-8")
    runtime = _compiled_runtime(compiler, header)
    for name, code in runtime.items():
        (work / name).write_bytes(code)
    _compile(compiler, work, "-shared", "module.c", *runtime, *objects, "-lm", "-o", output)


@functools.cache
def _compiled_routines(text: str, target: Target) -> bytes:
    text = re.sub(r"define (i\d+) @", rf"define hidden \1 @{_generated.ROUTINE_PREFIX}", text)
    return jit.emit_object(text, target, is_shared=True)


@functools.cache
def _compiled_runtime(compiler: tuple[str, ...], header: str) -> dict[str, bytes]:
    with tempfile.TemporaryDirectory(prefix="relalg-export-") as work:
        Path(work, "generated.h").write_text(header, encoding="utf-8")
        _compile(compiler, Path(work), "-c", *map(str, _RUNTIME.glob("*.c")))
        return {path.name: path.read_bytes() for path in sorted(Path(work).glob("*.o"))}


def _compile(compiler: Sequence[str], work: Path, *arguments: str) -> None:
    flags = ["-std=gnu11", "-O2", "-fPIC", "-pthread", "-fvisibility=hidden"]
    command = [*compiler, *flags, "-ffp-contract=off", f"-I{_RUNTIME}", "-I.", *arguments]
    try:
        done = subprocess.run(command, cwd=work, capture_output=True, text=True, check=False)
    except OSError as error:
        raise DeviceError(
            f"exporting needs GCC or Clang, and {compiler[0]} does not run: {error.strerror}. "
            "Install one, or name it in the variable CC"
        ) from None
    if done.returncode:
        raise DeviceError(f"{compiler[0]} could not build the library:\n{done.stderr[-4000:]}")
