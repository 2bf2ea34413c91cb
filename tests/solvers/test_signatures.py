"""Checkers can see through the solvers only as far as their annotations have no `Any`."""

import ast
import inspect
import typing
from pathlib import Path

import pytest

from relalg import solvers


def parts(annotation):
    """An annotation, and all within it: its arguments and bounds."""
    yield annotation
    inner = annotation if isinstance(annotation, list) else typing.get_args(annotation)
    if isinstance(annotation, typing.TypeVar):
        inner = [annotation.__bound__]
    for part in inner:
        yield from parts(part)


@pytest.mark.parametrize(
    "function", [solvers.jacobi, solvers.conjugate_gradients, solvers.Solver.__init__]
)
def test_no_public_signature_has_any(function):
    hints = typing.get_type_hints(function)
    assert set(hints) == {*inspect.signature(function).parameters, "return"} - {"self"}
    for part in parts(list(hints.values())):
        assert part not in (typing.Any, ...)
        assert not (
            isinstance(part, type) and getattr(part, "__parameters__", ())
        )  # a bare generic


def test_no_kernel_or_protocol_has_any():
    found = [
        node
        for path in Path(solvers.__file__).parent.glob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.FunctionDef | ast.ClassDef)
        and any(
            ast.unparse(x).startswith(("kernel", "Protocol"))
            for x in [*node.decorator_list, *getattr(node, "bases", ())]
        )
    ]
    assert len(found) > 10
    assert [node.name for node in found if "Any" in ast.unparse(node)] == []
