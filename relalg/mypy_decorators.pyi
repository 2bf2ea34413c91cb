"""The decorators as mypy sees them, so that a generic function gives a generic kernel.

mypy keeps a function's type variables in an instance's type only if they all occur in that type's
first `ParamSpec`. `Kernel[R, P]` has the row outside `P`, so a kernel on `Row[Bodies[S]]` would
become one on `Bodies[Never]`. Each class here adds a first `ParamSpec` that holds the whole call.
Other checkers need none of this, and none of it exists at run time.

Each is a subclass of the real class, so that it passes for that, and a protocol, so that the real
class passes for it. The member typed `Any` keeps the second from being a proper subtype, which
would spoil the type of a list that holds both. Other methods that take rows are descriptors, since
mypy infers the type variables of a `__get__` anew at each use.
"""

# mypy: disable-error-code="assignment, misc, override, type-var"

from collections.abc import Callable
from typing import Any, Concatenate, Protocol, overload

import islpy
import numpy as np
from numpy.typing import NDArray
from typing_extensions import ParamSpec, TypeVar

from relalg.algebra.sets import Map, Set
from relalg.edits import operation as operations
from relalg.joins import join as joins
from relalg.kernels import kernel as kernels
from relalg.kernels import sweep as sweeps
from relalg.spatial.indexes import Index
from relalg.typed.fields import Field
from relalg.typed.relations import Relation

_Call = ParamSpec("_Call")
_P = ParamSpec("_P")
_Rest = ParamSpec("_Rest", default=...)
_A = TypeVar("_A", bound=Relation)
_B = TypeVar("_B", bound=Relation)
_R_contra = TypeVar("_R_contra", bound=Relation, contravariant=True)
_B_contra = TypeVar("_B_contra", bound=Relation, contravariant=True)
_Result_co = TypeVar("_Result_co", covariant=True)
_Own = TypeVar("_Own", bound=Relation, default=Any)
_Other = TypeVar("_Other", bound=Relation, default=Any)

# A row that is a bare type variable, which no other parameter mentions, gives `Kernel[Any, ...]`.
# That can be assigned to any `Kernel[R, ...]`. No relation meets the bound of these two, so only
# such a row matches them, by way of the default.
class _AnyRow(Any): ...

_Bare = TypeVar("_Bare", bound=str, default=_AnyRow)
_OtherBare = TypeVar("_OtherBare", bound=str, default=_AnyRow)

class _Explain(Protocol[_R_contra]):
    def __call__(
        self, over: Set[_R_contra], /, *args: Any, code: kernels.Code | None = None, **kwargs: Any
    ) -> str: ...

class _KernelExplain:
    def __get__(
        self, k: Callable[Concatenate[Set[_A], ...], None], owner: object
    ) -> _Explain[_A]: ...

class _Accesses(Protocol[_A]):
    def __call__(
        self, over: Set[_A], field: Field[_B, Any], /, *args: Any, **kwargs: Any
    ) -> Map[_A, _B]: ...

class _KernelAccesses:
    def __get__(
        self, k: Callable[Concatenate[Set[_A], ...], None], owner: object
    ) -> _Accesses[_A]: ...

class _IslAccesses:
    def __get__(
        self, k: Callable[Concatenate[Set[_A], ...], None], owner: object
    ) -> Callable[Concatenate[Set[_A], Field[Any, Any], ...], islpy.Map]: ...

class _KernelMethods(kernels.Kernel[_R_contra, _P]):
    explain: _KernelExplain
    reads: _KernelAccesses
    writes: _KernelAccesses
    isl_reads: _IslAccesses
    isl_writes: _IslAccesses

class Kernel(_KernelMethods[_R_contra, _P], Protocol[_Call, _R_contra, _P]):
    _specialiser: Any
    def __call__(self, *args: _Call.args, **kwargs: _Call.kwargs) -> None: ...

