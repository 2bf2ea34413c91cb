"""Static analysis of the names and jumps in a function's syntax tree."""

from __future__ import annotations

import ast
from collections.abc import Iterable

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
# These bind no name and end no path. Nor does anything that is only loaded.
_PLAIN = (ast.BinOp, ast.UnaryOp, ast.BoolOp, ast.Compare, ast.Call, ast.Constant, ast.cmpop)
_KEPT = "own_nodes"  # an attribute of a statement


def own_nodes(roots: Iterable[ast.AST]) -> list[ast.AST]:
    """The nodes that run in this function, and not in one that it defines, but for plain ones.

    A statement keeps its list, since each statement around it asks again.
    """
    found: list[ast.AST] = []
    for root in roots:
        if not isinstance(root, ast.stmt):
            found += _own_nodes(root)
        elif _KEPT in vars(root):
            found += vars(root)[_KEPT]
        else:
            found += vars(root).setdefault(_KEPT, _own_nodes(root))
    return found


def _own_nodes(root: ast.AST) -> list[ast.AST]:
    found, pending = [], [root]
    while pending:
        node = pending.pop()
        if isinstance(node, ast.stmt) and node is not root and not _is_elif(node, root):
            found += own_nodes([node])
            continue
        if not (isinstance(node, _PLAIN) or isinstance(getattr(node, "ctx", None), ast.Load)):
            found.append(node)
        if isinstance(node, ast.comprehension):
            pending += [node.iter, *node.ifs]
        elif not isinstance(node, (*FUNCTIONS, ast.ClassDef, ast.Name, ast.Constant)):
            pending += children(node)
    return found


def _is_elif(node: ast.stmt, root: ast.AST) -> bool:
    """Such a chain is as deep as it is long, and nothing asks about its later links."""
    is_in_line = getattr(node, "col_offset", 0) == getattr(root, "col_offset", -1)
    return is_in_line and isinstance(node, ast.If) and isinstance(root, ast.If)


def children(node: ast.AST) -> list[ast.AST]:
    """Like `ast.iter_child_nodes`, but twice as quick. It may leave out operators and contexts."""
    found = []
    for name in node._fields:
        child = getattr(node, name, None)
        if type(child) is list:
            found += [each for each in child if isinstance(each, ast.AST)]
        elif isinstance(child, ast.AST) and child._fields:
            found.append(child)
    return found


def rebound(roots: Iterable[ast.AST]) -> set[str]:
    """The names that some code binds or deletes."""
    names: set[str | None] = set()
    for node in own_nodes(roots):
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            names.add(node.id)
        elif isinstance(node, (*_DEFINITIONS, ast.ExceptHandler, ast.MatchAs, ast.MatchStar)):
            names.add(node.name)
        elif isinstance(node, ast.MatchMapping):
            names.add(node.rest)
        elif isinstance(node, ast.alias):
            names.add(node.asname or node.name.partition(".")[0])
    return {name for name in names if name is not None}


def root_of(target: ast.expr) -> ast.expr:
    while isinstance(target, ast.Attribute | ast.Subscript):
        target = target.value
    return target


def partly_assigned(roots: Iterable[ast.AST]) -> set[str]:
    """The names `a` in assignments such as `a.x = ...` and `a[i] = ...`."""
    targets = (
        root_of(node)
        for node in own_nodes(roots)
        if isinstance(node, ast.Attribute | ast.Subscript) and isinstance(node.ctx, ast.Store)
    )
    return {root.id for root in targets if isinstance(root, ast.Name)}


def declared(roots: Iterable[ast.AST], kind: type[ast.Global | ast.Nonlocal]) -> set[str]:
    return {name for node in own_nodes(roots) if isinstance(node, kind) for name in node.names}


def assigned_by_closures(roots: Iterable[ast.AST]) -> set[str]:
    """The names that functions and comprehensions in some code may rebind for it."""
    names: set[str] = set()
    for node in own_nodes(roots):
        if isinstance(node, (*FUNCTIONS, ast.ClassDef)):
            names.update(*(n.names for n in ast.walk(node) if isinstance(n, ast.Nonlocal)))
        elif isinstance(node, ast.GeneratorExp | ast.ListComp | ast.SetComp | ast.DictComp):
            names.update(n.target.id for n in own_nodes([node]) if isinstance(n, ast.NamedExpr))
    return names


def parameters(arguments: ast.arguments) -> list[ast.arg]:
    starred = [a for a in (arguments.vararg, arguments.kwarg) if a is not None]
    return [*arguments.posonlyargs, *arguments.args, *arguments.kwonlyargs, *starred]


def is_abort(node: ast.AST) -> bool:
    match node:
        case ast.Expr(ast.Call(ast.Name("abort") | ast.Attribute(attr="abort"))):
            return True
    return False


def may_end_path(statement: ast.stmt) -> bool:
    """Whether no row may be left to run what follows. At a yield, the consumer may jump."""
    jumps = (ast.Return, ast.Break, ast.Continue, ast.Assert, ast.Raise, ast.Yield, ast.YieldFrom)
    return any(isinstance(node, jumps) or is_abort(node) for node in own_nodes([statement]))


def can_rewrite(body: list[ast.stmt]) -> bool:
    """Coroutines, and generators that are sent values, are left as they are."""
    nodes = own_nodes(body)
    plain = {id(node.value) for node in nodes if isinstance(node, ast.Expr)}
    return not any(
        isinstance(node, ast.Await | ast.AsyncFor | ast.AsyncWith)
        or (isinstance(node, ast.Yield | ast.YieldFrom) and id(node) not in plain)
        for node in nodes
    )


def mangle(node: ast.AST, owner: str) -> None:
    """Spell private names as the compiler does inside the class `owner`."""

    def spelled(name: str) -> str:
        private = name.startswith("__") and not name.endswith("__") and owner.strip("_")
        return f"_{owner.lstrip('_')}{name}" if private else name

    if isinstance(node, ast.Name):
        node.id = spelled(node.id)
    elif isinstance(node, ast.Attribute):
        node.attr = spelled(node.attr)
    elif isinstance(node, ast.arg):
        node.arg = spelled(node.arg)
    elif isinstance(node, ast.Global | ast.Nonlocal):
        node.names = [spelled(name) for name in node.names]
    for child in children(node):
        if not isinstance(child, ast.ClassDef):
            mangle(child, owner)
