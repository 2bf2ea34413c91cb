"""Mutable matrices and ranges, with which an algorithm of linear algebra is written once.

For a small matrix, and on the host, they are Python's lists and ranges, so the algorithm is
unrolled. For a large one they are arrays and counted loops, and each body is staged once.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias, TypeVar

from relalg.staging import ir
from relalg.staging.capture import builders
from relalg.staging.ir.array_values import index
from relalg.staging.tracing import arrays, indexing
from relalg.staging.tracing.stored import LARGE
from relalg.staging.tracing.symbols import is_symbolic, node_of, typed
from relalg.staging.tracing.trace import uses_arrays
from relalg.typed.matrices import Mat, square_size
from relalg.typed.scalars import SCALARS, Int32
from relalg.typed.tensors import Tensor, array_of, build, from_array, node_for, scalar_type

Index: TypeAlias = Any  # an int, or the `Int32` of a loop
_T = TypeVar("_T", bound=Tensor)


def _node(number: Index) -> ir.Value:
    return index(number) if isinstance(number, int) else node_of(number)


class Matrix:
    """Entries that can be assigned: `a[i, j]`, or with one axis `a[i]`."""

    def __init__(self, held: dict[Any, Any] | arrays.Variable, *, flipped: bool = False) -> None:
        self.held, self._flipped = held, flipped

    @property
    def T(self) -> Matrix:  # noqa: N802
        """The transpose, through which this one can be changed too."""
        return Matrix(self.held, flipped=not self._flipped)

    def _at(self, key: Any) -> tuple[Index, ...]:
        return (key[::-1] if self._flipped else key) if isinstance(key, tuple) else (key,)

    def __getitem__(self, key: Any) -> Any:
        if isinstance(self.held, dict):
            return self.held[self._at(key)]
        return typed(arrays.part_of(self.held.get(), [*map(_node, self._at(key))]))

    def __setitem__(self, key: Any, value: Any) -> None:
        if isinstance(self.held, dict):
            self.held[self._at(key)] = value
        else:
            change = [*map(_node, self._at(key))], node_for(value)
            self.held.set(arrays.updated(self.held.get(), change))


class Workspace:
    """For work on one square matrix, which is unrolled up to some size."""

    def __init__(
        self, m: Mat[Any, Any, Any], user: str, most_unrolled: int, *others: Tensor
    ) -> None:
        self.n, self.scalar = square_size(m, user), scalar_type(m)
        self._is_symbolic = is_symbolic((m, others))
        is_large = self.n > most_unrolled or any(len(x.__parts__) > LARGE for x in others)
        self._is_looped = is_large and self._is_symbolic and uses_arrays()

    def range(self, first: Index, stop: Index, step: int = 1) -> Iterator[Index]:
        if not self._is_looped:
            yield from range(first, stop, step)
            return
        with arrays.counting(_node(first), _node(stop), step) as number:
            yield typed(number)

    def every(self) -> Iterator[Index]:
        return self.range(0, self.n)

    def matrix(self, entry: Callable[..., Any], shape: Sequence[int] | None = None) -> Matrix:
        """The matrix of `entry(i, j)`, which is square unless it has another shape."""
        shape = (self.n, self.n) if shape is None else tuple(shape)
        if not self._is_looped:
            return Matrix({at: entry(*at) for at in itertools.product(*map(range, shape))})
        made = Matrix(arrays.Variable(arrays.undefined(SCALARS[self.scalar], shape)))
        with arrays.each_index(shape) as numbers:
            at = tuple(map(typed, numbers))
            made[at] = entry(*at)
        return made

    def reader(self, m: Tensor) -> Callable[..., Any]:
        """A function that reads a vector or a matrix at indices which are sure to be in range."""
        if not self._is_looped:
            return lambda *at: indexing.part(m, *at)
        array = array_of(m)
        return lambda *at: typed(arrays.part_of(array, [*map(_node, at)]))

    def result(self, generic: type[_T], entry: Callable[..., Any], axes: int = 2) -> _T:
        """The vector or the square matrix of `entry` at each index."""
        return self.shaped(generic, entry, (self.n,) * axes)

    def shaped(self, generic: type[_T], entry: Callable[..., Any], shape: Sequence[int]) -> _T:
        held = self.matrix(entry, shape).held
        if isinstance(held, dict):
            return build(generic, shape, held.values())
        return from_array(generic, held.get())

    def fold(self, join: Callable[[Any, Any], Any], identity: Any, terms: Iterable[Any]) -> Any:
        """Joins the terms of a generator over these ranges, from the first to the last."""
        if not self._is_looped:
            return functools.reduce(join, [*terms] or [identity])
        total = arrays.Variable(node_for(identity))
        for term in terms:
            total.set(node_for(join(typed(total.get()), term)))
        return typed(total.get())

    def repeat(
        self, step: Callable[[], None], test: Callable[[], Any], most: int, *state: Matrix
    ) -> None:
        """Change some matrices while a test holds. In a kernel this is always a real loop."""
        if not self._is_symbolic:
            for _ in itertools.takewhile(lambda _: test(), range(most)):
                step()
            return
        small = [matrix.held for matrix in state if isinstance(matrix.held, dict)]

        def entries() -> tuple[Any, ...]:
            return tuple(tuple(held.values()) for held in small)

        def read() -> None:
            for held, values in zip(small, carried.get(), strict=True):
                held.update(zip(list(held), values, strict=True))

        def goes_on() -> Any:
            read()
            return test() & (turns.get() < most)

        carried, turns = builders.BuilderVariable(entries()), builders.BuilderVariable(Int32(0))
        with builders.loop_while(goes_on):
            step()
            carried.set(entries())
            turns.set(turns.get() + 1)
        read()
