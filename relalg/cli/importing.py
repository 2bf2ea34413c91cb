"""Imports a user's files to find their relations and staged functions, and launches none."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import inspect
import io
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any, NamedTuple, TypeAlias
from unittest import mock

from relalg.cli.sources import Source, is_installed, module_file, packages_beside
from relalg.constraints.definitions import Definition
from relalg.edits.operation import Operation
from relalg.joins.join import Join
from relalg.kernels.kernel import Kernel
from relalg.spatial.indexes import Index
from relalg.staging.source import Position, here, is_library
from relalg.typed.relations import Relation

Made: TypeAlias = (
    Kernel[Any, ...] | Join[Any, Any, ...] | Operation[Any, ...] | Definition | Index[Any]
)
_CLASS_MACHINERY = ("__init_subclass__", "__new__", "new_class")


@dataclass
class Module:
    """A module whose top-level code has run, perhaps in part."""

    file: Path
    names: dict[str, Any]
    source: Source
    """The file whose import ran it."""
    stopped: Position | None = None
    """The launch at which its import was ended."""
    has_failed: bool = False


class Origin(NamedTuple):
    position: Position
    module: Module


class _Launched(BaseException):
    """Ends the import at a launch. It is not an Exception, so the file's handlers let it pass."""


class Project:
    """Some files, and all that importing them has made."""

    def __init__(self, sources: Sequence[Source]) -> None:
        self.made: dict[Made, Origin] = {}
        self.relations: dict[type[Relation], Origin] = {}
        self.failures: list[tuple[Source, BaseException]] = []
        self._modules: dict[int, Module] = {}
        self._named, self._shared = {x.file for x in sources}, packages_beside(sources)
        self._before = set(sys.modules)
        self._roots: Sequence[Path] = ()  # where the modules that now show were looked for
        self._hidden: dict[Path, dict[str, ModuleType]] = {}  # by the file of their top package

    @property
    def modules(self) -> list[Module]:
        """The project's own, which were imported with no fault."""
        return [x for x in self._modules.values() if self.owns(x.file) and not x.has_failed]

    def owns(self, file: str | Path) -> bool:
        """Whether a file was named, or is the user's and was imported."""
        is_ours, file = Path(file).is_relative_to(Path(__file__).parents[1]), Path(file).resolve()
        return file in self._named or (file.is_file() and not (is_installed(file) or is_ours))

    def load(self, source: Source) -> None:
        """Import a file. If that fails, the failure is kept, and what it had made is not."""
        known, failure, stopped = set(self._modules), None, None
        with self.entered(source), self.recording(source):
            try:
                self._run(source)
            except _Launched as launch:
                stopped = launch.args[0]
            except KeyboardInterrupt:
                raise
            except BaseException as error:
                failure = error
        whole = {id(vars(module)) for module in self._imported().values()}
        for key in self._modules.keys() - known - whole:
            self._modules[key].stopped, self._modules[key].has_failed = stopped, bool(failure)
        self.made = {x: at for x, at in self.made.items() if not at.module.has_failed}
        self.relations = {x: at for x, at in self.relations.items() if not at.module.has_failed}
        # A test's module may skip itself, as by pytest.importorskip.
        if failure is not None and type(failure).__name__ not in ("Skipped", "SkipTest"):
            self.failures.append((source, failure))

    def close(self) -> None:
        """Forget the project's modules, so that another of the same name can be imported."""
        for name, module in self._imported().items():
            if not (name.startswith("relalg.") or _is_foreign(module)) or name.endswith("_checked"):
                del sys.modules[name]

    @contextlib.contextmanager
    def entered(self, source: Source) -> Iterator[None]:
        """Let imports mean what they do to this file. A kernel's body may have some too."""
        # A package's own folder comes last, so that its modules do not hide the standard library's.
        roots = [source.root, *source.project_roots, *self._shared]
        if (searched := [*roots, source.file.parent]) != self._roots:
            self._swap_namesakes(searched)
        path = [*map(str, roots), *sys.path, str(source.file.parent)]
        settings = {"path": path, "argv": [str(source.file)], "dont_write_bytecode": True}
        settings["stdin"] = io.StringIO()  # or an editor's task would wait for ever
        with mock.patch.multiple(sys, **settings), contextlib.chdir(Path.cwd()):  # type: ignore[call-overload]
            yield

    @contextlib.contextmanager
    def recording(self, source: Source, module: Module | None = None) -> Iterator[None]:
        """Note what is made, as part of `module` or else of the one that is being imported."""

        def origin(frame: FrameType | None) -> Origin:
            while frame is not None and _is_machinery(frame):
                frame = frame.f_back
            assert frame is not None
            position = Position(frame.f_code.co_filename, frame.f_lineno)
            while frame.f_back is not None and frame.f_code.co_name != "<module>":
                frame = frame.f_back
            return Origin(position, module or self._module(frame.f_globals, source))

        def noting(kind: type[Any]) -> Callable[..., None]:
            initialise = kind.__init__

            def note(made: Made, *args: Any, **kwargs: Any) -> None:
                initialise(made, *args, **kwargs)
                self.made[made] = origin(sys._getframe())

            return note

        declare = inspect.getattr_static(Relation, "__init_subclass__").__func__

        def note_class(cls: type[Relation], /, **options: Any) -> None:
            declare(cls, **options)
            self.relations[cls] = origin(sys._getframe())

        def stop(*args: object, **kwargs: object) -> None:
            raise _Launched(here())

        with (
            mock.patch.multiple(Relation, __init_subclass__=classmethod(note_class)),
            mock.patch.multiple(Kernel, __init__=noting(Kernel), __call__=stop),
            mock.patch.multiple(Join, __init__=noting(Join), __call__=stop),
            mock.patch.multiple(Definition, __init__=noting(Definition)),
            mock.patch.multiple(Operation, __init__=noting(Operation), __call__=stop),
            # Each is proved afterwards, so that one refutation does not hide the rest.
            mock.patch.multiple(Operation, each=stop, verify=lambda *_, **__: None),
        ):
            yield

    def _module(self, names: dict[str, Any], source: Source) -> Module:
        file = Path(names.get("__file__") or source.file).resolve()
        return self._modules.setdefault(id(names), Module(file, names, source))

    def _imported(self) -> dict[str, ModuleType]:
        new = ((name, x) for name, x in list(sys.modules.items()) if name not in self._before)
        return {name: module for name, module in new if isinstance(module, ModuleType)}

    def _swap_namesakes(self, roots: Sequence[Path]) -> None:
        """Two folders may each have a `model.py`. Show the one that these roots lead to."""
        imported, self._roots = self._imported(), roots
        for top in {*imported, *(min(group) for group in self._hidden.values())}:
            if "." in top or (top in imported and _is_foreign(imported[top])):
                continue
            wanted = next(filter(None, (module_file(root, [top]) for root in roots)), None)
            held = _file_of(imported.get(top))
            if wanted is not None and wanted != held:
                names = [name for name in imported if name.partition(".")[0] == top]
                if held is not None:
                    self._hidden[held] = {name: sys.modules.pop(name) for name in names}
                sys.modules.update(self._hidden.pop(wanted, {}))

    def _run(self, source: Source) -> None:
        name, package = ".".join(source.parts), ".".join(source.parts[:-1])
        if any(x.file == source.file and not x.has_failed for x in self._modules.values()):
            return
        if package:
            importlib.import_module(package)
        module = sys.modules.get(name)
        if module is not None and name not in self._before and _file_of(module) == source.file:
            self._module(vars(module), source)
            return
        if module is not None or name in sys.stdlib_module_names:  # as for random.py or __main__.py
            name += "_checked"
        spec = importlib.util.spec_from_loader(name, SourceFileLoader(name, str(source.file)))
        assert spec is not None
        assert spec.loader is not None
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        self._module(vars(module), source)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            sys.modules.pop(name, None)
            raise
        if package and name == ".".join(source.parts):
            setattr(sys.modules[package], source.parts[-1], module)


def _is_machinery(frame: FrameType) -> bool:
    is_ours = is_library(frame.f_globals.get("__name__") or "")
    return is_ours or frame.f_code.co_name in _CLASS_MACHINERY


def _file_of(module: ModuleType | None) -> Path | None:
    file = vars(module).get("__file__") if module else None
    return Path(file).resolve() if isinstance(file, str) else None


def _is_foreign(module: ModuleType) -> bool:
    """Whether a module is anything but a file or a namespace package of the user's."""
    file = _file_of(module)
    if file is None:
        folders = list(getattr(vars(module).get("__path__"), "_path", ()))
        return not folders or any(is_installed(Path(folder)) for folder in folders)
    return is_installed(file) or file.suffix in (".so", ".pyd")
