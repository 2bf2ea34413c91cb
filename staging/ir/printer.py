"""Prints a program as text, for people and tests."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from relalg.staging import ir
from relalg.staging.ir.shaders import Shader

_COMMON = {field.name for field in dataclasses.fields(ir.Value)}


def show(program: ir.Program | Shader) -> str:
    names: dict[object, str] = {}

    def name(thing: object) -> str:
        if isinstance(thing, ir.Const):
            return str(thing.value)
        if isinstance(thing, ir.Value | ir.Variable | ir.LocalArray | ir.Label):
            prefix = "%" if isinstance(thing, ir.Value) else type(thing).__name__.lower()
            return names.setdefault(thing, f"{prefix}{len(names)}")
        return thing.__name__ if isinstance(thing, type) else str(thing)

    def lines(block: ir.Block, indent: str) -> Iterator[str]:
        for node in block:
            result = f"{name(node)}: {node.type} = " if isinstance(node, ir.Value) else ""
            details = [
                getattr(node, field.name)
                for field in dataclasses.fields(node)
                if field.name not in _COMMON
            ]
            if isinstance(node, ir.Spread):
                details = [node.number, *(x for pair in (*node.sums, *node.argmins) for x in pair)]
            words = [name(part) for part in (*details, *node.args) if part not in (None, ())]
            kind = (
                []
                if isinstance(node, ir.Op)
                else [type(node).__name__.removesuffix("Field").lower()]
            )
            yield indent + result + " ".join(kind + words)
            for i, inner in enumerate(node.blocks):
                if i and inner:
                    yield indent + "else"
                yield from lines(inner, indent + "  ")

    if isinstance(program, Shader):
        bound = program.thread, *program.uniforms
    else:
        bound = program.row, *program.parameters
    inputs = ", ".join(f"{name(v)}: {v.type}" for v in bound)
    return "\n".join([f"{program.name}({inputs})", *lines(program.body, "  ")])
