"""Check the shape of the source: the order of imports, private attributes, and the build's list.

Usage: python .ci/floors.py [CHECKOUT]
"""

import ast
import graphlib
import sys
import tomllib
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

# The folders that install under `relalg`, each with the floors that it may import.
LOWER_FLOORS = {
    "staging": ("staging",),
    "typed": ("typed", "staging"),
    "backends": ("backends", "staging"),
}
# Each part of `relalg` imports only those before it. "" is `relalg/__init__.py`.
ORDER = (
    *LOWER_FLOORS, "support", "storage", "runtime", "displays", "frontend", "primitives", "algebra",
    "kernels", "spatial", "joins", "constraints", "proofs", "edits", "checkpoints", "distributed",
    "executors", "store", "graphs", "worklists", "gradients", "mypy_decorators", "", "io",
    "domains", "solvers", "integrators", "plot", "export", "bridges", "demos", "cli", "__main__",
)  # fmt: skip
MOST_LOOSE_MODULES = 5
# These are written as a third party would write them.
CLIENTS = ("domains", "demos", "solvers", "integrators")
PUBLIC_PACKAGES = ("domains", "io", "demos", "export", "plot", "solvers", "integrators", "bridges")
# Outside `distributed`, only this module may import that package or mpi4py.
OPENER = ("relalg", "executors", "opening")
# Other people's names that start with an underscore. The last two have no public counterpart.
FOREIGN_NAMES = ("_replace", "_fields", "_asdict", "_getframe", "_dispose", "_read_data_item")

Name = tuple[str, ...]


class Module(NamedTuple):
    path: Path  # within the checkout
    package: Name
    tree: ast.Module

    @property
    def name(self) -> Name:
        return self.package if self.path.stem == "__init__" else (*self.package, self.path.stem)


def modules(root: Path) -> Iterator[Module]:
    """Each source file, once, with the package that it installs into."""
    for top in ("relalg", *LOWER_FLOORS):
        for path in sorted((root / top).rglob("*.py")):
            folder = path.parent.relative_to(root).parts
            if top != "relalg" or floor_of(folder) not in LOWER_FLOORS:  # else it is behind a link
                package = folder if top == "relalg" else ("relalg", *folder)
                yield Module(path.relative_to(root), package, ast.parse(path.read_bytes(), path))


def floor_of(name: Name) -> str:
    return name[1] if len(name) > 1 else ""


def imports(module: Module) -> Iterator[tuple[int, Name, Name]]:
    """Each import, in functions too, as (line, module, the name taken from that module if any)."""
    for node in ast.walk(module.tree):
        match node:
            case ast.Import(names):
                for alias in names:
                    yield node.lineno, tuple(alias.name.split(".")), ()
            case ast.ImportFrom(source, names, level):
                base = module.package[: len(module.package) - level + 1] if level else ()
                for alias in names:
                    yield (
                        node.lineno,
                        (*base, *(source.split(".") if source else ())),
                        (alias.name,),
                    )
            case ast.Attribute(ast.Name("relalg"), attribute):
                yield node.lineno, ("relalg",), (attribute,)
            case ast.Call(
                ast.Name("import_module" | "__import__") | ast.Attribute(attr="import_module"),
                [ast.Constant(str(source)), *_],
            ):
                yield node.lineno, tuple(source.split(".")), ()


def resolved(target: Name, known: set[Name]) -> Name:
    """The module that holds a name, or is that name."""
    while target and target not in known:
        target = target[:-1]
    return target


def is_public(source: Name, name: Name, importer: str, known: set[Name]) -> bool:
    floor = floor_of(resolved(source + name, known))
    is_hidden = any(part.startswith("_") and not part.endswith("__") for part in source + name)
    return floor == importer or (not is_hidden and floor in ("", *PUBLIC_PACKAGES))


def broken_rule(importer: str, source: Name, name: Name, known: set[Name]) -> str | None:
    """The rule that an import breaks, if any."""
    if not source:
        return "this relative import leaves the package"
    if source[0] in LOWER_FLOORS:
        return f"once installed it is called relalg.{source[0]}"
    if source[0] != "relalg":
        return None
    floor = floor_of(resolved(source + name, known))
    if importer in LOWER_FLOORS and floor not in LOWER_FLOORS[importer]:
        return f"{importer} may import only {' and '.join(LOWER_FLOORS[importer])}"
    if importer in CLIENTS and not is_public(source, name, importer, known):
        return f"{importer} may import only the public API"
    if {importer, floor} <= set(ORDER) and ORDER.index(floor) > ORDER.index(importer):
        return f"{importer or 'relalg'} comes before {floor or 'the public names'}"
    return None


