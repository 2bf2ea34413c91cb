"""Turns a `match` on constants into an `if`, which can then depend on the row."""

from __future__ import annotations

import ast
from collections.abc import Sequence

from relalg.staging.capture.expressions import at, load, store


def as_if(cases: Sequence[ast.match_case], subject: str) -> ast.If | None:
    """The chain of tests on the name `subject`, or None if a pattern takes its value apart."""
    chain: ast.If | None = None
    for case in reversed(cases):
        test = _test(case.pattern, subject)
        if test is None:
            return None
        if case.guard is not None:
            test = at(case.pattern, ast.BoolOp(ast.And(), [test, case.guard]))
        chain = at(case.pattern, ast.If(test, case.body, [chain] if chain else []))
    return chain


def _test(pattern: ast.pattern, subject: str) -> ast.expr | None:
    test: ast.expr
    match pattern:
        case ast.MatchValue(value=value):
            test = ast.Compare(load(subject), [ast.Eq()], [value])
        case ast.MatchSingleton(value=constant):
            test = ast.Compare(load(subject), [ast.Is()], [ast.Constant(constant)])
        case ast.MatchAs(pattern=None, name=None):
            test = ast.Constant(True)
        case ast.MatchAs(pattern=None, name=str(name)):
            # A tuple of one item is true, whatever the item.
            test = ast.Tuple([at(pattern, ast.NamedExpr(store(name), load(subject)))], ast.Load())
        case ast.MatchOr(patterns=choices):
            tests = [found for choice in choices if (found := _test(choice, subject))]
            if len(tests) != len(choices):
                return None
            test = ast.BoolOp(ast.Or(), tests)
        case _:
            return None
    return at(pattern, test)


def tests_identity(cases: Sequence[ast.match_case]) -> bool:
    """Whether a pattern uses `is` or a built-in type, which Python tests behind our back."""
    return any(
        isinstance(node, ast.MatchSingleton)
        or (isinstance(node, ast.Name) and node.id in ("bool", "int", "float"))
        for case in cases
        for node in ast.walk(case.pattern)
    )
