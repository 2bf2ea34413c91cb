"""Compiles LLVM IR text to machine code, and loads it into this process."""

from __future__ import annotations

import itertools
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

from relalg.backends.cpu.runtime import toolchain
from relalg.backends.cpu.runtime.target import Target
from relalg.staging import cache

if TYPE_CHECKING:
    from llvmlite import binding

# The text is already vectorised, so LLVM's full pipeline costs time and gains nothing. llvmlite
# has no early CSE, and its one GVN is LLVM's experimental one; code generation merges repeats.
_PASSES = ("sroa", "aggressive_dce")
_LEVEL = 1
# The linker may put a library's code and its constants any distance apart.
_RELOCATION, _CODE_MODEL = "default", "jitdefault"
_SHARED = "pic", "small"
# An engine keeps a record of every library that it ever linked, so each serves only so many.
_LINKS_PER_ENGINE = 32


class LoadedCode:
    """Loaded code. `library[name]` is an address, valid for as long as the library is alive."""

    def __init__(self, engine: binding.LLJIT, code: binding.ResourceTracker) -> None:
        self._code = code
        weakref.finalize(self, _drop, engine, code).atexit = False

    def __getitem__(self, name: str) -> int:
        return self._code[name]


_alive = weakref.WeakValueDictionary[tuple[str, frozenset[str]], LoadedCode]()
_dropped: deque[tuple[binding.LLJIT, binding.ResourceTracker]] = deque()
_engine: binding.LLJIT | None = None
_serials = itertools.count()


def emit_object(
    text: str, target: Target, level: int = _LEVEL, *, is_shared: bool = False
) -> bytes:
    """An object file, for any target. One that `is_shared` is for the system's linker."""
    with _optimised(text, target, level, _SHARED if is_shared else (_RELOCATION, _CODE_MODEL)) as (
        machine,
        module,
    ):
        return machine.emit_object(module)


def assembly(text: str, target: Target) -> str:
    """What `emit_object` makes, for people to read."""
    with _optimised(text, target) as (machine, module):
        return machine.emit_assembly(module)


def load(text: str, target: Target, names: Sequence[str], level: int = _LEVEL) -> LoadedCode:
    """Compile `text`, unless memory or the disk cache has it, and find the addresses of `names`.

    Level 0 compiles several times faster, and suits code in which no time is spent.
    """
    with toolchain.entered("load the generated code"):
        import llvmlite

        options = repr((_PASSES, level, _RELOCATION, _CODE_MODEL))
        key = cache.digest("cpu", text, repr(target), llvmlite.__version__, options)
        library = _alive.get((key, frozenset(names)))
        if library is None:
            image = cache.load(key)
            if image is None:
                image = emit_object(text, target, level)
                cache.save(key, image)
            library = _alive[key, frozenset(names)] = _link(image, names)
        _free_dropped()
        return library


@contextmanager
def _optimised(
    text: str,
    target: Target,
    level: int = _LEVEL,
    model: tuple[str, str] = (_RELOCATION, _CODE_MODEL),
) -> Iterator[tuple[binding.TargetMachine, binding.ModuleRef]]:
    with toolchain.entered(f"compile for {target.triple}"), ExitStack() as stack:
        from llvmlite import binding

        own = stack.enter_context
        machine = own(
            binding.Target.from_triple(target.triple).create_target_machine(
                target.cpu, target.features, level, *model
            )
        )
        # The global context would keep every constant and type for ever.
        module = own(binding.parse_assembly(text, own(binding.create_context())))
        module.triple = target.triple
        module.data_layout = str(own(machine.target_data))
        module.verify()
        tuning = own(binding.create_pipeline_tuning_options(_LEVEL))
        # llvmlite leaks 1.5 KB for each builder, but a builder is not made to be run twice.
        builder = own(binding.create_pass_builder(machine, tuning))
        passes = binding.create_new_module_pass_manager()
        # Its own `close` frees nothing, since llvmlite lists its bases in the wrong order.
        stack.callback(passes.detach)
        stack.callback(binding.NewPassManager._dispose, passes)
        for name in _PASSES:
            getattr(passes, f"add_{name}_pass")()
        passes.run(module, builder)
        yield machine, module


def _link(image: bytes, names: Sequence[str]) -> LoadedCode:
    from llvmlite import binding

    global _engine
    serial = next(_serials)
    if _engine is None or serial % _LINKS_PER_ENGINE == 0:
        # Its errors stay on: only its line on stderr names a symbol that the code lacks.
        _engine = binding.create_lljit_compiler()
    engine = _engine
    builder = binding.JITLibraryBuilder().add_object_img(image).add_current_process()
    for name in names:
        builder.export_symbol(name)
    return LoadedCode(engine, builder.link(engine, f"library{serial}"))


def _drop(engine: binding.LLJIT, code: binding.ResourceTracker) -> None:
    _dropped.append((engine, code))
    # The collector runs this under any lock of any thread, so waiting here could deadlock.
    if toolchain.lock.acquire(blocking=False):
        try:
            _free_dropped()
        finally:
            toolchain.lock.release()


def _free_dropped() -> None:
    while _dropped:
        engine, code = _dropped.popleft()
        code.close()
        del engine  # only now may it go, if this was its last library
