"""Groups from a file that numbers them separately in each dimension.

Surface 1 and volume 1 have nothing in common but the number. The group "1" holds both, and each
is also a group of its own, "1:surface" and "1:volume". Those names are all that marks "1" as
merged, so the mark passes through any copy of the groups and through a written file.
"""

from collections.abc import Collection, Mapping
from typing import Any

from numpy.typing import NDArray

from relalg.io._kinds import Groups, positions_by_value

_PARTS = ("point", "curve", "surface", "volume")
_DIMENSIONS = {"vertex": 0, "line": 1, "tetra": 3, "pyramid": 3, "wedge": 3, "hexahedron": 3}


def groups_of_tags(tags: Mapping[str, NDArray[Any]]) -> Groups:
    """A group for each number, given the number of each cell by kind, and of each "vertex".

    Formats with no way to leave the number out put 0 everywhere, so such a kind is in no group.
    """
    groups: Groups = {}
    for kind, values in tags.items():
        if values.any():
            for tag, rows in positions_by_value(values).items():
                groups.setdefault(str(tag), {})[kind] = rows
    return with_parts(groups)


def with_parts(groups: Groups, *, whole: Collection[str] = ()) -> Groups:
    """Add a group for each dimension of any that has several, unless it is meant to be `whole`."""
    found = dict(groups)
    for name, kinds in groups.items():
        dimensions = sorted(set(map(dimension_of, kinds)))
        if len(dimensions) == 1 or name in whole:
            continue
        for dimension in dimensions:
            part = f"{name}:{_PARTS[dimension]}"
            while part in found:  # the file has a group of that name
                part += "'"
            found[part] = {k: rows for k, rows in kinds.items() if dimension_of(k) == dimension}
    return found


def dimension_of(kind: str) -> int:
    return _DIMENSIONS.get(kind, 2)
