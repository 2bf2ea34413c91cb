"""What `relalg check` learns from a module's text: the classes and kernels inside its functions,
and the calls whose arguments are known without running anything."""

from __future__ import annotations
import __future__

import ast
import contextlib
import inspect
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from relalg.cli.importing import Module
from relalg.cli.sources import parsed
from relalg.joins.join import join
from relalg.kernels.kernel import kernel
from relalg.kernels.sweep import sweep
from relalg.staging.errors import SchemaError
from relalg.typed.records import Struct
from relalg.typed.relations import Relation

KINDS = ("kernel", "sweep", "join", "operation", "viewdef", "invariant")
UNKNOWN = object()
_Function = ast.FunctionDef | ast.AsyncFunctionDef
_DECLARATIONS = ast.AnnAssign | ast.Assign | ast.FunctionDef | ast.Pass
# A statement that needs the function's arguments or variables fails, and is left out.
_GUARD = "try:\n pass\nexcept __error__ as __caught__:\n __errors__.append(__caught__)"


class Call(NamedTuple):
    """A call of something known. An argument that only running could tell is `UNKNOWN`."""

    node: ast.Call
    callee: Any
    args: list[Any]
    kwargs: dict[str, Any]


class Outline:
    """A module's syntax, beside the values that its import gave its names."""

    def __init__(self, module: Module) -> None:
        self.module, self.tree = module, parsed(module.file)
        counts = Counter(_bound_names(self.tree.body))
        changed = {x for n in ast.walk(self.tree) if isinstance(n, ast.Global) for x in n.names}
        steady = (name for name in module.names if counts[name] <= 1 and name not in changed)
        self._names = {name: module.names[name] for name in steady}
        # Code that expects an error, as a test may, holds its mistakes on purpose.
        self._functions = {f: dict[str, Any]() for f in _outermost(self.tree) if not _catches(f)}

    def decorated(
        self, node: ast.AST | None = None, owner: str | None = None
    ) -> Iterator[tuple[int, str, str, str | None]]:
        """Each function under a decorator of ours: its line, name, kind and enclosing function."""
        node = node or self.tree
        if isinstance(node, _Function):
            for home, _, kind in (ast.unparse(d).rpartition(".") for d in node.decorator_list):
                is_ours = home in ("", "relalg") or self._names.get(home) is sys.modules["relalg"]
                if kind in KINDS and is_ours:  # and not, say, Taichi's `ti.kernel`
                    yield node.decorator_list[0].lineno, node.name, kind, owner
            owner = node.name
        for child in ast.iter_child_nodes(node):
            yield from self.decorated(child, owner)

    def declare_locals(self, made_at: Iterable[int]) -> list[SchemaError]:
        """Run the declarations in each function, and nothing else of it. Return their errors.

        A function that made something during the import, at a line of `made_at`, is left alone.
        """
        errors, lines = list[Exception](), set(made_at)
        for function, names in self._functions.items():
            if lines.isdisjoint(range(function.lineno, (function.end_lineno or 0) + 1)):
                names |= self._declared(function, errors)
        return [error for error in errors if isinstance(error, SchemaError)]

    def calls(self) -> Iterator[Call]:
        top = [x for x in self.tree.body if not isinstance(x, _Function | ast.ClassDef)]
        places: list[tuple[ast.AST, Mapping[str, Any]]] = [(x, {}) for x in top if not _catches(x)]
        for place, declared in [*places, *self._functions.items()]:
            inner = [x for x in ast.walk(place) if isinstance(x, _Function | ast.Lambda)]
            hidden = {name for function in inner for name in _locals_of(function)}
            names = {k: v for k, v in self._names.items() if k not in hidden} | dict(declared)
            for node in (x for x in ast.walk(place) if isinstance(x, ast.Call)):
                is_plain = not any(isinstance(x, ast.Starred) for x in node.args)
                if is_plain and (callee := _value(node.func, names)) is not UNKNOWN:
                    kwargs = {x.arg: _value(x.value, names) for x in node.keywords if x.arg}
                    yield Call(node, callee, [_value(x, names) for x in node.args], kwargs)

    def _declared(self, function: _Function, errors: list[Exception]) -> dict[str, Any]:
        """Make a function of just the declarations, in which all other locals stay unbound."""
        counts = Counter(_locals_of(function))
        names = {k: v for k, v in self._names.items() if k not in counts}
        kept = dict[str, ast.stmt]()
        for node in function.body:
            if isinstance(node, ast.ClassDef | ast.FunctionDef) and counts[node.name] == 1:
                if _is_declaration(node, names):
                    kept[node.name] = node
                if node.name in kept and isinstance(node, ast.ClassDef):
                    names[node.name] = Relation  # so that it may be a base of the next
        if not any(isinstance(x, ast.ClassDef) or vars(x)["decorator_list"] for x in kept.values()):
            return {}
        unbound = " = ".join(counts)
        outer: Any = ast.parse(f"def {function.name}():\n if 0: {unbound} = 0").body[0]
        for node in kept.values():
            guard: Any = ast.parse(_GUARD).body[0]
            guard.body = [node]
            outer.body.append(guard)
        outer.body += ast.parse("return __locals__()").body
        is_postponed = self.module.names.get("annotations") is __future__.annotations
        flags = __future__.annotations.compiler_flag * is_postponed
        file = self.module.names.get("__file__") or str(self.module.file)
        whole = compile(ast.Module([outer], []), file, "exec", flags, dont_inherit=True)
        code = next(const for const in whole.co_consts if isinstance(const, CodeType))
        visible = {k: v for k, v in self.module.names.items() if k not in counts}
        visible |= {"__error__": Exception, "__errors__": errors, "__locals__": locals}
        return dict(FunctionType(code, visible)())


