"""Everything that rewritten code calls, under one name that no user's can shadow."""

from builtins import dict, list, set, slice  # noqa: UP029 - rewritten code finds them here
from typing import TypeVar

from relalg.staging.arithmetic import negate
from relalg.staging.capture import numeric  # noqa: F401 - installs its overrides
from relalg.staging.capture.access import Place, attribute, changing, item
from relalg.staging.capture.calls import callee
from relalg.staging.capture.frame import Frame
from relalg.staging.capture.loops import Loop
from relalg.staging.capture.operators import (
    binary,
    chain,
    chained_test,
    compare,
    inplace,
    subject,
    truth,
    unary,
    unpacked,
)
from relalg.staging.capture.overrides import listed, once
from relalg.staging.capture.printing import concatenate, formatted
from relalg.staging.capture.regions import Region
from relalg.staging.capture.verdicts import opposite
from relalg.staging.trace import current

__all__ = [
    "Frame", "Loop", "Place", "Region", "attribute", "binary", "callee", "chain", "chained_test",
    "changing", "compare", "concatenate", "dict", "formatted", "inplace", "item", "list", "listed",
    "made", "negate", "once", "opposite", "set", "slice", "subject", "truth", "unary", "unpacked",
]  # fmt: skip

_T = TypeVar("_T")


def made(thing: _T) -> _T:
    return current().objects.made(thing)
