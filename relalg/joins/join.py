"""The public `Join` class and the `@join` decorator."""

from __future__ import annotations

import functools
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Concatenate, Generic, NamedTuple, Self

from typing_extensions import ParamSpec, TypeVar

from relalg.algebra.set_data import SetData
from relalg.algebra.sets import Set, as_set, data_of
from relalg.frontend.specialiser import Decorated, Resolve, Specialiser, Tables
from relalg.frontend.static_arguments import ArgumentKey, weakly_held
from relalg.joins.body import JoinBody
from relalg.joins.explain import explain
from relalg.joins.session import Session
from relalg.kernels.kernel import Code, Kernel
from relalg.kernels.variants import check_primary_keys
from relalg.runtime.launch import versions_among
from relalg.runtime.steps import JoinStep, Step
from relalg.spatial.index_state import IndexState
from relalg.spatial.indexes import Index, IndexSpecialiser, index_specialiser
from relalg.staging.capture.convert import keep_source
from relalg.staging.errors import EffectError, SchemaError, StagingError
from relalg.staging.ir.types import Table
from relalg.staging.source import defined_at, user_depth
from relalg.staging.stage import Staged
from relalg.staging.tracing.symbols import describe
from relalg.staging.tracing.trace import active
from relalg.storage.versions import check
from relalg.typed.relations import Relation
from relalg.typed.scalars import Bool
from relalg.typed.schemas import is_view

_A = TypeVar("_A", bound=Relation)
_P = ParamSpec("_P")
_Rest = ParamSpec("_Rest", default=...)
_Own = TypeVar("_Own", bound=Relation, default=Any)
_Other = TypeVar("_Other", bound=Relation, default=Any)
_R_contra = TypeVar("_R_contra", bound=Relation, contravariant=True)
_B_contra = TypeVar("_B_contra", bound=Relation, contravariant=True)
_MOST_SESSIONS = 64  # for one pair of sets


class JoinSpecialiser(Specialiser[ArgumentKey, JoinBody]):
    """Stages a join's body. The joins that `using` derives from one join share it."""

    row_messages = ("the left side of {} is rows", "the right side of {} is rows")
    warns_of_restaging = False  # `_Sessions` does, once for the body and the indexes together
    keep: Callable[..., Any] | None = None

    def stage(self, tables: Tables, key: ArgumentKey, resolve: Resolve) -> JoinBody:
        (left, right), build = tables, functools.partial(self.signature.build, key)
        body = JoinBody(self.name, self.function, self.keep, (left, right), build, resolve)
        for site in body.sites:
            if is_view(site.table):
                raise EffectError(
                    f"the rows of the view {site.table} come from its viewdef, so {self.name} "
                    f"cannot {site.verb} them\n{site.position.quote()}\nUse a plain Relation"
                )
        check_primary_keys(body.staged)
        return body


class StagedJoin(NamedTuple):
    """The staged body and the indexes that one call runs. It keeps the code that it was
    made with."""

    session: Session
    states: tuple[IndexState, ...]
    may_build: tuple[bool, ...]
    verify: bool

    @property
    def parts(self) -> list[Staged]:
        indexed = (part for state in self.states for part in state.staged.parts)
        return [*self.session.body.parts, *indexed]

    @property
    def outputs(self) -> list[tuple[str, Table]]:
        return list({(site.verb, site.table): None for site in self.session.body.sites})

    def run(self, numbers: Sequence[Any]) -> None:
        self.session.run(numbers, self.states, self.may_build, verify=self.verify)


class _Sessions:
    """The cache of a join's sessions, for one choice of indexes.

    The left index keeps it, so it refers to no index and holds its join weakly: a reference cycle
    would keep all that their functions refer to, stores included, until the collector ran.
    """

    def __init__(self) -> None:
        self.join: Callable[[], Any] = lambda: None
        self.last_parts: list[Staged] = []
        self.by_sets = weakref.WeakKeyDictionary[
            SetData, weakref.WeakKeyDictionary[SetData, dict[ArgumentKey, Session]]
        ]()


