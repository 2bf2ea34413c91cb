"""Runs a query loop for one lane, in scalar code: for a long row whose turns must go in order."""

from __future__ import annotations

import copy
from collections.abc import Callable

from relalg.backends.cpu.access import VectorAccess
from relalg.backends.cpu.common import Services
from relalg.backends.cpu.lanes import Lanes
from relalg.backends.cpu.llvm import I1, LlvmValue, constant
from relalg.backends.cpu.scalar import ScalarBody
from relalg.staging import ir
from relalg.staging.analysis.accumulation import CONTROL, PURE
from relalg.staging.ir.nodes import changed

_REPORTS = ir.Require, ir.Print, ir.Fail


def can_run(body: ir.Block) -> bool:
    return all(
        type(node) in PURE + CONTROL + _REPORTS
        or (isinstance(node, ir.StoreField | ir.StoreGlobal) and node.reduction)
        for node in ir.walk(body)
    )


class OneLane(ScalarBody):
    """Scalar code within a vector's. Its failures, prints and reductions into globals are still
    that vector's, with the other lanes off."""

    def __init__(
        self,
        wide: Lanes,
        services: Services,
        program: ir.Program,
        start: LlvmValue,
        lane: LlvmValue,
        in_vector: Callable[[ir.Node, list[LlvmValue]], None],
    ) -> None:
        lanes = copy.copy(wide)
        lanes.width, lanes.bit, lanes.memory = 1, I1.times(1), VectorAccess(wide.fn, 1)
        lanes.no_lanes = constant(lanes.bit, 0)
        super().__init__(lanes, services, program, wide.fn.binary("add", start, lane))
        self._wide, self._lane, self._in_vector = wide, lane, in_vector

    def _own(self, vector: LlvmValue) -> LlvmValue:
        return self._lanes.splat(self._fn.extract(vector, self._lane))

    def give(self, value: ir.Value, vector: LlvmValue) -> None:
        self._values[value] = self._own(vector)

    def assign(self, variable: ir.Variable, vector: LlvmValue) -> None:
        self._fn.store(self._own(vector), self._place(variable))

    def result(self, variable: ir.Variable) -> LlvmValue:
        """What a variable holds, in every lane."""
        return self._widened(self._common_value(ir.Read(variable.type, variable), []))

    def exit_for(self, label: ir.Label) -> str:
        """Where the code will jump to leave a scope that is outside the loop."""
        return self._ends.setdefault(label, self._fn.label())

    def _widened(self, value: LlvmValue) -> LlvmValue:
        return self._wide.splat(self._fn.extract(value, 0))

    def _compute(self, node: ir.Value, args: list[LlvmValue]) -> LlvmValue:
        if not isinstance(node, ir.Require):
            return super()._compute(node, args)
        fn = self._fn
        with fn.when(fn.compare("slt", fn.extract(args[0], 0), 0), rarely=True):
            self._in_vector(node, [])
        return args[0]

    def _statement(self, node: ir.Node, args: list[LlvmValue]) -> None:
        fn = self._fn
        match node:
            case ir.StoreField():
                self._services.scatter.add_one(node, fn.extract(args[0], 0), args[1])
            case ir.StoreGlobal() | ir.Print() | ir.Fail():
                self._in_vector(node, list(map(self._widened, args)))
            case ir.Loop():  # with a poll, since the user's loop may never end
                pause = ir.Pause(position=node.position)
                super()._statement(changed(node, node.args, ((pause, *node.blocks[0]),)), args)
            case _:
                super()._statement(node, args)