def _is_declaration(node: ast.ClassDef | ast.FunctionDef, names: Mapping[str, Any]) -> bool:
    """Whether a statement only defines a relation, a struct, a kernel, a join or a function.

    An operation is not one, since it is proved against definitions that would have to be made too.
    """
    decorators = [_value(each, names) for each in node.decorator_list]
    if isinstance(node, ast.FunctionDef):
        defaults = [*node.args.defaults, *filter(None, node.args.kw_defaults)]
        is_ours = all(x is kernel or x is sweep or x is join for x in decorators)
        return is_ours and not any(isinstance(x, ast.Call) for d in defaults for x in ast.walk(d))
    bases = [_value(x.value if isinstance(x, ast.Subscript) else x, names) for x in node.bases]
    statements = (x for x in node.body if not isinstance(getattr(x, "value", x), ast.Constant))
    return (
        not decorators
        and any(isinstance(base, type) and issubclass(base, Relation | Struct) for base in bases)
        and all(isinstance(statement, _DECLARATIONS) for statement in statements)
    )


def _value(node: ast.expr, names: Mapping[str, Any]) -> Any:
    """The value of a name, of a module's or a class's attribute, or of a tuple of those."""
    match node:
        case ast.Name(name):
            return names.get(name, UNKNOWN)
        case ast.Attribute(value, name) if isinstance(x := _value(value, names), ModuleType | type):
            with contextlib.suppress(AttributeError):
                return inspect.getattr_static(x, name)
        case ast.Tuple(items) | ast.List(items):
            return tuple(_value(item, names) for item in items)
    return UNKNOWN


def _outermost(node: ast.AST) -> Iterator[_Function]:
    for child in ast.iter_child_nodes(node):
        yield from [child] if isinstance(child, _Function) else _outermost(child)


def _catches(node: ast.AST) -> bool:
    """Whether code has an `except`, or a test's `raises`."""
    names = (getattr(x, "attr", None) or getattr(x, "id", "") for x in ast.walk(node))
    has_handler = any(isinstance(x, ast.ExceptHandler) for x in ast.walk(node))
    return has_handler or any("raises" in name.lower() for name in names)


def _locals_of(function: _Function | ast.Lambda) -> Iterator[str]:
    """A function's local names, each as often as it is bound."""
    yield from (node.arg for node in ast.walk(function.args) if isinstance(node, ast.arg))
    yield from _bound_names(function.body if isinstance(function.body, list) else [function.body])


def _bound_names(nodes: Iterable[ast.AST]) -> Iterator[str]:
    for node in nodes:
        match node:
            case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.ClassDef(name):
                yield name
                continue
            case ast.Name(name, ast.Store()) | ast.MatchAs(name=str(name)):
                yield name
            case ast.alias(name, other) if name != "*":
                yield other or name.partition(".")[0]
        yield from _bound_names(ast.iter_child_nodes(node))
