"""What IPython knows about code that has no file. Nothing here imports it."""

from __future__ import annotations

import ast
import re
import sys
from collections.abc import Iterator
from typing import Any

_MAGICS = ("run_cell_magic", "run_line_magic")
_OPTIONS = re.compile(r"^(?:-[\w-]+ *\d* +)*")  # as in %timeit -n 10 -r1


def _shell() -> Any:
    find = getattr(sys.modules.get("IPython"), "get_ipython", None)
    return find() if find else None


def cell_name(filename: str) -> str | None:
    """`In[3]`, for the made-up name of the file that holds the third cell."""
    describe = getattr(getattr(_shell(), "compile", None), "format_code_name", None)
    found = describe(filename) if describe else None
    return str(found[1]) if found else None


def magic_texts() -> Iterator[str]:
    """The code that was handed to magics such as `%%time`, the latest first."""
    shell = _shell()
    history = getattr(getattr(shell, "history_manager", None), "input_hist_parsed", ())
    for cell in reversed(history):
        try:
            nodes = ast.walk(ast.parse(cell)) if "_magic(" in cell else ()
        except (SyntaxError, ValueError):
            continue
        for node in nodes:
            match node:
                case ast.Call(ast.Attribute(attr=name), [*_, ast.Constant(str(text))]):
                    if name in _MAGICS:
                        yield shell.transform_cell(_OPTIONS.sub("", text))
