"""Control flow in WGSL, which can break out of only the innermost loop or switch.

A jump that goes further puts its destination in the variable `skip`, which is otherwise zero.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

from relalg.staging import ir
from relalg.staging.errors import DeviceError

# naga refuses 127 levels. lavapipe ignores conditions past 80 with no word, and the functions that
# a body calls add levels of their own.
DEEPEST = 32


class Leaves(NamedTuple):
    """How to print what is not control flow."""

    statement: Callable[[ir.Node], str]
    name: Callable[[ir.Value], str]


def is_deep(body: ir.Block) -> bool:
    """Whether a body nests too deeply for drivers.

    They turn what follows a conditional `Leave` into a branch, so that counts as a level.
    """

    def measure(block: ir.Block, depth: int) -> set[ir.Label] | None:
        left: set[ir.Label] = set()
        for node in block:
            if depth > DEEPEST:
                return None
            inner = {node.label} if isinstance(node, ir.Leave) else set()
            for child in node.blocks:
                if (found := measure(child, depth + 1)) is None:
                    return None
                inner |= found
            if isinstance(node, ir.Scope):
                inner.discard(node.label)
            depth += bool(inner)
            left |= inner
        return left

    return measure(body, 0) is None


def _indented(lines: list[str]) -> list[str]:
    return ["    " + line for line in lines]


class Nested:
    """Prints blocks as blocks. A scope is a switch, which no driver counts as a loop."""

    def __init__(self, leaves: Leaves) -> None:
        self._leaves = leaves
        self._numbers: dict[ir.Label, int] = {}

    def lines(self, body: ir.Block) -> list[str]:
        return self._block(body, frozenset(), frozenset(), set())

    def _block(
        self,
        block: ir.Block,
        at_end: frozenset[ir.Label],
        at_break: frozenset[ir.Label],
        far: set[ir.Label],
    ) -> list[str]:
        """Reaching the end leaves the scopes `at_end`, and a break leaves those `at_break`.
        The labels of jumps that need more than a break are added to `far`.
        """
        lines: list[str] = []
        for node in block:
            after = at_end if node is block[-1] else frozenset()
            match node:
                case ir.Leave(label=label):
                    if label not in after | at_break:
                        far.add(label)
                        lines.append(f"skip = {self._number(label)}u;")
                    return lines if label in after else [*lines, "break;"]
                case ir.If():
                    then, other = (self._block(b, after, at_break, far) for b in node.blocks)
                    lines += [f"if {self._leaves.name(node.args[0])} {{", *_indented(then)]
                    lines += ["} else {", *_indented(other), "}"] if other else ["}"]
                case ir.Scope() | ir.Loop():
                    lines += self._breakable(node, after, at_break, far)
                case _:
                    lines.append(self._leaves.statement(node))
        return lines

    def _breakable(
        self,
        node: ir.Scope | ir.Loop,
        after: frozenset[ir.Label],
        at_break: frozenset[ir.Label],
        far: set[ir.Label],
    ) -> list[str]:
        passing: set[ir.Label] = set()
        if isinstance(node, ir.Loop):
            inner = self._block(node.blocks[0], frozenset(), after, passing)
            lines = ["loop {", *_indented(inner), "}"]
        else:
            ends = after | {node.label}
            inner = self._block(node.blocks[0], ends, ends, passing)
            lines = ["switch 0 { default {", *_indented(inner), "} }"]
        for label in sorted(passing & at_break, key=self._number):
            lines.append(f"if skip == {self._number(label)}u {{ skip = 0u; break; }}")
        if passing - at_break:
            lines.append("if skip != 0u { break; }")
            far |= passing - at_break
        return lines

    def _number(self, label: ir.Label) -> int:
        return self._numbers.setdefault(label, len(self._numbers) + 1)


def flat(body: ir.Block, leaves: Leaves, name: str) -> list[str]:
    """Print a body in which only loops nest.

    All else is in sequence, and runs only while `skip` is zero.

    Values outlive their braces, so the statements must assign variables.
    """
    lines: list[str] = []
    numbers: dict[ir.Label, int] = {}
    loops = 0

    def parts(node: ir.Node) -> Iterator[ir.Node | str]:
        nonlocal loops
        here = 2 * len(lines) + 1  # each construct that uses these two numbers first adds a line
        match node:
            case ir.If():
                yield f"if (skip == 0u) & !{leaves.name(node.args[0])} {{ skip = {here}u; }}"
                yield from node.blocks[0]
                yield f"skip = select(select(skip, 0u, skip == {here}u), {here + 1}u, skip == 0u);"
                yield from node.blocks[1]
                yield f"skip = select(skip, 0u, skip == {here + 1}u);"
            case ir.Scope():
                numbers[node.label] = here
                yield f"// scope {here}"
                yield from node.blocks[0]
                yield f"skip = select(skip, 0u, skip == {here}u);"
            case ir.Leave():
                yield f"skip = select(skip, {numbers[node.label]}u, skip == 0u);"
            case ir.Loop():
                loops += 1
                if loops > DEEPEST:
                    raise DeviceError(
                        f"{name} nests over {DEEPEST} loops, which is too deep for wgpu. "
                        "Merge some of them, or use another device."
                    )
                yield "loop { if skip != 0u { break; }"
                yield from node.blocks[0]
                yield "}"
                loops -= 1

    pending: list[Iterator[ir.Node | str]] = [itertools.chain(body, ["// the end"])]
    straight: list[str] = []
    while pending:
        part = next(pending[-1], None)
        if part is None:
            pending.pop()
        elif isinstance(part, str):
            lines += ["if skip == 0u {", *_indented(straight), "}", part] if straight else [part]
            straight = []
        elif part.blocks or isinstance(part, ir.Leave):
            pending.append(parts(part))
        else:
            straight.append(leaves.statement(part))
    return lines
