"""Rewrites expressions into calls on the runtime. `rewrite` does the statements."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from relalg.staging.capture import bindings
from relalg.staging.source import RUNTIME

FRAME = "__frame__"
TYPES = "__types__"  # the `TypeVariables` of the call
FUNCTION = "__function__"  # the function as the user wrote it
_N = TypeVar("_N", bound=ast.AST)
_Comprehension = ast.GeneratorExp | ast.ListComp | ast.SetComp | ast.DictComp
# A list given straight to one of these may have any length.
_FOLDS = ("sum", "min", "max", "any", "all", "len")


def load(name: str) -> ast.Name:
    return ast.Name(name, ast.Load())


def store(name: str) -> ast.Name:
    return ast.Name(name, ast.Store())


def invoke(owner: str, method: str, *args: ast.expr) -> ast.Call:
    return ast.Call(ast.Attribute(load(owner), method, ast.Load()), list(args), [])


def sequence(items: Iterable[ast.expr]) -> ast.Tuple:
    return ast.Tuple(list(items), ast.Load())


def strings(names: Iterable[str]) -> ast.Tuple:
    return sequence(map(ast.Constant, sorted(names)))


def signature(*names: str) -> ast.arguments:
    return ast.arguments([], [ast.arg(name) for name in names], None, [], [], None, [])


def thunk(body: ast.expr) -> ast.Lambda:
    return ast.Lambda(signature(), body)


def definition(name: str, arguments: ast.arguments, body: list[ast.stmt]) -> ast.FunctionDef:
    node = ast.parse(f"def {name}(): pass").body[0]  # its fields differ between Python versions
    assert isinstance(node, ast.FunctionDef)
    node.args, node.body = arguments, body
    return node


def at(source: ast.AST, node: _N) -> _N:
    """Put `node` at the start of `source`, which is where errors should point."""
    line, column = getattr(source, "lineno", 1), getattr(source, "col_offset", 0)
    vars(node).update(lineno=line, end_lineno=line, col_offset=column, end_col_offset=column)
    return node


class Expressions(ast.NodeTransformer):
    def __init__(
        self,
        tracked: set[str],
        receiver: str | None,
        hoist: Callable[[list[ast.stmt], ast.AST], str],
    ) -> None:
        self._tracked = tracked  # the names that the frame holds
        self._receiver = receiver  # the first parameter, for super()
        self._hoist = hoist  # defines a generator function of `__items__`, and names it

    def __call__(self, node: ast.expr) -> ast.expr:
        """An expression whose value Python itself may look into."""
        if isinstance(node, ast.Starred):
            node.value = at(node, invoke(RUNTIME, "unpacked", self(node.value)))
            return node
        if isinstance(node, ast.Constant):
            return node
        return at(node, invoke(RUNTIME, "escaped", self.passed(node)))

    def passed(self, node: ast.expr) -> ast.expr:
        """An expression whose value is only stored, or given to code that reports its reads."""
        result: ast.expr = self.visit(node)
        return result if result is node else at(node, result)

    def test(self, node: ast.expr) -> ast.expr:
        """An expression of which only the truth matters."""
        if bindings.rebound([node]) & self._tracked and (deciding := self._deciding(node)):
            return at(node, deciding)
        if isinstance(node, ast.BoolOp):
            return at(node, self._short_circuit(node, self.test))
        return at(node, invoke(RUNTIME, "truth", self.passed(node)))

    def _deciding(self, node: ast.expr) -> ast.expr | None:
        """A compound test with `:=` in it, as choices that keep track of what each has assigned."""
        names = self._assigned([node])
        arms: tuple[ast.expr, ast.expr]
        match node:
            case ast.UnaryOp(ast.Not(), operand):
                return invoke(RUNTIME, "opposite", self.test(operand))
            case ast.BoolOp(op, [test, *others]):
                rest = at(node, ast.BoolOp(op, others)) if others[1:] else others[0]
                stopped = at(node, ast.Constant(isinstance(op, ast.Or)))
                arms = (stopped, rest) if isinstance(op, ast.Or) else (rest, stopped)
            case ast.IfExp(test, body, orelse):
                arms = body, orelse
            case ast.Compare(ops=[_, _, *_]):
                return self._chain("chained_test", node)
            case _:
                return None
        return invoke(FRAME, "decide", names, self.test(test), *(thunk(self.test(a)) for a in arms))

    def generic_visit(self, node: ast.AST) -> ast.AST:
        for name, child in ast.iter_fields(node):
            if isinstance(child, ast.expr):
                setattr(node, name, self(child))
            elif isinstance(child, list):
                setattr(node, name, [self(c) if isinstance(c, ast.expr) else c for c in child])
        return node

    def _assigned(self, nodes: Iterable[ast.AST]) -> ast.expr:
        return strings(bindings.rebound(nodes) & self._tracked)

    def _short_circuit(self, node: ast.BoolOp, each: Callable[[ast.expr], ast.expr]) -> ast.expr:
        names, method = self._assigned(node.values), type(node.op).__name__.lower() + "_"
        return invoke(FRAME, method, names, *(thunk(each(value)) for value in node.values))

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        return self._short_circuit(node, self.passed)

    def visit_IfExp(self, node: ast.IfExp) -> ast.expr:
        names = self._assigned([node])
        arms = thunk(self.passed(node.body)), thunk(self.passed(node.orelse))
        return invoke(FRAME, "choose", names, self.test(node.test), *arms)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.expr:
        if isinstance(node.op, ast.Not):
            return invoke(RUNTIME, "negate", self.test(node.operand))
        return invoke(
            RUNTIME, "unary", ast.Constant(type(node.op).__name__), self.passed(node.operand)
        )

    def visit_BinOp(self, node: ast.BinOp) -> ast.expr:
        name = ast.Constant(type(node.op).__name__)
        return invoke(RUNTIME, "binary", name, self.passed(node.left), self.passed(node.right))

    def visit_Compare(self, node: ast.Compare) -> ast.expr:
        if node.ops[1:]:
            return self._chain("chain", node)
        name = ast.Constant(type(node.ops[0]).__name__)
        return invoke(
            RUNTIME, "compare", name, self.passed(node.left), self.passed(node.comparators[0])
        )

    def _chain(self, function: str, node: ast.Compare) -> ast.expr:
        names = self._assigned(node.comparators)
        ops = sequence(ast.Constant(type(op).__name__) for op in node.ops)
        rest = (thunk(self.passed(value)) for value in node.comparators)
        return invoke(RUNTIME, function, load(FRAME), names, ops, self.passed(node.left), *rest)

    def visit_NamedExpr(self, node: ast.NamedExpr) -> ast.expr:
        if node.target.id not in self._tracked:
            node.value = self.passed(node.value)
            return node
        return invoke(FRAME, "bind", ast.Constant(node.target.id), self.passed(node.value))

    def visit_Name(self, node: ast.Name | ast.Attribute) -> ast.expr:
        """A name from outside the function, as `T` or `module.T`, may be a type variable's."""
        root = node.value if isinstance(node, ast.Attribute) else node
        while isinstance(root, ast.Attribute):
            root = root.value
        is_outer = isinstance(root, ast.Name) and root.id not in self._tracked
        return invoke(TYPES, "value", self._unbound(node)) if is_outer else self._unbound(node)

    visit_Attribute = visit_Name  # noqa: N815

    def _unbound(self, node: ast.expr) -> ast.expr:
        """An expression in which a type variable, alone or in a tuple, stands for itself."""
        if isinstance(node, ast.Attribute):
            owner = self._unbound(node.value)
            return at(node, invoke(RUNTIME, "attribute", owner, ast.Constant(node.attr)))
        if isinstance(node, ast.Tuple):
            return at(node, sequence(map(self._unbound, node.elts)))
        return node if isinstance(node, ast.Name) else self.passed(node)

    def visit_Subscript(self, node: ast.Subscript) -> ast.expr:
        return invoke(TYPES, "item", self._unbound(node.value), self._unbound(node.slice))

    def visit_Starred(self, node: ast.Starred) -> ast.expr:
        node.value = at(node, invoke(RUNTIME, "unpacked", self.passed(node.value)))
        return node

    def visit_Slice(self, node: ast.Slice) -> ast.expr:
        parts = (node.lower, node.upper, node.step)
        return invoke(
            RUNTIME, "slice", *(self.passed(p) if p else ast.Constant(None) for p in parts)
        )

    def visit_Call(self, node: ast.Call) -> ast.expr:
        name = node.func.id if isinstance(node.func, ast.Name) else None
        if name == "super" and not node.args and self._receiver:
            return ast.Call(node.func, [load("__class__"), load(self._receiver)], [])
        if isinstance(node.func, ast.Subscript):
            parts = self._unbound(node.func.value), self._unbound(node.func.slice)
            function = at(node, invoke(TYPES, "subscripted", *parts))
        else:
            function = at(node, invoke(RUNTIME, "callee", self.passed(node.func)))
        args: list[ast.expr] = []
        for i, arg in enumerate(node.args):
            if not i and isinstance(arg, ast.ListComp) and name and name in _FOLDS:
                items = self._generator(arg, arg.elt)
                args.append(at(arg, invoke(RUNTIME, "listed", load(name), items)))
            elif not i and isinstance(arg, ast.GeneratorExp) and name == "next":
                args.append(at(arg, invoke(RUNTIME, "once", load(name), self.passed(arg))))
            else:
                args.append(self.passed(arg))
        keywords = [at(k, ast.keyword(k.arg, self._entry(k.arg, k.value))) for k in node.keywords]
        return ast.Call(function, args, keywords)

    def _entry(self, key: object, value: ast.expr) -> ast.expr:
        """The value in a dict or a call. With no key, it is a mapping that follows `**`."""
        entry = self.passed(value)
        return entry if key is not None else at(value, invoke(RUNTIME, "keywords", entry))

    def visit_Lambda(self, node: ast.Lambda) -> ast.expr:
        self.defaults(node.args)
        return invoke(TYPES, "encloses", node)  # like any function, it is converted when called

    def defaults(self, arguments: ast.arguments) -> None:
        arguments.defaults = [self.passed(value) for value in arguments.defaults]
        arguments.kw_defaults = [value and self.passed(value) for value in arguments.kw_defaults]

    def visit_JoinedStr(self, node: ast.JoinedStr) -> ast.expr:
        return invoke(RUNTIME, "concatenate", *map(self.passed, node.values))

    def visit_FormattedValue(self, node: ast.FormattedValue) -> ast.expr:
        spec = self.passed(node.format_spec) if node.format_spec else ast.Constant("")
        return invoke(RUNTIME, "formatted", self(node.value), ast.Constant(node.conversion), spec)

    def _made(self, node: ast.expr) -> ast.expr:
        return invoke(RUNTIME, "made", node)

    def visit_Tuple(self, node: ast.Tuple | ast.List) -> ast.expr:
        node.elts = [self.passed(item) for item in node.elts]
        return node

    def visit_List(self, node: ast.List) -> ast.expr:
        return self._made(self.visit_Tuple(node))

    def visit_Dict(self, node: ast.Dict) -> ast.expr:
        node.values = list(map(self._entry, node.keys, node.values))
        node.keys = [key and self(key) for key in node.keys]
        return self._made(node)

    def visit_Set(self, node: ast.Set) -> ast.expr:
        self.generic_visit(node)
        return self._made(node)

    def _generator(self, node: _Comprehension, element: ast.expr) -> ast.expr:
        clauses: Sequence[ast.comprehension] = node.generators
        body: ast.stmt = at(element, ast.Expr(at(element, ast.Yield(element))))
        for i, clause in reversed(list(enumerate(clauses))):
            for condition in reversed(clause.ifs):
                body = at(condition, ast.If(condition, [body], []))
            items = clause.iter if i else at(node, load("__items__"))
            body = at(node, ast.For(clause.target, items, [body], []))
        function = load(self._hoist([body], node))
        return self._made(ast.Call(function, [self.passed(clauses[0].iter)], []))

    def visit_GeneratorExp(self, node: ast.GeneratorExp) -> ast.expr:
        return self._generator(node, node.elt)

    def visit_ListComp(self, node: ast.ListComp) -> ast.expr:
        return self._made(invoke(RUNTIME, "list", self._generator(node, node.elt)))

    def visit_SetComp(self, node: ast.SetComp) -> ast.expr:
        items = invoke(RUNTIME, "list", self._generator(node, node.elt))
        return self._made(invoke(RUNTIME, "set", invoke(RUNTIME, "escaped", items)))

    def visit_DictComp(self, node: ast.DictComp) -> ast.expr:
        pair = at(node, sequence([node.key, node.value]))
        return self._made(invoke(RUNTIME, "dict", self._generator(node, pair)))