class Join(Decorated[JoinSpecialiser], Generic[_R_contra, _B_contra, _P]):
    """Call it with two sets, and the function's other arguments, to run it for every pair.

    Given one set twice, it meets each unordered pair once, the lower id first, and each row with
    itself.
    """

    def __init__(self, body: Callable[..., None]) -> None:
        if not callable(body) or isinstance(body, Kernel | Join):
            raise StagingError(f"@join goes on a function, not on a {describe(body)}")
        super().__init__(JoinSpecialiser(body))
        self._indexes: tuple[Index[Any], ...] = ()
        self._verify = False
        self._plain: Self | None = None  # the join that `using` was first called on
        self._sessions = _Sessions()

    def __repr__(self) -> str:
        using = " using {} and {}".format(*self._indexes) if self._indexes else ""
        return f"<join {self._specialiser.name}{using}>"

    def __reduce__(self) -> str | tuple[Any, ...]:
        """Pickle it by name, like a function. Its indexes are made anew, with no data."""
        if self._plain is None:
            return super().__reduce__()
        pairs = zip(self._indexes, map(index_specialiser, self._indexes), strict=True)
        makers = [functools.partial(type(index), x.function, **x.options) for index, x in pairs]
        is_shared = self._indexes[0] is self._indexes[1]
        return _with_indexes, (self._plain, makers[: 2 - is_shared], self._verify)

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def using(
        self, left: Index[_R_contra], right: Index[_B_contra], *, verify: bool = False
    ) -> Self:
        """The same join, meeting only the pairs that two indexes allow.

        With `verify`, each call also scans every pair, and refuses to go on if one would be missed.
        """
        for i, index in enumerate((left, right)):
            self._check_index(i, index)
        first, second = index_specialiser(left), index_specialiser(right)
        if len({first.builds, second.builds} - {None}) != 1:
            raise StagingError(
                f"{left} and {right} do not go together. Use a BVH on both sides, or a SpatialHash "
                "on both, or one of those and a Scan"
            )
        # A call in a loop finds what it compiled the last time round.
        key: Any = type(self), self._specialiser, weakref.ref(second), bool(verify)
        sessions = first.memo.once(key, _Sessions)
        new: Self | None = sessions.join()
        if new is None:
            new = object.__new__(type(self))
            vars(new).update(vars(self))
            new._indexes, new._verify, new._plain = (left, right), bool(verify), self._plain or self
            new._sessions, sessions.join = sessions, weakref.ref(new)
        return new

    def _check_index(self, i: int, index: object) -> None:
        if not isinstance(index, Index):
            raise StagingError(
                f"using() takes a BVH, a SpatialHash or a Scan for each side, not {describe(index)}"
            )
        try:
            ours = self._specialiser.signature.relation(i)
            theirs = index_specialiser(index).signature.relation()
        except SchemaError:  # a class is yet to be defined, so the call will check
            return
        if ours and theirs and not (issubclass(ours, theirs) or issubclass(theirs, ours)):
            raise StagingError(
                f"{index} is for rows of {theirs.__name__}, but the {('left', 'right')[i]} side of "
                f"{self._specialiser.name} is rows of {ours.__name__}"
            )

    def keep_if(self, test: Callable[[_A], Bool]) -> Callable[[_A], Bool]:
        """Keep the rows that `merge` does not reach, where `test` holds. It may write its row."""
        if not callable(test):
            raise StagingError(f"keep_if goes on a function, not on a {describe(test)}")
        keep_source(test)
        self._specialiser.keep, self._specialiser.variants = test, {}
        return test

    def __call__(
        self, left: Set[_R_contra], right: Set[_B_contra], /, *args: _P.args, **kwargs: _P.kwargs
    ) -> None:
        name, sides = self._specialiser.name, self._sides(left, right)
        context, subsets = sides[0].context, sides[0].versions + sides[1].versions
        shape, numbers = self._specialiser.signature.split(context, args, kwargs)

        def search(_kept: object = weakly_held(shape)) -> StagedJoin:
            return self._search(*sides, shape)

        def steps() -> list[Step]:
            search()  # a mistake should show now
            using = " using {} and {}".format(*self._indexes) if self._indexes else ""
            versions = subsets + versions_among(numbers)
            heading = f"{name} over {' and '.join(map(_described, sides))}{using}"
            return [JoinStep(heading, search, tuple(numbers), versions)]

        context.perform("a join", lambda: search().run(numbers), steps)

    def explain(
        self,
        left: Set[_R_contra],
        right: Set[_B_contra],
        /,
        *args: Any,
        code: Code | None = None,
        **kwargs: Any,
    ) -> str:
        """Its effects, its indexes, and how its pairs are found and run; or else its `code`.

        No pair is run, but the indexes are built. Arguments that are all plain numbers may be left
        out.
        """
        sides, signature = self._sides(left, right), self._specialiser.signature
        context, plain = sides[0].context, signature.plain()
        args = tuple(kind() for kind in plain) if plain and not args and not kwargs else args
        shape, numbers = signature.split(context, args, kwargs)
        with context.access("inspecting a join"):
            session, states, may_build, _ = self._search(*sides, shape)
            return explain(session, numbers, states, may_build, code)

    def _sides(self, left: Set[Any], right: Set[Any]) -> tuple[SetData, SetData]:
        """Check that the join may be given these sets here."""
        name = self._specialiser.name
        if active.trace is not None:
            raise StagingError(f"the join {name} is called inside a kernel. Call it from the host")
        context = data_of(as_set(name, left)).context
        context.executor.check_alone(f"the join {name}")
        sides = data_of(left), data_of(as_set(name, right))
        if sides[1].context is not context:
            raise SchemaError(f"{name} is given sets of two stores")
        check(sides[0].versions + sides[1].versions, f"a set that {name} is given")
        return sides

    def _search(self, left: SetData, right: SetData, shape: ArgumentKey) -> StagedJoin:
        indexes = list(map(index_specialiser, self._indexes))
        may_build = tuple(index.builds is not None for index in indexes)
        session, states = self._session(left, right, shape), _states(indexes, (left, right))
        if states:  # this may stage more, which must see the names as they are now
            states[0].staged.meet(states[1].staged, left.context.storage.resolve)
        search = StagedJoin(session, states, may_build, self._verify)
        earlier, self._sessions.last_parts = self._sessions.last_parts, search.parts
        if earlier != self._sessions.last_parts:
            self._specialiser.restagings.note(earlier)
        return search

    def _session(self, left: SetData, right: SetData, shape: ArgumentKey) -> Session:
        context, sets = (
            left.context,
            [(over.rows, over.subset) for over in (left, right)],
        )
        tables = left.rows.table, right.rows.table
        body = self._specialiser.variant(tables, shape, context.storage.resolve)
        by_right = self._sessions.by_sets.setdefault(left, weakref.WeakKeyDictionary())
        known = by_right.setdefault(right, {})
        if shape not in known or known[shape].body is not body:
            for old in list(known)[:-_MOST_SESSIONS]:
                del known[old]
            if left is right:
                self._warn_of_one_side(body)
            known[shape] = Session(context, body, sets, is_self=left is right)
        return known[shape]

    def _warn_of_one_side(self, body: JoinBody) -> None:
        where = defined_at(self._specialiser.function)
        for column, roles in body.argmins.items():
            if len(roles) == 1:
                message = (
                    f"{body.name} meets each pair of a set with itself only once, so its argmin of "
                    f"{column} sees only rows with {'lower' if 1 in roles else 'higher'} ids. Add "
                    f"the same block for the other row\n{where.quote()}"
                )
                warnings.warn(message, UserWarning, stacklevel=user_depth())


def _states(indexes: Sequence[IndexSpecialiser], sets: Sequence[SetData]) -> tuple[IndexState, ...]:
    """Return each index's state for its set.

    A `Scan` describes its rows for the kind of structure that the other side builds.
    """
    kinds = [index.builds for index in indexes if index.builds]
    return tuple(index.state(over, kinds[0]) for index, over in zip(indexes, sets, strict=False))


def _described(over: SetData) -> str:
    return f"{over.rows.table}" if over.ids is None else f"{over.count} rows of {over.rows.table}"


def _with_indexes(
    plain: Join[Any, Any, ...], makers: Sequence[Callable[[], Index[Any]]], verify: bool
) -> Join[Any, Any, ...]:
    indexes = [make() for make in makers]
    return plain.using(indexes[0], indexes[-1], verify=verify)


def join(body: Callable[Concatenate[_Own, _Other, _Rest], None]) -> Join[_Own, _Other, _Rest]:
    """Make a join of a function whose first two parameters are rows."""
    return Join(body)
