"""Writes the C data for the spatial indexes of joins, as runtime/joins.h declares it."""

from __future__ import annotations

from relalg.export._contents import Enumerator, LibraryContents
from relalg.export._initialisers import NONE, listed, named, pointer
from relalg.export._spelling import literal
from relalg.export._tasks import RuntimeWord, Tasks
from relalg.primitives import grouping, scan, sorting
from relalg.primitives.workspace import Workspace
from relalg.spatial import cells, log, sides, trees
from relalg.spatial.cells import BinningPlan, CellCover
from relalg.spatial.index_state import ESCAPED, IndexState
from relalg.spatial.sides import Members, Side
from relalg.spatial.trees import Volumes
from relalg.staging.errors import DeviceError


def side_of(
    c: LibraryContents, tasks: Tasks, space: Workspace, members: Members, role: int
) -> Side:
    table, subset = members.rows.table, c.set_of(members.subset)
    tasks.supply(space, sides.POSITIONS[role], RuntimeWord.POSITIONS, c.tables[table])
    tasks.supply(space, sides.MEMBERS[role], RuntimeWord.MEMBERS, subset)
    return Side(table, role, subset != NONE, tasks.is_moved(table))


def side_record(c: LibraryContents, members: Members) -> str:
    return named(table=c.tables[members.rows.table], set=c.set_of(members.subset))


def log_record(tasks: Tasks, space: Workspace, width: int) -> str:
    return named(
        items=tasks.array(space, grouping.ungrouped(width)), length=tasks.counter(space, log.LENGTH)
    )


def sorter_record(tasks: Tasks, space: Workspace, width: int, *, only_groups: bool = False) -> str:
    arrays = {
        "grouped": grouping.grouped(width),
        "sorted": sorting.in_order(width),
        "counts": scan.COUNTS,
        "starts": grouping.STARTS,
        "ranks": grouping.RANKS,
        "partitioned": grouping.partitioned(width),
    }
    programs = {
        "count": grouping.partition(width, places=False),
        "sum": grouping.sum_chunks(),
        "place": grouping.partition(width, places=True),
        "finish": grouping.finish(width),
    }
    if not only_groups:
        programs |= {"rank": sorting.rank(width), "merge": sorting.merge(width)}
    return named(
        **{name: tasks.array(space, column) for name, column in arrays.items()},
        **{name: tasks.routine(space, program) for name, program in programs.items()},
        found=tasks.counter(space, grouping.FOUND),
    )


class ExportedIndex:
    """An index on one set. Joins say what they need of it before it is described."""

    def __init__(
        self, contents: LibraryContents, tasks: Tasks, state: IndexState, number: int
    ) -> None:
        if isinstance(state.staged, CellCover) and any(state.staged.period):
            raise DeviceError(f"{state.staged.name} has a period, so it cannot be exported")
        self._c, self._tasks, self._members = contents, tasks, state.members
        self.staged, self.number = state.staged, number
        self.space = Workspace(state.space.context, self.staged.name)
        self.side = side_of(contents, tasks, self.space, state.members, 0)
        self.plans = Enumerator[BinningPlan]()
        self.is_ordered = False
        self.can_escape = not isinstance(self.staged, CellCover) or self.staged.can_escape

    def record(self) -> str:
        tasks, space, staged, side = self._tasks, self.space, self.staged, self.side
        read = (access.target for part in staged.parts for access in part.effects.accesses)
        members = self._grid(staged) if isinstance(staged, CellCover) else {}
        if isinstance(staged, Volumes) and self.is_ordered:
            members = self._tree(staged)
        if self.can_escape:
            members["list_escaped"] = tasks.routine(space, staged.list_escaped(side))
        return named(
            name=literal(staged.name),
            side=side_record(self._c, self._members),
            watch=tasks.watch(read, [side.table], self._c.set_of(self._members.subset)),
            describe=tasks.routine(space, staged.describe_rows(side)),
            seen=tasks.counter(
                space, cells.SEEN if isinstance(staged, CellCover) else trees.ESCAPES
            ),
            described=tasks.array(space, staged.described),
            escaped=tasks.array(space, ESCAPED),
            log=log_record(tasks, space, 1),
            **members,
        )

    def _grid(self, staged: CellCover) -> dict[str, object]:
        grid = pointer(
            "grid_info",
            axes=staged.axes,
            bins=staged.bins or 0,
            is_range=staged.is_range,
            corners=self._tasks.array(self.space, grouping.ungrouped(2)),
            plans=listed("plan_info", (self._plan(staged, plan) for plan in self.plans)),
        )
        if not self.plans:
            return {"grid": grid}
        return {"grid": grid, "sorter": sorter_record(self._tasks, self.space, 2, only_groups=True)}

    def _plan(self, staged: CellCover, plan: BinningPlan) -> str:
        if plan.is_corner:
            programs = [staged.list_corners(self.side, plan), staged.enter_corners(plan)]
        else:
            programs = [staged.enter_cells(self.side, plan, places) for places in (False, True)]
        first, second = (self._tasks.routine(self.space, program) for program in programs)
        return named(
            is_dense=plan.is_dense,
            is_corner=plan.is_corner,
            first=first,
            second=second,
            entries=self._tasks.array(self.space, staged.entries(plan)),
        )

    def _tree(self, staged: Volumes) -> dict[str, object]:
        tasks, space = self._tasks, self.space
        arrays = {
            "samples": staged.samples,
            "codes": grouping.ungrouped(4),
            "leaves": trees.LEAVES,
            "nodes": staged.nodes,
        }
        programs = {
            "sample": staged.sample(self.side),
            "encode": staged.encode(self.side),
            "keep_order": staged.keep_order(),
            "wear": staged.wear(),
            "fit_leaves": staged.fit(is_lowest=True),
            "fit": staged.fit(is_lowest=False),
        }
        tree = pointer(
            "tree_info",
            axes=len(staged.samples.slots),
            real_size=staged.real.dtype.itemsize,
            wear_counter=tasks.counter(space, trees.WEAR),
            **{name: tasks.array(space, column) for name, column in arrays.items()},
            **{name: tasks.routine(space, program) for name, program in programs.items()},
        )
        return {"tree": tree, "sorter": sorter_record(tasks, space, 4)}
