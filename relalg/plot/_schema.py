"""A diagram of tables and the keys between them."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from os import PathLike
from typing import TYPE_CHECKING

from relalg.displays.outlines import TableOutline, outline, outlines_of
from relalg.plot import _canvas
from relalg.runtime.context import context_of
from relalg.staging.errors import SchemaError
from relalg.store import Store
from relalg.typed.relations import Relation, table_of

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# Across, the unit is a character's width; down, it is a line's height. Here they are in inches.
_POINTS, _CHARACTER, _LINE = 9, 0.0755, 0.22
_LANE = 0.5


def schema(
    relations: Store | type[Relation] | Iterable[type[Relation]],
    *,
    ax: Axes | None = None,
    out: str | PathLike[str] | None = None,
) -> Axes:
    """Draw a box for each table, and an arrow from each key to its table. Return the axes.

    Given relations and not a store, it also draws those that their keys lead to.
    """
    tables = _outlines(relations)
    texts = [_texts(table) for table in tables]
    keys = [
        (box, line, _find(tables, target))
        for box, table in enumerate(tables)
        for line, member in enumerate(table.lines, 1)
        for target in member.targets
    ]
    # The boxes stand in a row. Arrows rise beside them and cross above, so none passes a box.
    routes = list(dict.fromkeys((box, target) for box, _, target in keys))
    widths = [max(map(len, lines)) + 2 for lines in texts]
    gaps = [3 + 1.5 * sum(source == box for source, _ in routes) for box in range(len(tables))]
    lefts = [0.0, *itertools.accumulate(w + gap for w, gap in zip(widths, gaps, strict=True))]
    top, bottom = -1.5 - _LANE * len(tables), max(map(len, texts)) + 0.5
    size = ((lefts[-1] + 1) * _CHARACTER, (bottom - top) * _LINE)

    is_new, ax = ax is None, _canvas.axes(ax, out, size)
    from matplotlib.patches import Rectangle

    ax.set(xlim=(-1, lefts[-1]), ylim=(bottom, top), aspect=_LINE / _CHARACTER)
    ax.set_axis_off()
    if is_new:
        ax.set_position((0, 0, 1, 1))
    ax.apply_aspect()
    points = _POINTS * ax.bbox.width / ax.figure.dpi / size[0]
    for box, (left, width, lines) in enumerate(zip(lefts, widths, texts, strict=False)):
        ax.add_patch(Rectangle((left, 0), width, 1, color=f"C{box}", alpha=0.3))
        ax.add_patch(Rectangle((left, 0), width, len(lines), fill=False, edgecolor=f"C{box}"))
        for y, text in enumerate(lines):
            font = {"family": "monospace", "size": points, "weight": "normal" if y else "bold"}
            ax.text(left + 1, y + 0.5, text, font, va="center", parse_math=False)
    for box, line, target in keys:
        right, colour = lefts[box] + widths[box], f"C{target}"
        riser = right + 1.5 * (1 + [t for source, t in routes if source == box].index(target))
        lane, middle = -1.2 - _LANE * target, lefts[target] + widths[target] / 2
        xs, ys = [right, riser, riser, middle, middle], [line + 0.5, line + 0.5, lane, lane, -0.3]
        ax.plot(xs, ys, color=colour, linewidth=1.2, marker="o", markevery=[0], markersize=3)
        ax.fill([middle - 0.6, middle + 0.6, middle], [-0.5, -0.5, 0], color=colour)
    _canvas.save(ax, out)
    return ax


def _outlines(relations: Store | type[Relation] | Iterable[type[Relation]]) -> list[TableOutline]:
    if isinstance(relations, Store):
        tables = outlines_of(context_of(relations))
    else:
        given = [relations] if not isinstance(relations, Iterable) else relations
        tables = [outline(table) for table in dict.fromkeys(map(table_of, given))]
    if not tables:
        raise SchemaError("there are no tables to draw")
    for table in tables:  # which grows
        for target in (target for line in table.lines for target in line.targets):
            if not any(issubclass(other.relation, target) for other in tables):
                tables.append(outline(table_of(target)))
    return tables


def _find(tables: list[TableOutline], target: type[Relation]) -> int:
    """A key to a base class leads to its subclass, unless the base is there itself."""
    relations = [table.relation for table in tables]
    if target in relations:
        return relations.index(target)
    return next(i for i, relation in enumerate(relations) if issubclass(relation, target))


def _texts(table: TableOutline) -> list[str]:
    width = max((len(line.name) for line in table.lines), default=0)
    heading = f"{table.name} ({table.size})" if table.size else table.name
    return [heading, *(f"{line.name:<{width}}  {line.kind}" for line in table.lines)]
