"""Rewrites a function's statements into calls on its `Frame`.

Every body stays where it is, so line numbers, closures and generators keep working:

    if a:                b = frame.branch(names)
        x = 1            if b.test(a): x = 1
    else:          ->    if b.rest(): frame.leave(0)
        return 0         b.close()
    ...                  if frame.alive: ...

On a symbolic test both bodies run, each in its own IR block. A jump raises nothing: it marks the
path as ended, and the statements after it are skipped.
"""

from __future__ import annotations

import ast
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from relalg.staging.capture import bindings, patterns
from relalg.staging.capture.expressions import (
    FRAME,
    FUNCTION,
    TYPES,
    Expressions,
    at,
    definition,
    invoke,
    load,
    sequence,
    store,
    strings,
    thunk,
)
from relalg.staging.capture.expressions import signature as plain_signature
from relalg.staging.source import RUNTIME


def _let(name: str, value: ast.expr) -> ast.stmt:
    return ast.Assign([store(name)], value)


def _do(owner: str, method: str, *args: ast.expr) -> ast.stmt:
    return ast.Expr(invoke(owner, method, *args))


def _if_alive(body: list[ast.stmt]) -> list[ast.stmt]:
    return [ast.If(ast.Attribute(load(FRAME), "alive", ast.Load()), body, [])] if body else []


def _unrewritten(nodes: Iterable[ast.AST]) -> list[ast.stmt]:
    """Let the values of the names in some code escape, since Python runs it as it stands."""
    found = (inner for node in nodes for inner in ast.walk(node))
    names = sorted({x.id for x in found if isinstance(x, ast.Name) and isinstance(x.ctx, ast.Load)})
    return [_do(RUNTIME, "names_escape", thunk(sequence(map(load, names))))] if names else []


def _mentions(nodes: Iterable[ast.AST]) -> Counter[str]:
    return Counter(x.id for node in nodes for x in ast.walk(node) if isinstance(x, ast.Name))


def rewrite(arguments: ast.arguments, body: list[ast.stmt]) -> list[ast.stmt]:
    """The new body of a function."""
    names = [parameter.arg for parameter in bindings.parameters(arguments)]
    given = ast.Dict([*map(ast.Constant, names)], [*map(load, names)])
    types = _let(TYPES, invoke(RUNTIME, "TypeVariables", load(FUNCTION), given))
    return [types, *_Function(arguments, body, itertools.count()).body]


