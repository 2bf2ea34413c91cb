"""The public `Sweep` class and the `@sweep` decorator: kernels that update in place."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Concatenate

import numpy as np
from numpy.typing import NDArray
from typing_extensions import ParamSpec, TypeVar, override

from relalg.algebra.set_data import SetData
from relalg.algebra.sets import Set
from relalg.kernels.kernel import Kernel
from relalg.kernels.variants import KernelSpecialiser
from relalg.runtime.colouring import colours_of
from relalg.runtime.specialise import check_cells
from relalg.typed.relations import Relation

_P = ParamSpec("_P")
_Rest = ParamSpec("_Rest", default=...)
_Own = TypeVar("_Own", bound=Relation, default=Any)
_R_contra = TypeVar("_R_contra", bound=Relation, contravariant=True)


class _SweepSpecialiser(KernelSpecialiser):
    is_sweep = True


class Sweep(Kernel[_R_contra, _P]):
    """Like a kernel, but it may read and write any row that it can reach."""

    _decorator, _new_specialiser = "sweep", _SweepSpecialiser

    @override
    def _data_of(self, over: object) -> SetData:
        """The host has to know the rows to colour them, so a worklist gives its present round."""
        return super()._data_of(over).frozen()

    def order(self, over: Set[_R_contra], /, *args: Any, **kwargs: Any) -> NDArray[np.int64]:
        """Row ids. A call computes what running the rows one by one, in this order, would.

        Nothing is run. Further arguments are as for `explain`.
        """
        rows = self._data_of(over)
        rows.context.executor.check_alone(f"the sweep {self._name}")
        with self._inspected(rows, args, kwargs) as staged:
            check_cells(rows.context.storage, staged, rows.ids)
            colours = colours_of(rows.context.storage, staged, rows.ids)
            return rows.listed()[np.argsort(colours, kind="stable")]


def sweep(body: Callable[Concatenate[_Own, _Rest], None]) -> Sweep[_Own, _Rest]:
    """Make a sweep of a function whose first parameter is a row."""
    return Sweep(body)
