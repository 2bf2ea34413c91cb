"""Registers and stages `@viewdef`s and `@invariant`s, which are together called definitions.

A definition is a function of one row, and belongs to that row's relation. One whose class is not
yet defined waits in `_waiting`.
"""

from __future__ import annotations

import dataclasses
import functools
import sys
import weakref
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any, Literal, TypeVar, cast

from relalg.constraints.orders import compare_rows
from relalg.frontend.specialiser import Resolve, Specialiser, Tables
from relalg.frontend.static_arguments import NO_ARGUMENTS, ArgumentKey
from relalg.staging import ir
from relalg.staging.analysis.effects import Effects, effects_of
from relalg.staging.analysis.stencils import Stencils
from relalg.staging.errors import EffectError, SchemaError, StagingError
from relalg.staging.ir.dialects import Emit, Fresh, Site, Yield
from relalg.staging.ir.nodes import changed
from relalg.staging.ir.types import NO_ROW, Column, Table
from relalg.staging.passes.cse import eliminate_common_values
from relalg.staging.passes.dce import eliminate_dead_code
from relalg.staging.passes.pipeline import ir_pass
from relalg.staging.passes.rebuild import rebuild
from relalg.staging.source import defined_at
from relalg.staging.stage import Staged, stage
from relalg.staging.tracing.symbols import describe
from relalg.staging.tracing.trace import current
from relalg.typed import kinds
from relalg.typed.fields import column_of, fields_of
from relalg.typed.relations import Relation

_R = TypeVar("_R", bound=Relation)
Role = Literal["viewdef", "invariant"]


class Definition(Specialiser[ArgumentKey, Staged]):
    """A viewdef or an invariant, with its staged variant for each table."""

    warns_of_restaging = False

    def __init__(self, role: Role, function: Callable[..., None], maker: CodeType) -> None:
        """`maker` is the code in which it is decorated."""
        if not callable(function) or type(function).__module__.startswith("relalg."):
            raise StagingError(f"@{role} goes on a function, not on a {describe(function)}")
        super().__init__(function)
        self.role, self._maker, self.position = role, maker, defined_at(function)
        if self.signature.others or self.signature.row.name not in self.signature.written:
            raise SchemaError(
                f"@{role} goes on a function of one row, annotated with its relation, as in "
                f"def {self.name}(t: Row[Tris])\n{self.position.quote()}"
            )

    def attach(self) -> bool:
        """Add this to its relation's definitions, in place of any earlier version of itself. Return
        False if the relation's class does not exist yet."""
        try:
            relation = self.signature.relation()
        except SchemaError:  # the class is yet to be defined
            return False
        if relation is None:
            raise SchemaError(f"the row of {self.name} is of no relation\n{self.position.quote()}")
        names = (getattr(self.function, key, id(self)) for key in ("__module__", "__qualname__"))
        cells = map(id, getattr(self.function, "__closure__", None) or ())
        known = vars(relation).get("__definitions__", {})
        name = (*names, *cells)
        kept = {key: x for key, x in known.items() if key[0] != name or self._stands_beside(x)}
        relation.__definitions__ = kept | {(name, self.position): self}
        _defining.add(relation)
        return True

    def _stands_beside(self, earlier: Definition) -> bool:
        """Whether one of the same name is another definition, and not this one made before.

        A notebook compiles each statement of a cell by itself, so there only `_` is sure to be.
        """
        ours, theirs = self.position, earlier.position
        is_elsewhere = ours.file == theirs.file and ours.line != theirs.line
        return is_elsewhere and (self._maker is earlier._maker or self.name == "_")

    def staged(self, table: Table, resolve: Resolve) -> Staged:
        return self.variant((table,), NO_ARGUMENTS, resolve)

    def stage(self, tables: Tables, key: ArgumentKey, resolve: Resolve) -> Staged:
        def arguments(_: object) -> tuple[list[Any], dict[str, Any]]:
            current().role = self.role
            return [], {}

        rules = functools.partial(self._rules, resolve)
        return stage(self.name, self.function, tables[0], arguments, resolve, rules)

    def _rules(self, resolve: Resolve, program: ir.Program) -> tuple[ir.Program, Effects]:
        """Lower a traced definition, and refuse what a definition may not do."""
        program = compare_rows(_yielding(program, resolve))
        effects, stencils = effects_of(program), Stencils(program)
        for access in effects.accesses:
            if access.changes:
                problem = f"may only read, but this changes {access.target}"
                raise EffectError(
                    f"the {self.role} {self.name} {problem}\n{access.position.quote()}"
                )
        for node in ir.walk(program.body):
            is_data = isinstance(node, ir.LoadField) and not isinstance(node.type, Table)
            if self.role == "viewdef" and is_data:
                problem = "may read only keys. To choose rows by their data, use where()"
            elif isinstance(node, ir.Print | ir.Cell | ir.LoadGlobal):
                problem = "may not print, read a global or compute a cell"
            elif isinstance(node, ir.LoadField | ir.ForEach) and stencils.of(node.args[0]) is None:
                problem = "may reach rows only by a fixed number of keys and queries"
            else:
                continue
            raise EffectError(f"the {self.role} {self.name} {problem}\n{node.position.quote()}")
        return program, effects


