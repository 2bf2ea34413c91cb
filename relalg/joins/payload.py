"""Gathers the fields that a join's body loads into an index's order, for contiguous reads."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import TypeAlias

from relalg.joins.body import JoinBody
from relalg.primitives.arrays import Form, array
from relalg.spatial.functions import UserCode
from relalg.spatial.sides import Side
from relalg.staging import ir
from relalg.staging.ir.builder import Builder, Expr
from relalg.staging.ir.types import Column, Scalar, stored_as

Values: TypeAlias = dict[ir.Value, ir.Value]
_MOST = {"records": 60, "planes": 256}  # bytes of loads
AHEAD = 64  # items


def prefetch(c: Builder, body: JoinBody, role: int, row: Expr) -> None:
    """Prefetch the fields that the body loads from the row on one side."""
    loads = (node for node in body.nodes if isinstance(node, ir.LoadField))
    for column in {load.column: None for load in loads if load.args[0] is body.rows[role]}:
        c.prefetch(column, row)


def _path(value: ir.Value) -> Hashable:
    """Identify a chain of loads whichever row it starts from, so that both sides share a slot."""
    if isinstance(value, ir.LoadField):
        return value.column, value.slot, _path(value.args[0])
    return _path(value.args[0]) if value.args else None


class Payload:
    """An array of gathered loads, and the program that fills it.

    Each item is a head, which starts with a row's handle; then whichever of its id and position
    differs from that; and then what the body loads from that row on the sides in `roles`. The head
    is an item of `entries` or, if `described` is given, the handle and the row's description.
    """

    def __init__(
        self,
        name: str,
        body: JoinBody,
        side: Side,
        roles: Sequence[int],
        entries: Column | None,
        described: Column | None,
        form: Form,
    ) -> None:
        self._side, self._entries, self._described = side, entries, described
        self._reached = {role: body.derived({body.rows[role]}, (ir.LoadField,)) for role in roles}
        inner = {node for nodes in self._reached.values() for node in nodes}
        self.columns = {
            node.column: None
            for node in body.nodes
            if node in inner and isinstance(node, ir.LoadField)
        }
        used = {arg for node in body.nodes if node not in inner for arg in node.args}
        head = entries.slots if entries else (Scalar.I32,)
        slots = [*map(stored_as, (Scalar.I32, *described.slots) if described else head)]
        self._head, self._slots, size = len(slots), dict[Hashable, int](), 0
        if side.is_moved:
            slots.append(Scalar.I32)
        self.roles: dict[ir.Value, int] = {}  # the loads that it holds
        for role, nodes in self._reached.items():
            for load in filter(used.__contains__, nodes):
                if _path(load) not in self._slots and size < _MOST[form]:
                    self._slots[_path(load)] = len(slots)
                    slots.append(stored_as(load.type))
                    size += slots[-1].dtype.itemsize
                if _path(load) in self._slots:
                    self.roles[load] = role
        self.array = array(name, *slots, form=form)
        self.program = self._program(body)  # which keeps this, and so must not be kept here

    def _program(self, body: JoinBody) -> ir.Program:
        c, side = Builder(), self._side
        head = c.loads(self._entries, c.item) if self._entries else [side.member(c.item)]
        with c.when(c.item + AHEAD < c.parameter(name="count")):
            if self._entries:
                later = c.load(self._entries, c.item + AHEAD)
                for role in list(self._reached)[:1]:
                    prefetch(c, body, role, side.key(later))
                if self._described:
                    c.prefetch(self._described, later)
        if self._described:
            head = [head[0], *c.loads(self._described, head[0])]
        key = side.key(head[0])
        head += [side.row_id(head[0]) if side.by_position else key.to(Scalar.I32)] * side.is_moved
        copy = UserCode(c, dict.fromkeys(body.rows, key.node), ())
        for nodes in self._reached.values():
            copy.block(tuple(nodes))
        loads = {self._slots[_path(load)]: copy.get(load) for load in self.roles}
        c.store(self.array, c.item, *head, *(loads[slot] for slot in sorted(loads)))
        return c.program("gather")

    def head(self, c: Builder, at: Expr) -> list[Expr]:
        return [c.load(self.array, at, slot) for slot in range(self._head)]

    def row(self, c: Builder, at: Expr) -> tuple[Expr, Expr]:
        """An item's row, as an id and as a key."""
        side, handle = self._side, c.load(self.array, at)
        other = c.load(self.array, at, self._head) if side.is_moved else handle
        row_id, position = (other, handle) if side.by_position else (handle, other)
        return row_id, position.to(side.table)

    def values(self, c: Builder, at: Expr) -> Values:
        held = c.loads(self.array, at)
        return {load: held[self._slots[_path(load)]].to(load.type).node for load in self.roles}
