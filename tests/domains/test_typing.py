"""The domains' signatures need no `Any`, and checkers find mistakes in their kernels."""

import ast
import importlib
import inspect
import json
import pkgutil
import re
import shutil
import subprocess
import sys
import typing
from pathlib import Path

import pytest
from numpy.typing import ArrayLike

import relalg
from relalg import domains

PACKAGE = Path(relalg.__file__).parent
MODULES = [domains] + [
    importlib.import_module(f"{domains.__name__}.{each.name}")
    for each in pkgutil.iter_modules(domains.__path__)
    if not each.name.startswith("_")
]
EXCEPTIONS = {
    "add_tables",  # one mapping holds fields of all tables and types
    "numeric_fields",  # one dict holds arrays of all dtypes
    "default of _Fs",  # `TriMesh[V, E, T]` also stands for a mesh that has faces
    "default of _F",  # and `Group[V, T]` for one of its groups
}


def mentions(label, thing, names, seen):
    """Yield a label for each way in which an annotation reaches `Any`."""
    if isinstance(thing, typing.ForwardRef):
        thing = thing.__forward_arg__
    if isinstance(thing, str):
        for node in ast.walk(ast.parse(thing)):
            if isinstance(node, ast.Name) and node.id in names:
                yield from mentions(label, names[node.id], names, seen)
    elif thing is typing.Any:
        yield label
    elif isinstance(thing, typing.TypeVar):
        if thing not in seen and thing.__module__.startswith(domains.__name__):
            seen.add(thing)
            home, name = vars(sys.modules[thing.__module__]), thing.__name__
            yield from mentions(f"bound of {name}", thing.__bound__, home, seen)
            yield from mentions(f"default of {name}", getattr(thing, "__default__", 0), home, seen)
    elif typing.get_origin(thing) is not typing.Literal:
        for part in typing.get_args(thing):
            if part not in typing.get_args(ArrayLike):  # NumPy's own business
                yield from mentions(label, part, names, seen)


def signatures(node, prefix=""):
    """The public annotations of a function or a class, and those of an overloaded one's stubs."""
    if isinstance(node, ast.ClassDef):
        yield from ((node.name, base) for base in node.bases)
        for member in node.body:
            yield from signatures(member, f"{node.name}.")
    elif isinstance(node, ast.AnnAssign) and not node.target.id.startswith("_"):
        yield prefix + node.target.id, node.value if not prefix else node.annotation
    elif isinstance(node, ast.FunctionDef) and not re.match("_[^_]|__init_sub", node.name):
        parts = [x.annotation for x in ast.walk(node.args) if isinstance(x, ast.arg)]
        yield from ((prefix + node.name, x) for x in [*parts, node.returns] if x)


def definitions():
    """Each public name's definition, and those of its bases in the package, with their module."""
    for module in MODULES:
        for name in module.__all__:
            thing = getattr(module, name)
            owners = getattr(thing, "__mro__", [thing] if inspect.isfunction(thing) else [])
            ours = [(x.__module__, x.__name__) for x in owners if ".domains." in x.__module__]
            for home, defined in ours or [(module.__name__, name)]:
                body = ast.parse(inspect.getsource(sys.modules[home])).body
                found = [x for x in body if getattr(getattr(x, "target", x), "id", "") == defined]
                found += [x for x in body if getattr(x, "name", "") == defined]
                assert found, defined
                yield from ((x, vars(sys.modules[home])) for x in found[:-1] or found)


def test_no_public_signature_mentions_any():
    seen, found = set(), set()
    for node, names in definitions():
        for label, annotation in signatures(node):
            found |= {*mentions(label, ast.unparse(annotation), names, seen)}
    assert found == EXCEPTIONS


MISTAKES = [
    ("embedded", "v.tet.v[i].pos", "v.tet.pos"),
    ("particles", "p.cell = grid.cell_at(p.pos)", "p.cell = grid.dual_at(p.pos)"),
    ("grid", "self._step(dual, 2, self._schema[1],", "self._step(dual, 2, self._schema[0],"),
    ("_surgery", "len(a.tris & b.tris) == 1", "len(a.tris & b.edges) == 1"),
    ("_surgery", "is_border_edge(v, e.head)", "is_border_edge(v, e)"),
    ("_surgery", "(t.v[2] != other)", "(t.v[3] != other)"),
    ("_surgery", "t.v = a, d, c", "t.v = a, d"),
    ("_tri_tree", "0) if tri is None else _cut(", "0) if reach < 0 else _cut("),
    ("remesh", "for u in a.tris & b.tris:", "for u in a.edges & b.edges:"),
    ("_surgery", "e.tail, e.head = ends", "e.tail, e.head = t, ends[1]"),
]


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    """A copy of the package with the mistakes, and for each the lines that may report it."""
    folder, places = tmp_path_factory.mktemp("planted"), []
    shutil.copytree(PACKAGE, folder / "relalg", ignore=shutil.ignore_patterns("__pycache__"))
    for module, right, wrong in MISTAKES:
        path = folder / "relalg" / "domains" / f"{module}.py"
        text = path.read_text()
        assert text.count(right) == 1, right
        line = text[: text.index(right)].count("\n") + 1
        path.write_text(text.replace(right, wrong))
        is_loop = right.startswith("for ")  # whose row is first used on the next line
        places.append({(path.name, line), (path.name, line + is_loop)})
    return folder, places


def errors_of_mypy(run):
    output = run("mypy", "--strict", "--follow-imports=silent", "relalg/domains")
    return re.findall(r"^(\S+?):(\d+): error", output, re.MULTILINE)


def errors_of_pyright(run):
    output = run("pyright", "--outputjson", "--pythonpath", sys.executable, "relalg/domains")
    found = [x for x in json.loads(output)["generalDiagnostics"] if x["severity"] == "error"]
    return [(x["file"], x["range"]["start"]["line"] + 1) for x in found]


@pytest.mark.slow
@pytest.mark.parametrize("errors_of", [errors_of_mypy, errors_of_pyright])
def test_a_checker_finds_nine_of_ten_mistakes(planted, errors_of):
    folder, places = planted

    def run(*command):
        command = sys.executable, "-m", *command
        return subprocess.run(command, cwd=folder, capture_output=True, text=True).stdout

    found = {(Path(file).name, int(line)) for file, line in errors_of(run)}
    assert found <= set().union(*places)
    missed = [x for x, lines in zip(MISTAKES, places, strict=True) if not lines & found]
    assert len(missed) <= 1, missed
