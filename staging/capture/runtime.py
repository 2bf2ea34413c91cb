"""Everything that rewritten code calls, under one name that no user's can shadow."""

import sys
from builtins import dict, list, set, slice  # noqa: UP029 - rewritten code finds them here
from types import FunctionType
from typing import TypeVar

from relalg.staging.capture import numeric  # noqa: F401 - installs its overrides
from relalg.staging.capture.access import AssignmentTarget, attribute, changing
from relalg.staging.capture.assigning_tests import opposite
from relalg.staging.capture.calls import callee
from relalg.staging.capture.convert import RUNTIME_CELL
from relalg.staging.capture.frame import Frame
from relalg.staging.capture.loops import LoopStatement
from relalg.staging.capture.operators import (
    binary,
    chain,
    chained_test,
    compare,
    escaped,
    inplace,
    keywords,
    subject,
    truth,
    unary,
    unpacked,
)
from relalg.staging.capture.overrides import listed, once
from relalg.staging.capture.printing import concatenate, formatted
from relalg.staging.capture.regions import Region
from relalg.staging.capture.type_variables import TypeVariables
from relalg.staging.tracing.arithmetic import negate
from relalg.staging.tracing.bytecode import global_names
from relalg.staging.tracing.guards import contents
from relalg.staging.tracing.trace import current

__all__ = [
    "AssignmentTarget",
    "Frame",
    "LoopStatement",
    "Region",
    "TypeVariables",
    "attribute",
    "binary",
    "callee",
    "chain",
    "chained_test",
    "changing",
    "compare",
    "concatenate",
    "dict",
    "escaped",
    "formatted",
    "inplace",
    "keywords",
    "list",
    "listed",
    "made",
    "names_escape",
    "negate",
    "once",
    "opposite",
    "set",
    "slice",
    "subject",
    "truth",
    "unary",
    "unpacked",
]  # fmt: skip

_T = TypeVar("_T")
RUNTIME_CELL.cell_contents = sys.modules[__name__]


def made(thing: _T) -> _T:
    return current().objects.made(thing)


def names_escape(names: FunctionType) -> None:
    """Let the values of the names that `names` mentions escape.

    They are globals or local names, and need not be set. The function is never called.
    """
    cells = [contents(cell) for cell in names.__closure__ or ()]
    escaped((*cells, *map(names.__globals__.get, global_names(names.__code__))))
