"""Finds the files that `relalg check` is to import, and the name of each as a module."""

from __future__ import annotations

import ast
import fnmatch
import functools
import os
import sys
import sysconfig
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from relalg.staging.errors import DataError

_PROJECT_FILES = ("pyproject.toml", "setup.py", "setup.cfg")
_ENVIRONMENT_MARKS = ("pyvenv.cfg", "conda-meta")
_SKIPPED = ("__pycache__", "node_modules", "site-packages")
_BUILD_FOLDERS = ("build", "dist")  # beside a project's file, these hold copies of its source


class Source(NamedTuple):
    file: Path  # absolute
    shown: str  # as the user gave it
    root: Path  # the folder from which it is imported

    @property
    def parts(self) -> tuple[str, ...]:
        """Those of its dotted name."""
        folders = self.file.parent.relative_to(self.root).parts
        is_package = self.file.name == "__init__.py" and bool(folders)
        return folders if is_package else (*folders, self.file.stem.replace(".", "_"))

    @property
    def project_roots(self) -> list[Path]:
        """The top of its project and the `src` there, where other packages may lie."""
        top = next(filter(_is_project, self.file.parents), None)
        return [x for x in (top / "src", top) if x.is_dir()] if top else []


def find(targets: Sequence[str], excluded: Sequence[str] = ()) -> list[Source]:
    """Each named file, and those in the named folders and packages that use relalg."""
    named, inside = list[Source](), list[Source]()
    for target in targets:
        path, root = (Path(target), None) if Path(target).exists() else _module(target)
        if path.is_dir():
            files = list(_walk(path, excluded))
            if not files and not excluded:
                raise DataError(f"{target} holds no Python files. Check the path")
            inside += [_source(file, str(file), root) for file in files]
        elif not any(_is_excluded(each, excluded) for each in (path, *path.parents[:-1])):
            named.append(_source(path, str(path) if root else target, root))
    used = _using_relalg(inside, packages_beside(named + inside))
    kept = [*named, *(x for x in inside if x.file in used and _defines_something(x.file))]
    return list({source.file: source for source in reversed(kept)}.values())[::-1]


def packages_beside(sources: Iterable[Source]) -> list[Path]:
    """The folders that hold the packages among these files, and their projects' roots."""
    roots = [[x.root] * (len(x.parts) > 1 or x.file.parent != x.root) for x in sources]
    projects = [source.project_roots for source in sources]
    return list(dict.fromkeys(root for each in roots + projects for root in each))


def parsed(file: Path) -> ast.Module:
    """A file's syntax tree. It is empty if the file has a fault, which its import will report."""
    try:
        return _tree(file.read_bytes())
    except (OSError, SyntaxError, ValueError):
        return ast.Module([], [])


@functools.lru_cache(maxsize=256)
def _tree(text: bytes) -> ast.Module:
    with warnings.catch_warnings(action="ignore"):
        return ast.parse(text)


def is_installed(file: Path) -> bool:
    """Whether a file belongs to Python or to an installed package."""
    in_python = file.is_relative_to(Path(sysconfig.get_path("stdlib")).resolve())
    return in_python or not {"site-packages", "dist-packages"}.isdisjoint(file.parts)


def relative(path: Path) -> Path:
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path


def module_file(root: Path, parts: Sequence[str]) -> Path | None:
    """The source of the module with this dotted name, if that is under `root`."""
    place = root.joinpath(*parts)
    files = place / "__init__.py", place.parent / f"{place.name}.py"
    return next((file.resolve() for file in files[: 1 + bool(parts)] if file.is_file()), None)


def _module(name: str) -> tuple[Path, Path]:
    """The file or the folder that a dotted name means, and its root. Nothing is imported."""
    parts = name.split(".")
    if all(map(str.isidentifier, parts)) and parts[-1] != "py":
        for root in (Path(entry).resolve() for entry in (".", "src", *sys.path)):
            if root.joinpath(*parts).is_dir():
                return relative(root.joinpath(*parts)), root
            if file := module_file(root, parts):
                return relative(file), root
    raise DataError(f"{name}: cannot be read (no such file, folder or module). Check the path")


