"""What the vector and the scalar lowering of a program's body have in common."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass

from relalg.backends.cpu import arithmetic, unchecked_stores
from relalg.backends.cpu.arithmetic import element, from_memory, in_memory
from relalg.backends.cpu.cells import VectorCells
from relalg.backends.cpu.diagnostics import Diagnostics
from relalg.backends.cpu.lanes import Lanes
from relalg.backends.cpu.late_stores import LateStores
from relalg.backends.cpu.llvm import I32, I64, PTR, LlvmValue, constant
from relalg.backends.cpu.reductions.global_reductions import GlobalReductions
from relalg.backends.cpu.reductions.scatter import Scatter
from relalg.backends.cpu.spread_parts import SpreadParts
from relalg.backends.needs import Word
from relalg.staging import ir
from relalg.staging.ir.types import stored_as

_POLL_EVERY = 4096


@dataclass
class Services:
    """The parts of the lowering whose state outlives one vector of rows."""

    diagnostics: Diagnostics
    reductions: GlobalReductions
    scatter: Scatter
    logs: unchecked_stores.Logs
    late: LateStores
    budget: LlvmValue  # turns until the next poll
    spreads: Mapping[ir.Spread, SpreadParts]


def poll(lanes: Lanes, budget: LlvmValue, turns: LlvmValue | int = 1) -> None:
    """Every so often, let the pool stop this part."""
    fn = lanes.fn
    left = fn.binary("sub", fn.load(I64, budget), turns)
    fn.store(left, budget)
    with fn.when(fn.compare("slt", left, 0), rarely=True):
        fn.store(constant(I64, _POLL_EVERY), budget)
        stop = fn.let(I32, f"call i32 {fn.load(PTR, lanes.context).name}({lanes.context})")
        with fn.when(fn.compare("ne", stop, 0), rarely=True):
            fn.do("ret i32 1")
            fn.begin(fn.label())


class BodyLowering(ABC):
    """Lowers the nodes whose code is the same for any number of lanes. Subclasses add the rest."""

    _values: dict[ir.Value, LlvmValue]
    _mask: LlvmValue  # the lanes that are on
    _owner: LlvmValue | None = None  # the lane for whose row they all work, in a `Descent`

    def __init__(
        self, lanes: Lanes, services: Services, cells: VectorCells, start: LlvmValue
    ) -> None:
        self._lanes, self._fn, self._services, self._cells = lanes, lanes.fn, services, cells
        self._start = start  # the position of the first lane's row

    @abstractmethod
    def _place(self, owner: ir.Variable) -> LlvmValue:
        """The address at which a variable is kept."""

    def _parameter(self, number: int, node: ir.Input) -> LlvmValue:
        stored = self._lanes.arguments.word(in_memory(element(node.type)), number)
        return self._lanes.splat(from_memory(self._fn, stored, element(node.type)))

    def _get(self, value: ir.Value) -> LlvmValue:
        if isinstance(value, ir.Const):
            return constant(element(value.type).times(self._lanes.width), value.value)
        return self._values[value]

    def _common_value(self, node: ir.Value, args: list[LlvmValue]) -> LlvmValue:
        fn, lanes, kind = self._fn, self._lanes, stored_as(node.type)
        match node:
            case ir.Op(name="cast"):
                return arithmetic.convert(fn, args[0], stored_as(node.args[0].type), kind)
            case ir.Op():
                return arithmetic.operate(fn, node.name, stored_as(node.args[-1].type), *args)
            case ir.Read():
                return fn.load(element(kind).times(lanes.width), self._place(node.variable))
            case ir.Extent():
                size = lanes.arguments.size(Word.EXTENT, node.table, node.axis)
                return lanes.splat(fn.cast("trunc", size, I32))
        assert isinstance(node, ir.Coordinate), node
        return self._cells.coordinate(node, args[0])

    def _common_statement(self, node: ir.Node, args: list[LlvmValue]) -> None:
        lanes, services = self._lanes, self._services
        match node:
            case ir.StoreGlobal():  # a reduction
                services.reductions.add(lanes, node, args, self._mask)
            case ir.Print():
                services.diagnostics.print(lanes, node, self._mask, self._start, args)
            case _:
                assert isinstance(node, ir.Fail), node
                services.diagnostics.fail(lanes, node, self._mask, self._start, args, self._owner)
