"""Check that each floor imports only what it may, and that every package is in the build.

Usage: python .ci/floors.py [CHECKOUT]
"""

import ast
import sys
import tomllib
from collections.abc import Iterator
from pathlib import Path

# The folders that install under `relalg`, each with the floors that it may import.
LOWER_FLOORS = {
    "staging": ("staging",),
    "typed": ("typed", "staging"),
    "backends": ("backends", "staging"),
}
# These are written as a third party would write them.
CLIENTS = ("domains", "demos", "solvers")
PUBLIC_PACKAGES = ("domains", "io", "demos", "export", "plot", "solvers")

Name = tuple[str, ...]


def sources(root: Path) -> Iterator[tuple[Path, Name]]:
    """Each source file, once, with the package that it installs into."""
    for top in ("relalg", *LOWER_FLOORS):
        for path in sorted((root / top).rglob("*.py")):
            folder = path.parent.relative_to(root).parts
            if top != "relalg":
                yield path, ("relalg", *folder)
            elif floor_of(folder) not in LOWER_FLOORS:  # else it was reached through a link
                yield path, folder


def floor_of(name: Name) -> str:
    return name[1] if len(name) > 1 else ""


def imports(path: Path, package: Name) -> Iterator[tuple[int, Name, Name]]:
    """Each import in a file as (line, module, the name taken from that module if any)."""
    for node in ast.walk(ast.parse(path.read_bytes(), path)):
        match node:
            case ast.Import(names):
                for alias in names:
                    yield node.lineno, tuple(alias.name.split(".")), ()
            case ast.ImportFrom(module, names, level):
                base = package[: len(package) - level + 1] if level else ()
                for alias in names:
                    yield (
                        node.lineno,
                        (*base, *(module.split(".") if module else ())),
                        (alias.name,),
                    )
            case ast.Attribute(ast.Name("relalg"), attribute):
                yield node.lineno, ("relalg",), (attribute,)
            case ast.Call(
                ast.Name("import_module" | "__import__") | ast.Attribute(attr="import_module"),
                [ast.Constant(str(module)), *_],
            ):
                yield node.lineno, tuple(module.split(".")), ()


def hidden_modules(root: Path) -> set[str]:
    """The names that `from relalg import ...` would resolve to an internal module."""
    modules = {path.stem for path in (root / "relalg").iterdir()} | set(LOWER_FLOORS)
    # An export may share its name with a module, as a function `kernel` in kernel.py does.
    exports = {
        name[0]
        for _, module, name in imports(root / "relalg" / "__init__.py", ("relalg",))
        if name and module != ("relalg",)
    }
    return modules - exports - set(PUBLIC_PACKAGES)


def is_public(module: Name, name: Name, importer: str, hidden: set[str]) -> bool:
    target = module + name
    if floor_of(target) == importer:
        return True
    if any(part.startswith("_") and not part.endswith("__") for part in target):
        return False
    if len(module) > 1:
        return floor_of(module) in PUBLIC_PACKAGES
    return floor_of(target) not in hidden


def broken_rule(importer: str, module: Name, name: Name, hidden: set[str]) -> str | None:
    """The rule that an import breaks, if any."""
    if not module:
        return "this relative import leaves the package"
    if module[0] in LOWER_FLOORS:
        return f"once installed it is called relalg.{module[0]}"
    if module[0] != "relalg":
        return None
    if importer in LOWER_FLOORS and floor_of(module + name) not in LOWER_FLOORS[importer]:
        return f"{importer} may import only {' and '.join(LOWER_FLOORS[importer])}"
    if importer in CLIENTS and not is_public(module, name, importer, hidden):
        return f"{importer} may import only the public API"
    return None


def import_faults(root: Path) -> Iterator[str]:
    hidden = hidden_modules(root)
    for path, package in sources(root):
        for line, module, name in imports(path, package):
            if rule := broken_rule(floor_of((*package, path.stem)), module, name, hidden):
                yield f"{path.relative_to(root)}:{line}: imports {'.'.join(module + name)}: {rule}"


def package_faults(root: Path) -> Iterator[str]:
    project = tomllib.loads((root / "pyproject.toml").read_text(encoding="utf-8"))
    listed = set(project["tool"]["setuptools"]["packages"])
    found = {".".join(package) for _, package in sources(root)}
    for package in sorted(found - listed):
        yield f"pyproject.toml: add {package} to tool.setuptools.packages, or wheels will lack it"
    for package in sorted(listed - found):
        yield f"pyproject.toml: tool.setuptools.packages lists {package}, which has no source"


def main() -> int:
    root = Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).resolve().parents[1]
    faults = [*import_faults(root), *package_faults(root)]
    print("\n".join(faults) or "The floors are in order.")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