def _walk(top: Path, excluded: Sequence[str]) -> Iterator[Path]:
    for folder, folders, files in os.walk(top):
        folders[:] = [x for x in sorted(folders) if not _is_skipped(Path(folder, x), excluded)]
        paths = (Path(folder, name) for name in sorted(files) if name.endswith(".py"))
        yield from (path for path in paths if not _is_skipped(path, excluded) and path.is_file())


def _is_skipped(path: Path, excluded: Sequence[str]) -> bool:
    return (
        path.name.startswith(".")
        or path.name in _SKIPPED
        or (path.name in _BUILD_FOLDERS and _is_project(path.parent))
        or any(os.path.lexists(path / mark) for mark in _ENVIRONMENT_MARKS)
        or _is_excluded(path, excluded)
    )


def _is_excluded(path: Path, patterns: Sequence[str]) -> bool:
    names = path.name, path.as_posix()
    return any(fnmatch.fnmatch(name, Path(x).as_posix()) for x in patterns for name in names)


def _is_project(folder: Path) -> bool:
    return any((folder / name).is_file() for name in _PROJECT_FILES)


def _source(path: Path, shown: str, root: Path | None) -> Source:
    file = path.resolve()
    if root is not None and file.is_relative_to(root):
        return Source(file, shown, root)
    imports = (node for node in ast.walk(parsed(file)) if isinstance(node, ast.ImportFrom))
    root, levels = file.parent, max((node.level for node in imports), default=0)
    # A namespace package has no __init__.py, and shows only by relative imports or by `src`.
    while (levels > 0 or (root / "__init__.py").is_file()) and root.name.isidentifier():
        root, levels = root.parent, levels - 1
    for src in (x for x in root.parents if x.name == "src" and _is_project(x.parent)):
        if all(map(str.isidentifier, root.relative_to(src).parts)) and not _is_project(root):
            return Source(file, shown, src)
    return Source(file, shown, root)


def _using_relalg(sources: Sequence[Source], shared: Sequence[Path]) -> set[Path]:
    """The files that import relalg, directly or through others."""
    importers, using = dict[Path, set[Path]](), list[Path]()
    pending = [(source.file, source.root) for source in sources]
    seen = {file for file, _ in pending}
    while pending:
        file, root = pending.pop()
        names = list(_imported_names(parsed(file)))
        if any(not level and parts[0] == "relalg" for level, parts in names):
            using.append(file)
        elif not parsed(file).body or is_installed(file):  # these are not searched further
            using += [file] * (not os.access(file, os.R_OK) or b"relalg" in file.read_bytes())
        else:
            path = [root, *shared, *map(Path, sys.path), file.parent]
            for level, parts in names:
                places = file.parents[level - 1 : level] if level else path
                found = ((other, x) for x in places if (other := module_file(x, parts)))
                if (first := next(found, None)) is not None:
                    importers.setdefault(first[0], set()).add(file)
                    pending += [(first[0], root if level else first[1])] * (first[0] not in seen)
                    seen.add(first[0])
    for file in using:  # which grows
        using += importers.pop(file, ())
    return set(using)


def _imported_names(tree: ast.Module) -> Iterator[tuple[int, list[str]]]:
    """Each module that may be imported, but the standard library's, with its leading dots."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            level, start = getattr(node, "level", 0), getattr(node, "module", None) or ""
            for alias in node.names:
                parts = f"{start}.{alias.name}".lstrip(".").split(".")
                if level or parts[0] not in sys.stdlib_module_names:
                    yield from ((level, parts[:n]) for n in range(not level, len(parts) + 1))


def _defines_something(file: Path) -> bool:
    """A file with no class or function, such as most `__main__.py`, would only run its script."""
    tree, kinds = parsed(file), ast.ClassDef | ast.FunctionDef | ast.Lambda
    called = (ast.unparse(node.func) for node in ast.walk(tree) if isinstance(node, ast.Call))
    wraps = any(name.endswith(("kernel", "sweep", "join", "operation")) for name in called)
    return not tree.body or wraps or any(isinstance(node, kinds) for node in ast.walk(tree))
