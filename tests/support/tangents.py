"""Runs a graph in forward mode, step by step, with none of `gradient`'s analyses."""

import functools
from dataclasses import replace

from relalg import Global
from relalg.gradients.rules import has_floats, twin
from relalg.graphs.graph import steps_of
from relalg.graphs.runner import Runner
from relalg.runtime import moves, steps
from relalg.runtime.context import context_of
from relalg.staging.derivatives.forward import tangent_program
from relalg.staging.passes.dce import eliminate_dead_code
from relalg.staging.passes.unmark import unmarked
from relalg.typed.fields import column_of, field_for
from relalg.typed.globals import global_for, global_kind, register_of


class Tangents:
    """Every field and global with floats has a tangent, `self[x]`, which `run` takes along."""

    def __init__(self, store, graph):
        self._context = context_of(store)
        self._shadow = functools.cache(lambda x: twin(x, f"the tangent of {x}"))
        self._code = functools.cache(self._tangent_code)
        self._runner = Runner(self._context, self._steps(steps_of(graph)))

    def __getitem__(self, thing):
        if isinstance(thing, Global):
            return global_for(self._shadow(register_of(thing)), global_kind(thing))
        return field_for(self._shadow(column_of(thing)))

    def run(self):
        with self._context.access("running tangents"):
            self._runner.run([])

    def _tangent_code(self, staged):
        targets = (x.target for x in staged.effects.accesses if has_floats(x.target))
        program = tangent_program(staged.differentiable(), {x: self._shadow(x) for x in targets})
        return moves.launch(eliminate_dead_code(replace(program, body=unmarked(program.body))))

    def _steps(self, body):
        made = []
        for step in body:
            match step:
                case steps.Launch():
                    made.append(replace(step, stage=self._code(step.stage()).stage))
                case steps.Swap(a, b) if has_floats(a):
                    made += [step, steps.Swap(self._shadow(a), self._shadow(b))]
                case steps.OnHost(target=target, source=source) if has_floats(target):
                    pair = source and (self._shadow(source), self._shadow(target))
                    made += [
                        step,
                        moves.copy("", pair) if pair else moves.clear(self._shadow(target)),
                    ]
                case steps.When():
                    arms = self._steps(step.body), self._steps(step.otherwise)
                    made.append(steps.When(step.test, step.flag, *arms))
                case steps.Repeat() | steps.While():
                    made.append(replace(step, body=self._steps(step.body)))
                case _:
                    made.append(step)
        return made
