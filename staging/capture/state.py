"""The local names that a branch or loop may change, read and written through their cells."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Sequence
from types import CellType
from typing import Any

from relalg.staging.tracing.forms import Unset
from relalg.staging.tracing.trace import Trace


class LocalNames:
    def __init__(self, trace: Trace, cells: Iterable[tuple[str, CellType]]) -> None:
        self._trace = trace
        self.cells = list({id(cell): (name, cell) for name, cell in cells}.values())

    def read(self) -> list[Any]:
        values = []
        for _, cell in self.cells:
            try:
                values.append(cell.cell_contents)
            except ValueError:
                values.append(self._trace.unset.get(id(cell), ("", Unset()))[1])
        return values

    def write(self, values: Sequence[Any]) -> None:
        """Set the names.

        An `Unset` unbinds one, and its reason explains any NameError that follows.
        """
        unset = self._trace.unset
        for (name, cell), value in zip(self.cells, values, strict=True):
            if isinstance(value, Unset):
                unset.pop(id(cell), None)
                unset[id(cell)] = name, value
                with contextlib.suppress(ValueError):
                    del cell.cell_contents
            else:
                cell.cell_contents = value


def explain(trace: Trace, error: BaseException | None) -> str | None:
    """Why a name could not be read, if it was unbound where paths met."""
    if isinstance(error, NameError):
        for name, unset in reversed(trace.unset.values()):
            if f"'{name}'" in str(error):
                return f"{name} cannot be read here: it {unset.reason}"
    return None
