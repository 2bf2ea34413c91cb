"""Lets the library write its own IR into a kernel that is being traced, as a search does."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TypeVar, cast

from typing_extensions import override

from relalg.staging import ir
from relalg.staging.ir.builder import Builder
from relalg.staging.tracing.trace import Draft, Trace

_N = TypeVar("_N", bound=ir.Node)


class TraceBuilder(Builder):
    """A `Builder` whose blocks are the trace's, so that the user's code may be staged in them.

    It has no item and no parameters. Make one for each use, since it shares equal operations.
    """

    def __init__(self, trace: Trace) -> None:
        super().__init__()
        self._trace = trace

    @override
    def emit(self, node: _N) -> _N:
        heads: Iterator[object] = (next(iter(block), None) for block in node.blocks)
        drafts = (head if isinstance(head, Draft) else Draft() for head in heads)
        return self._trace.emit(node, *drafts)

    @override
    @contextlib.contextmanager
    def block(self) -> Iterator[list[ir.Node]]:
        self._trace.open(repeats=True)
        with super().block() as nodes:
            yield nodes
        # The draft stands for the block's nodes, to which a merge point may still add.
        nodes.append(cast("ir.Node", self._trace.close()))
        self._trace.alive = True  # the user's code may have jumped, but the block may not run
