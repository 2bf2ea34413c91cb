"""How a checker finds the dtype of a field's array. Nothing here has a use at run time.

Fields, globals, vectors and arrays are invariant in what they hold, so each also names that in a
read-only attribute, which only checkers see.
"""

from __future__ import annotations

from typing import Any, Protocol, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from relalg.typed.fields import Keys
from relalg.typed.relations import Relation

_T_co = TypeVar("_T_co", covariant=True)
_D = TypeVar("_D", bound=np.generic)

Values: TypeAlias = NDArray[_D] | Any
"""Checked as the array wherever it is used. The `Any` lets it share a variable, a list or a dict
with arrays of other dtypes."""


class Holds(Protocol[_T_co]):
    """A field or a global."""

    @property
    def __held__(self) -> _T_co: ...


class FieldHolding(Holds[_T_co], Protocol[_T_co]):
    @property
    def relation(self) -> object: ...


class _Number(Protocol[_T_co]):
    @property
    def __dtype__(self) -> _T_co: ...


class _Items(Protocol[_T_co]):
    @property
    def __item__(self) -> _T_co: ...


Numbers: TypeAlias = _Number[_D] | _Items[_Number[_D]] | _Items[_Items[_Number[_D]]]
"""A value whose numbers all have one dtype."""

Unknown: TypeAlias = Numbers[np.object_]
"""Only `Any` fits this. pyright would otherwise give it the first dtype that it tried."""

_Key: TypeAlias = Relation | None
RowIds: TypeAlias = _Key | Keys[Relation] | tuple[Keys[Relation], ...] | _Items[_Key]
"""A value that holds only keys."""