def is_misplaced_mpi(importer: Name, target: Name) -> bool:
    is_mpi = target[:1] == ("mpi4py",) or target[:2] == ("relalg", "distributed")
    return is_mpi and importer != OPENER and floor_of(importer) != "distributed"


def import_faults(found: list[Module]) -> Iterator[str]:
    known = {module.name for module in found}
    for floor in sorted({floor_of(name) for name in known} - set(ORDER)):
        yield f"relalg/{floor}: give it a place in the ORDER of .ci/floors.py"
    for module in found:
        for line, source, name in imports(module):
            rule = broken_rule(floor_of(module.name), source, name, known)
            if is_misplaced_mpi(module.name, source + name):
                rule = "go through the store's executor, which knows whether there are ranks"
            if rule:
                yield f"{module.path}:{line}: imports {'.'.join(source + name)}: {rule}"


def circle_faults(found: list[Module]) -> Iterator[str]:
    """Circles among the modules and packages of each package. `ORDER` rules them out at the top."""
    known = {module.name for module in found}
    graphs = defaultdict[Name, dict[str, set[str]]](lambda: defaultdict(set))
    for module in found:
        for _, source, name in imports(module):
            ends = (*module.name, "__init__"), (*resolved(source + name, known), "__init__")
            depth = next((i for i, (a, b) in enumerate(zip(*ends, strict=False)) if a != b), 0)
            if depth > 1:
                graphs[module.name[:depth]][ends[0][depth]].add(ends[1][depth])
    for package, graph in graphs.items():
        try:
            graphlib.TopologicalSorter(graph).prepare()
        except graphlib.CycleError as error:
            circle = " -> ".join(reversed(error.args[1]))
            yield f"{'.'.join(package)}: these import one another in a circle: {circle}"


def own_names(tree: ast.Module) -> Iterator[str]:
    """The attributes that a module's classes define."""
    for node in ast.walk(tree):
        match node:
            case ast.FunctionDef(name) | ast.Name(name, ast.Store()):
                yield name
            case ast.Attribute(ast.Name("self" | "cls"), name, ast.Store()):
                yield name


def privacy_faults(found: list[Module]) -> Iterator[str]:
    for module in found:
        allowed = {*own_names(module.tree), *FOREIGN_NAMES}
        for node in ast.walk(module.tree):
            match node:
                case ast.Attribute(ast.Name("self" | "cls") | ast.Call(ast.Name("super"))):
                    pass
                case ast.Attribute(_, name) if name[0] == "_" != name[-1] and name not in allowed:
                    yield f"{module.path}:{node.lineno}: uses {name}, private to another module"


def epoch_faults(found: list[Module]) -> Iterator[str]:
    """Plans go out of date in one way, so that a reader can find every cause."""
    for module in found:
        for function in ast.walk(module.tree):
            if isinstance(function, ast.FunctionDef) and function.name != "invalidate":
                for node in ast.walk(function):
                    match node:
                        case ast.AugAssign(ast.Attribute(attr="epoch")):
                            yield f"{module.path}:{node.lineno}: call invalidate() for a new epoch"


def package_faults(root: Path, found: list[Module]) -> Iterator[str]:
    project = tomllib.loads((root / "pyproject.toml").read_text(encoding="utf-8"))
    listed = set(project["tool"]["setuptools"]["packages"])
    present = {".".join(module.package) for module in found}
    for package in sorted(present - listed):
        yield f"pyproject.toml: add {package} to tool.setuptools.packages, or wheels will lack it"
    for package in sorted(listed - present):
        yield f"pyproject.toml: tool.setuptools.packages lists {package}, which has no source"
    if sum(module.package == ("relalg",) for module in found) > MOST_LOOSE_MODULES:
        yield f"relalg/ holds more than {MOST_LOOSE_MODULES} loose modules. Use a package"


def main() -> int:
    root = Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).resolve().parents[1]
    found = list(modules(root))
    faults = [*import_faults(found), *circle_faults(found), *privacy_faults(found)]
    faults += [*epoch_faults(found), *package_faults(root, found)]
    print("\n".join(faults) or "The floors are in order.")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