class _Function:
    def __init__(self, arguments: ast.arguments, body: list[ast.stmt], numbers: Iterator[int]):
        parameters = [parameter.arg for parameter in bindings.parameters(arguments)]
        self._numbers = numbers
        self._globals = bindings.declared(body, ast.Global)
        self._nonlocals = bindings.declared(body, ast.Nonlocal)
        self._tracked = (bindings.rebound(body) | {*parameters} | self._nonlocals) - self._globals
        has_walrus = any(isinstance(node, ast.NamedExpr) for node in bindings.own_nodes(body))
        self._mentions = _mentions(body if has_walrus else ())
        self._is_method = parameters[:1] == ["self"]
        self._loops: list[str] = []
        self._hoisted: list[ast.stmt] = []
        self._value = Expressions(self._tracked, next(iter(parameters), None), self._hoist)
        exposed = bindings.assigned_by_closures(body) & self._tracked - self._nonlocals
        statements = self._block(body)

        names = sorted(self._tracked)
        head: list[ast.stmt] = [ast.Global(sorted(self._globals))] if self._globals else []
        if self._nonlocals:
            head.append(ast.Nonlocal(sorted(self._nonlocals)))
        if names:  # keeps each name local, though its only binding may have become a call
            never = ast.Assign([store(name) for name in names], ast.Constant(None))
            head.append(ast.If(ast.Constant(False), [never], []))
        cells = thunk(sequence(map(load, names)))
        frame = invoke(RUNTIME, "Frame", cells, strings(self._nonlocals), strings(exposed))
        head.append(_let(FRAME, frame))
        result = at(body[-1], ast.Return(invoke(FRAME, "result")))
        self.body = [*head, *self._hoisted, *statements, result]

    def _temporary(self) -> str:
        return f"__t{next(self._numbers)}__"

    def _hoist(self, body: list[ast.stmt], source: ast.AST) -> str:
        """Define a comprehension as a generator function."""
        inside = _mentions([source] if self._mentions else ())
        shared = [
            node.target.id
            for node in bindings.own_nodes(body)
            if isinstance(node, ast.NamedExpr)
            and self._mentions[node.target.id] > inside[node.target.id]
        ]
        if shared:
            body = [at(source, ast.Nonlocal(shared)), *body]
        name, arguments = self._temporary(), plain_signature("__items__")
        function = definition(name, arguments, _Function(arguments, body, self._numbers).body)
        self._hoisted.append(at(source, function))
        return name

    def _names(self, nodes: Sequence[ast.AST]) -> list[ast.expr]:
        """The names that some code rebinds, and those of which it only assigns parts."""
        whole = bindings.rebound(nodes) & self._tracked
        return [strings(whole), strings((bindings.partly_assigned(nodes) - whole) & self._tracked)]

    def _block(self, statements: Sequence[ast.stmt]) -> list[ast.stmt]:
        runs: list[list[ast.stmt]] = [[]]
        for statement in statements:
            ends = bindings.may_end_path(statement)
            runs[-1] += [at(statement, new) for new in self._statement(statement)]
            if ends:
                runs.append([])
        guarded = [at(run[0], guard) for run in runs[1:] for guard in _if_alive(run)]
        return runs[0] + guarded or [ast.Pass()]

    def _statement(self, node: ast.stmt) -> list[ast.stmt]:
        match node:
            case ast.Assign(targets=targets, value=value):
                name = self._temporary()
                assigned = [s for target in targets for s in self._assign(target, load(name))]
                return [_let(name, self._value.passed(value)), *assigned]
            case ast.AnnAssign():
                return self._statement(ast.Assign([node.target], node.value)) if node.value else []
            case ast.AugAssign():
                return self._augment(node)
            case ast.Expr(value=value) if bindings.is_abort(node):
                return [ast.Expr(self._value.passed(value)), _do(FRAME, "stopped")]
            case ast.Expr(value=ast.Yield(value=value)):
                item = self._value.passed(value) if value else ast.Constant(None)
                return [ast.Expr(ast.Yield(invoke(FRAME, "yielding", item))), _do(FRAME, "resumed")]
            case ast.Expr(value=ast.YieldFrom(value=value)):
                name = self._temporary()
                each = at(node, ast.Expr(ast.Yield(at(node, load(name)))))
                return self._for(at(node, ast.For(store(name), value, [each], [])))
            case ast.If():
                return self._if(node)
            case ast.For():
                return self._for(node)
            case ast.While():
                return self._while(node)
            case ast.Break() | ast.Continue():
                return [_do(self._loops[-1], type(node).__name__.lower() + "_")]
            case ast.Return(value=value):
                return [
                    _do(FRAME, "leave", self._value.passed(value) if value else ast.Constant(None))
                ]
            case ast.Assert(test=test, msg=message):
                text = thunk(self._value(message) if message else ast.Constant(None))
                return [_do(FRAME, "check", self._value.test(test), text)]
            case ast.With():
                return self._with(node)
            case ast.Try() | ast.TryStar():
                return self._try(node)
            case ast.Match(subject=subject, cases=cases):
                name = self._temporary()
                if chain := patterns.as_if(cases, name):
                    return [_let(name, self._value.passed(subject)), *self._if(chain)]
                strict = ast.Constant(patterns.tests_identity(cases))
                node.subject = at(node, invoke(RUNTIME, "subject", self._value(subject), strict))
                for case in cases:
                    case.guard = case.guard and self._value(case.guard)
                    case.body = self._block(case.body)
                return [*_unrewritten(case.pattern for case in cases), node]
            case ast.Delete(targets=targets):
                for target in targets:
                    if isinstance(target, ast.Attribute | ast.Subscript):
                        target.value = invoke(RUNTIME, "changing", self._value.passed(target.value))
            case ast.Raise(exc=ast.expr() as error):
                name = self._temporary()
                node.exc, node.cause = load(name), node.cause and self._value(node.cause)
                raises = ast.If(invoke(FRAME, "raises", load(name)), [node], [])
                return [_let(name, self._value(error)), raises]
            case ast.FunctionDef():
                self._value.defaults(node.args)
                escaping = _unrewritten(node.decorator_list)
                node.decorator_list.append(ast.Attribute(load(TYPES), "encloses", ast.Load()))
                return [*escaping, node]
            case ast.Global() | ast.Nonlocal():
                return []
            case ast.Expr(value=value):
                node.value = self._value.passed(value)
            case _:
                return [*_unrewritten([node]), node]
        return [node]

    def _bind(self, name: str, value: ast.expr) -> list[ast.stmt]:
        if name in self._globals or name in self._nonlocals:
            return [_do(FRAME, "rebinding", ast.Constant(name)), _let(name, value)]
        return [_let(name, value)]

    def _place(self, target: ast.expr) -> tuple[ast.expr, str | None]:
        """The `AssignmentTarget` for `a.b[c]`, and the local name that a changed value goes back
        to.
        """
        steps: list[ast.expr] = []
        while isinstance(target, ast.Attribute | ast.Subscript):
            if isinstance(target, ast.Attribute):
                steps.append(sequence([ast.Constant("."), ast.Constant(target.attr)]))
            else:
                steps.append(sequence([ast.Constant("["), self._value.passed(target.slice)]))
            target = target.value
        name = target.id if isinstance(target, ast.Name) else None
        is_own = name in self._tracked and name not in self._nonlocals
        if not is_own or (name == "self" and self._is_method):
            name = None
        rebinds = ast.Constant(name is not None)
        return invoke(
            RUNTIME, "AssignmentTarget", self._value.passed(target), rebinds, *reversed(steps)
        ), name

    def _assign(self, target: ast.expr, value: ast.expr) -> list[ast.stmt]:
        if isinstance(target, ast.Name):
            return self._bind(target.id, value)
        if isinstance(target, ast.Tuple | ast.List):
            parts: list[ast.expr] = []
            rest: list[ast.stmt] = []
            for part in target.elts:
                name = self._temporary()
                if isinstance(part, ast.Starred):
                    parts.append(ast.Starred(store(name), ast.Store()))
                    rest += self._assign(part.value, invoke(RUNTIME, "made", load(name)))
                else:
                    parts.append(store(name))
                    rest += self._assign(part, load(name))
            items = invoke(RUNTIME, "unpacked", value)
            return [ast.Assign([ast.Tuple(parts, ast.Store())], items), *rest]
        place, root = self._place(target)
        assigned = ast.Call(ast.Attribute(place, "assign", ast.Load()), [value], [])
        return [_let(root, assigned) if root else ast.Expr(assigned)]

    def _augment(self, node: ast.AugAssign) -> list[ast.stmt]:
        op = ast.Constant(type(node.op).__name__)
        if isinstance(node.target, ast.Name):
            name = node.target.id
            return self._bind(
                name, invoke(RUNTIME, "inplace", op, load(name), self._value.passed(node.value))
            )
        (place, root), name = self._place(node.target), self._temporary()
        updated = invoke(name, "update", op, invoke(name, "read"), self._value.passed(node.value))
        return [_let(name, place), _let(root, updated) if root else ast.Expr(updated)]

    def _if(self, node: ast.If) -> list[ast.stmt]:
        name = self._temporary()
        result = [_let(name, invoke(FRAME, "branch", *self._names([node])))]
        while True:  # an elif chain stays flat, however long it is
            test: ast.expr = at(node, invoke(name, "test", self._value.test(node.test)))
            if len(result) > 1:
                test = ast.BoolOp(ast.And(), [invoke(name, "rest"), test])
            result.append(ast.If(test, self._block(node.body), []))
            if len(node.orelse) != 1 or not isinstance(node.orelse[0], ast.If):
                break
            node = node.orelse[0]
        if node.orelse:
            result.append(ast.If(invoke(name, "rest"), self._block(node.orelse), []))
        return [*result, _do(name, "close")]

    def _loop_body(self, name: str, body: list[ast.stmt]) -> list[ast.stmt]:
        self._loops.append(name)
        block = self._block(body)
        self._loops.pop()
        return block

    def _loop_end(self, name: str, orelse: list[ast.stmt]) -> list[ast.stmt]:
        return [*_if_alive(self._block(orelse) if orelse else []), _do(name, "close")]

    def _for(self, node: ast.For) -> list[ast.stmt]:
        name, item, items = self._temporary(), self._temporary(), self._temporary()
        names = self._names([node])
        start = _let(items, self._value.passed(node.iter))
        body = [*self._assign(node.target, load(item)), *self._loop_body(name, node.body)]
        return [
            start,
            _let(name, invoke(RUNTIME, "LoopStatement", load(FRAME), *names)),
            ast.For(store(item), invoke(name, "over", load(items)), body, []),
            *self._loop_end(name, node.orelse),
        ]

    def _while(self, node: ast.While) -> list[ast.stmt]:
        name, names = self._temporary(), self._names([node])
        turns = invoke(name, "until", thunk(self._value.test(node.test)))
        return [
            _let(name, invoke(RUNTIME, "LoopStatement", load(FRAME), *names)),
            ast.For(store(self._temporary()), turns, self._loop_body(name, node.body), []),
            *self._loop_end(name, node.orelse),
        ]

    def _with(self, node: ast.With) -> list[ast.stmt]:
        first, *others = node.items
        inner = [at(node, ast.With(others, node.body))] if others else node.body
        name, entered, names = self._temporary(), self._temporary(), self._names(inner)
        body = [_do(name, "entered", *names)]
        if first.optional_vars:
            body += self._assign(first.optional_vars, load(entered))
        watched = ast.With([ast.withitem(load(name))], [*body, *self._block(inner)])
        manager = invoke(name, "managed", self._value.passed(first.context_expr))
        return [
            _let(name, invoke(RUNTIME, "Region", load(FRAME))),
            ast.With([ast.withitem(manager, store(entered))], [watched]),
            _do(name, "exited"),
        ]

    def _try(self, node: ast.Try | ast.TryStar) -> list[ast.stmt]:
        name = self._temporary()
        node.body = self._block(node.body)
        if node.handlers:
            kinds = [handler.type or load("BaseException") for handler in node.handlers]
            catching = invoke(name, "catching", thunk(sequence(kinds)))
            node.body = [ast.With([ast.withitem(catching)], node.body)]
        for handler in node.handlers:
            handler.body = [_do(name, "caught"), *self._block(handler.body)]
        node.orelse = _if_alive(self._block(node.orelse) if node.orelse else [])
        if node.finalbody:
            cleanup = self._block(node.finalbody)
            node.finalbody = [_do(name, "finalising"), *cleanup, _do(name, "finalised")]
        return [_let(name, invoke(RUNTIME, "Region", load(FRAME))), node]
