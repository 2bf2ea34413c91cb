"""The text that shows how a recorder has scheduled a list of commands."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from relalg.backends.commands import Command, Commands, Exchange, Repeat, Reserve, Run, When, While


def heading(command: Command) -> str:
    match command:
        case Run():
            return command.task.program.name
        case Exchange():
            return "swap"
        case Reserve():
            return "room for new rows"
        case Repeat():
            return f"repeat {command.times}"
        case When():
            return "when"
        case While():
            return f"loop, at most {command.limit} times"


class Outline:
    """A line for each step, indented under its loop or its condition."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._depth = 0

    def add(self, line: str) -> None:
        self.lines.append("  " * self._depth + line)

    @contextlib.contextmanager
    def under(self, command: Repeat | When | While, *, otherwise: bool = False) -> Iterator[None]:
        self.add("otherwise" if otherwise else heading(command))
        self._depth += 1
        yield
        self._depth -= 1

    def add_all(self, commands: Commands) -> None:
        """For commands that run just as they are listed."""
        for command in commands:
            if isinstance(command, Run | Exchange | Reserve):
                self.add(heading(command))
                continue
            with self.under(command):
                self.add_all(command.test if isinstance(command, While) else ())
                self.add_all(command.body)
            if isinstance(command, When) and command.otherwise:
                with self.under(command, otherwise=True):
                    self.add_all(command.otherwise)
