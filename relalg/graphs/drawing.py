"""Draws a graph, as indented text or for Graphviz."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator

from relalg.runtime.steps import JoinStep, Launch, OnHost, Repeat, Step, Swap, When, While
from relalg.staging.analysis.effects import Access

_VERBS = {(False, False): "reads", (True, False): "writes", (True, True): "reduces"}


def _touches(every: Iterable[Access], hidden: object = None) -> Iterator[str]:
    accesses = [access for access in every if access.target is not hidden]
    for wanted, verb in _VERBS.items():
        names = {str(a.target): None for a in accesses if (a.changes, a.reduces) == wanted}
        if names:
            yield f"{verb} {', '.join(names)}"


def _lines(step: Step) -> list[str]:
    """A step's heading, and then its details."""
    match step:
        case Launch():
            program, effects = step.stage().program, step.stage().effects
            rows = f"{step.subset.count} rows of {program.table}" if step.subset else program.table
            heading = program.name if program.kind == "scalar" else f"{program.name} over {rows}"
            return [heading, *_touches(effects.accesses), *(f"emits {t}" for t in effects.resized)]
        case JoinStep():
            search = step.stage()
            accesses = (access for part in search.parts for access in part.effects.accesses)
            return [step.name, *_touches(accesses), *(f"{v}s {t}" for v, t in search.outputs)]
        case Swap():
            return [f"swap {step.a} and {step.b}"]
        case OnHost():
            return [step.name]
        case Repeat():
            return [f"repeat {step.times}"]
    heading = "when" if isinstance(step, When) else f"loop while, at most {step.limit} times"
    return [heading, *_touches(step.test.stage().effects.accesses, hidden=step.flag)]


def text(body: list[Step], indent: str = "") -> Iterator[str]:
    for step in body:
        heading, *details = _lines(step)
        line = heading + (f"  ({'; '.join(details)})" if details else "")
        yield indent + " ".join(line.splitlines())
        if isinstance(step, Repeat | When | While):
            yield from text(step.body, indent + "  ")
        if isinstance(step, When) and step.otherwise:
            yield indent + "otherwise"
            yield from text(step.otherwise, indent + "  ")


def _quoted(lines: list[str]) -> str:
    """Graphviz reads entities and backslashes in a label, so the user's are escaped."""
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;", "\n": " ", "\r": " "})
    return '"' + "\\n".join(line.translate(escapes) for line in lines) + '"'


def dot(body: list[Step]) -> Iterator[str]:
    """The flow of control: a box for each step, and a diamond for each decision."""
    numbers, lines = itertools.count(), list[str]()

    def connect(ends: list[tuple[str, str]], to: str) -> None:
        lines.extend(f"  {end} -> {to} [label={_quoted([label])}];" for end, label in ends)

    def block(steps: list[Step], ends: list[tuple[str, str]]) -> list[tuple[str, str]]:
        for step in steps:
            name, decides = f"n{next(numbers)}", isinstance(step, Repeat | When | While)
            shape = "diamond" if decides else "box"
            lines.append(f"  {name} [shape={shape}, label={_quoted(_lines(step))}];")
            connect(ends, name)
            ends = [(name, "")]
            if isinstance(step, When):
                ends = block(step.body, [(name, "yes")]) + block(step.otherwise, [(name, "no")])
            elif isinstance(step, Repeat | While):
                connect(block(step.body, [(name, "again")]), name)
                ends = [(name, "done")]
        return ends

    connect(block(body, [("start", "")]), "end")
    yield from ("digraph {", "  start [shape=point];", "  end [shape=point];", *lines, "}")