_waiting: list[Definition] = []
_defining = weakref.WeakSet[type[Relation]]()
_registered = [0]
_MOST_WAITING = 256


def version() -> int:
    """Give a number that changes whenever a definition is made."""
    return _registered[0]


def _register(role: Role, function: Callable[..., None]) -> None:
    definition = Definition(role, function, sys._getframe(2).f_code)
    _registered[0] += 1
    if not definition.attach():
        _waiting[:] = [*_waiting[-_MOST_WAITING:], definition]


def viewdef(body: Callable[[_R], None]) -> Callable[[_R], None]:
    """A view holds each row that a function like this emits, for any row of its relation."""
    _register("viewdef", body)
    return body


def invariant(body: Callable[[_R], None]) -> Callable[[_R], None]:
    """The asserts of this function hold on every row of its relation. Operations must keep that."""
    _register("invariant", body)
    return body


def definitions_of(table: Table) -> list[Definition]:
    _waiting[:] = [definition for definition in _waiting if not definition.attach()]
    owners = reversed(table.relation.__mro__)
    return [each for owner in owners for each in vars(owner).get("__definitions__", {}).values()]


def defining_relations() -> list[type[Relation]]:
    _waiting[:] = [definition for definition in _waiting if not definition.attach()]
    return list(_defining)


def view_slots(view: Table) -> list[tuple[Column, int]]:
    """The keys that identify a view's row, and by which its rows are ordered."""
    found = []
    for column in (column_of(field) for field in fields_of(view.relation)):
        leaves = kinds.leaves(column.kind)
        if any(isinstance(leaf, kinds.KeyKind) for leaf in leaves):
            if any(getattr(leaf, "nullable", True) for leaf in leaves):
                raise SchemaError(
                    f"{column} is a key of a view, so it may not hold None or numbers"
                )
            found += [(column, slot) for slot in range(len(leaves))]
    if not found:
        raise SchemaError(f"the view {view} needs at least one key")
    return found


@ir_pass
def _yielding(program: ir.Program, resolve: Resolve) -> ir.Program:
    """Replace each `Emit` by variables that collect the row's keys, and a `Yield` of those wherever
    the emit's block is left."""
    slots: dict[Site, dict[tuple[Column, int], ir.Variable]] = {}
    for node in ir.walk(program.body):
        if isinstance(node, Emit):
            kind = {p: cast(Table, p[0].slots[p[1]]) for p in view_slots(node.site.table)}
            slots[node.site] = {place: ir.Variable(resolve(kind[place])) for place in kind}

    def replace(_: ir.Node, node: ir.Node) -> list[ir.Node]:
        if not (isinstance(node, ir.LoadField | ir.StoreField) and isinstance(node.args[0], Fresh)):
            return [node]
        variable = slots[node.args[0].site].get((node.column, node.slot))
        if variable is None:
            raise EffectError(
                f"{program.name} may set only a view's keys. Set {node.column} in a kernel\n"
                + node.position.quote()
            )
        if isinstance(node, ir.LoadField):
            return [ir.Read(node.type, variable, position=node.position)]
        return [ir.Assign(variable, args=node.args[1:], position=node.position)]

    def closing(site: Site) -> list[ir.Node]:
        keys = tuple(ir.Read(variable.type, variable) for variable in slots[site].values())
        return [*keys, Yield(site.table, args=keys, position=site.position)]

    def block(nodes: ir.Block, open_: dict[Site, set[ir.Label]]) -> Iterator[ir.Node]:
        """`open_` has the scopes entered since each site."""
        outer, open_ = set(open_), dict(open_)
        for node in nodes:
            if isinstance(node, Emit):
                open_[node.site] = set()
                for variable in slots[node.site].values():
                    yield ir.Assign(variable, args=(ir.Const(variable.type, NO_ROW),))
            elif isinstance(node, ir.Leave):
                left = (site for site, labels in open_.items() if node.label not in labels)
                yield from (*(each for site in left for each in closing(site)), node)
                return
            else:
                entered = {node.label} if isinstance(node, ir.Scope) else set()
                inner = {site: labels | entered for site, labels in open_.items()}
                blocks = tuple(tuple(block(each, inner)) for each in node.blocks)
                yield changed(node, node.args, blocks) if blocks else node
        for site in [site for site in open_ if site not in outer]:
            yield from closing(site)

    body = tuple(block(rebuild(program, replace).body, {}))
    program = eliminate_dead_code(eliminate_common_values(dataclasses.replace(program, body=body)))
    for node in ir.walk(program.body):
        is_unset = isinstance(node, Yield) and any(isinstance(x, ir.Const) for x in node.args)
        if is_unset or isinstance(node, Fresh):
            raise StagingError(
                f"in {program.name}: the row from this emit needs each of its keys set, under one "
                f"name, and has no other use\n{node.position.quote()}"
            )
    return program