@overload
def kernel(body: Callable[Concatenate[_Bare, _Rest], None]) -> kernels.Kernel[Any, _Rest]: ...
@overload
def kernel(
    body: Callable[Concatenate[_Own, _Rest], None],
) -> Kernel[Concatenate[Set[_Own], _Rest], _Own, _Rest]: ...

class _Order:
    def __get__(
        self, k: Callable[Concatenate[Set[_A], ...], None], owner: object
    ) -> Callable[Concatenate[Set[_A], ...], NDArray[np.int64]]: ...

class _SweepMethods(sweeps.Sweep[_R_contra, _P]):
    order: _Order

class Sweep(
    Kernel[_Call, _R_contra, _P], _SweepMethods[_R_contra, _P], Protocol[_Call, _R_contra, _P]
):
    @property
    def _new_specialiser(self) -> type[sweeps._SweepSpecialiser]: ...  # or a Kernel would pass

@overload
def sweep(body: Callable[Concatenate[_Bare, _Rest], None]) -> sweeps.Sweep[Any, _Rest]: ...
@overload
def sweep(
    body: Callable[Concatenate[_Own, _Rest], None],
) -> Sweep[Concatenate[Set[_Own], _Rest], _Own, _Rest]: ...

class _Each:
    def __get__(
        self, op: Callable[Concatenate[_A, _P], bool], owner: object
    ) -> Callable[Concatenate[Set[_A], _P], int]: ...

class _OperationMethods(operations.Operation[_R_contra, _P]):
    each: _Each

class Operation(_OperationMethods[_R_contra, _P], Protocol[_Call, _R_contra, _P]):
    _specialiser: Any
    def __call__(self, *args: _Call.args, **kwargs: _Call.kwargs) -> bool: ...

@overload
def operation(
    body: Callable[Concatenate[_Bare, _Rest], None],
) -> operations.Operation[Any, _Rest]: ...
@overload
def operation(
    body: Callable[Concatenate[_Own, _Rest], None],
) -> Operation[Concatenate[_Own, _Rest], _Own, _Rest]: ...

class _Using(Protocol[_R_contra, _B_contra, _Result_co]):
    def __call__(
        self, left: Index[_R_contra], right: Index[_B_contra], *, verify: bool = False
    ) -> _Result_co: ...

class _JoinUsing:
    def __get__(
        self, j: Callable[Concatenate[Set[_A], Set[_B], _P], None], owner: object
    ) -> _Using[_A, _B, joins.Join[_A, _B, _P]]: ...

class _ExplainPairs(Protocol[_R_contra, _B_contra]):
    def __call__(
        self,
        left: Set[_R_contra],
        right: Set[_B_contra],
        /,
        *args: Any,
        code: kernels.Code | None = None,
        **kwargs: Any,
    ) -> str: ...

class _JoinExplain:
    def __get__(
        self, j: Callable[Concatenate[Set[_A], Set[_B], ...], None], owner: object
    ) -> _ExplainPairs[_A, _B]: ...

class _JoinMethods(joins.Join[_R_contra, _B_contra, _P]):
    explain: _JoinExplain
    using: _JoinUsing

class Join(_JoinMethods[_R_contra, _B_contra, _P], Protocol[_Call, _R_contra, _B_contra, _P]):
    _specialiser: Any
    def __call__(self, *args: _Call.args, **kwargs: _Call.kwargs) -> None: ...

@overload
def join(
    body: Callable[Concatenate[_Bare, _OtherBare, _Rest], None],
) -> joins.Join[Any, Any, _Rest]: ...
@overload
def join(
    body: Callable[Concatenate[_Bare, _Other, _Rest], None],
) -> joins.Join[Any, _Other, _Rest]: ...
@overload
def join(body: Callable[Concatenate[_Own, _Bare, _Rest], None]) -> joins.Join[_Own, Any, _Rest]: ...
@overload
def join(
    body: Callable[Concatenate[_Own, _Other, _Rest], None],
) -> Join[Concatenate[Set[_Own], Set[_Other], _Rest], _Own, _Other, _Rest]: ...
