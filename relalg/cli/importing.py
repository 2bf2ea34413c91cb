"""Imports a user's file to find its kernels, joins and other staged functions, and runs none."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import FrameType
from typing import Any, TypeAlias
from unittest import mock

from relalg.constraints.definitions import Definition
from relalg.edits.operation import Operation
from relalg.joins.join import Join
from relalg.kernels.kernel import Kernel
from relalg.staging.errors import DataError
from relalg.staging.source import Position, here, positions

Made: TypeAlias = Kernel[Any, ...] | Join[Any, Any, ...] | Operation[Any, ...] | Definition


@dataclass
class Imported:
    made: list[tuple[Made, int]] = field(default_factory=list)
    """Each thing that the file made, and the top-level line that made it."""
    stopped: Position | None = None
    """The launch at which the import was ended."""


class _Launched(BaseException):
    """Ends the import at a launch. It is not an Exception, so the file's handlers let it pass."""


@contextlib.contextmanager
def imported(file: Path) -> Iterator[Imported]:
    """Import a file, and yield what it made.

    The file's neighbours stay importable in the block, since a kernel's body may import them.
    """
    file, result = file.resolve(), Imported()

    def noting(kind: type[Any]) -> Callable[..., None]:
        initialise = kind.__init__

        def note(made: Made, *args: Any, **kwargs: Any) -> None:
            initialise(made, *args, **kwargs)
            frame: FrameType | None = sys._getframe()
            while frame is not None and frame.f_code.co_name != "<module>":
                frame = frame.f_back
            if frame is not None and Path(frame.f_code.co_filename) == file:
                result.made.append((made, frame.f_lineno))

        return note

    def stop(*args: object, **kwargs: object) -> None:
        result.stopped = result.stopped or here()
        raise _Launched

    root = file.parent
    while (root / "__init__.py").is_file() and root.name.isidentifier():
        root = root.parent
    # A package's own folder comes last, so that its modules do not hide the standard library's.
    path = [str(root), *sys.path, str(file.parent)]
    with mock.patch.multiple(sys, path=path, argv=[str(file)], dont_write_bytecode=True):
        try:
            with (
                mock.patch.multiple(Kernel, __init__=noting(Kernel), __call__=stop),
                mock.patch.multiple(Join, __init__=noting(Join), __call__=stop),
                mock.patch.multiple(Definition, __init__=noting(Definition)),
                mock.patch.multiple(Operation, __init__=noting(Operation), __call__=stop),
                # Each is proved afterwards, so that one refutation does not hide the rest.
                mock.patch.multiple(Operation, each=stop, verify=lambda *_, **__: None),
            ):
                _run(file, root)
        except _Launched:
            pass
        except (Exception, SystemExit) as error:
            raise DataError(_failure(file, error)) from None
        yield result


def _run(file: Path, root: Path) -> None:
    parts = file.parent.relative_to(root).parts
    if file.name != "__init__.py" or not parts:
        parts = (*parts, file.stem.replace(".", "_"))
    name, package = ".".join(parts), ".".join(parts[:-1])
    if name in sys.modules:  # as for a file called random.py, or __main__.py
        name += "_checked"
    if package:
        importlib.import_module(package)
        if name in sys.modules:  # the package has imported it
            return
    spec = importlib.util.spec_from_loader(name, SourceFileLoader(name, str(file)))
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)


def _failure(file: Path, error: BaseException) -> str:
    lines = [
        position.quote()
        for position in positions(error.__traceback__)
        if not position.file.startswith("<") and position.file != importlib.__file__
    ]
    fault = f"importing {file.name} raised {type(error).__name__}: {error}"
    return "\n".join([fault, *lines[-6:]])
