"""Nastran bulk data (.bdf, .nas, .fem): cards of fields, in columns or between commas.

meshio reads the GRID and element cards. They are first restated with commas and only the fields
of the mesh, since it skips elements in wide columns, and takes a shell's angle for a node.
"""

import re
from collections.abc import Iterator
from io import StringIO
from pathlib import Path

import numpy as np

from relalg.io._blocks import CellBlocks, reading, unsupported
from relalg.io._decks import check_distinct, expanded
from relalg.io._mesh_data import MeshData
from relalg.staging.errors import DataError

_COMMENT = re.compile(r"\$.*|^[ \t]*(?:#|//).*", re.MULTILINE)
_INCLUDE = re.compile(r"^[ \t]*include[ \t]+(?P<file>'[^']*'|.+)", re.MULTILINE | re.IGNORECASE)
_BEGIN = re.compile(r"^[ \t]*BEGIN\s+BULK.*", re.MULTILINE)
_END = re.compile(r"^[ \t]*ENDDATA", re.MULTILINE)
# For each card, one of its shape that meshio knows, and its count of corners.
_ELEMENTS = {
    **dict.fromkeys(("CROD", "CBAR", "CBEAM", "CTUBE", "CONROD"), ("CROD", 2)),
    **dict.fromkeys(("CTRIA3", "CTRIAR", "CPLSTN3", "CPLSTS3", "CTRAX3"), ("CTRIA3", 3)),
    **dict.fromkeys(("CQUAD4", "CQUADR", "CSHEAR", "CPLSTN4", "CPLSTS4", "CQUADX4"), ("CQUAD4", 4)),
    **dict.fromkeys(("CPYRAM", "CPYRA"), ("CPYRAM", 5)),
    "CTETRA": ("CTETRA", 4),
    "CPENTA": ("CPENTA", 6),
    "CHEXA": ("CHEXA", 8),
}
_MAY_BE_QUADRATIC = ("CTETRA", "CPYRAM", "CPENTA", "CHEXA")
_OTHER_ELEMENTS = re.compile(r"C(TRI|TRAX|QUAD|TET|PYR|PENT|HEX|PLST|BEAM|BEND)\w*")


def read(path: Path) -> MeshData:
    import meshio

    with reading(path, "Nastran"):
        blocks = CellBlocks(path)
        nodes, elements = _restated(blocks, _bulk(path))
        if not nodes or not elements:
            raise blocks.error("there are no GRID cards or no elements.")
        try:
            mesh = meshio.nastran.read(
                StringIO("\n".join(["BEGIN BULK", *nodes, *elements, "ENDDATA"]))
            )
        except KeyError as error:
            raise blocks.error(f"an element has the undefined node {error.args[0]}.") from None
        check_distinct(path, mesh.points_id, "node")
        for block, properties in zip(mesh.cells, mesh.cell_data["nastran:ref"], strict=True):
            positions = blocks.add(block.type, block.data)
            for number in np.unique(properties[properties != 0]).tolist():
                blocks.cell_sets.setdefault(str(number), []).append(positions[properties == number])
        return blocks.mesh(mesh.points)


def _bulk(path: Path) -> str:
    text = expanded(path, _COMMENT, _INCLUDE).upper()
    begin, end = _BEGIN.search(text), _END.search(text)
    # A file that is meant to be included has neither line.
    if not end and (begin or text.rpartition("\n")[2].strip()):
        raise DataError(
            f"{path}: there is no ENDDATA, so the file seems cut short. Add that line if the file "
            "is whole, or else export it again."
        )
    return text[begin.end() if begin else 0 : end.start() if end else None]


def _cards(text: str) -> Iterator[list[str]]:
    card: list[str] = []
    for line in filter(str.strip, text.expandtabs(8).split("\n")):
        has_commas = "," in line[:16]
        name = (line.partition(",")[0] if has_commas else line[:8]).strip()
        width = 16 if "*" in name else 8
        if has_commas:
            fields = line.split(",")[1:]
            if len(fields) == 64 // width + 1 and not fields[-1].strip()[:1].isdigit():
                fields.pop()  # the mark of a continuation
        else:
            fields = [line[at : at + width] for at in range(8, 72, width)]
        if name[:1] not in ("", "+", "*"):
            if card:
                yield card
            card = [name.rstrip("* ")]
        card += [field.strip() for field in fields] + [""] * (64 // width - len(fields))
    if card:
        yield card


def _restated(blocks: CellBlocks, text: str) -> tuple[list[str], list[str]]:
    nodes: dict[str, None] = {}  # Nastran allows a card to be repeated exactly
    by_shape: dict[str, dict[str, None]] = {}
    for name, *fields in _cards(text):
        if name in ("GRID", "GRDSET") and fields[1].strip("0"):
            raise DataError(
                f"{blocks.path}: {name} {fields[0]} is in the coordinate system {fields[1]}, which "
                "is not supported. Export the nodes in the basic system."
            )
        if name == "GRID":
            xyz = ",".join(field or "0" for field in fields[2:5])
            nodes[f"GRID,{fields[0]},,{xyz.replace('D', 'E').replace('_', '?')}"] = None
        elif name in _ELEMENTS:
            shape, size = _ELEMENTS[name]
            label, number, *rest = [fields[0], "", *fields[1:]] if name == "CONROD" else fields
            if len(rest) < size or not all(rest[:size]):
                raise blocks.error(f"{name} {label} needs {size} nodes.")
            if shape in _MAY_BE_QUADRATIC and any(node.strip("0") for node in rest[size:]):
                raise unsupported(blocks.path, f"{name} with more than {size} nodes")
            card = ",".join([shape, label, number or "0", *rest[:size]])
            by_shape.setdefault(shape, {})[card] = None
        elif _OTHER_ELEMENTS.fullmatch(name):
            raise unsupported(blocks.path, name)
        elif name.startswith(("=", "BEGIN")):
            raise DataError(
                f"{blocks.path}: replicated cards and superelements are not supported. "
                "Export one mesh, with every card written out."
            )
        elif (first := name.split()[0].rstrip(";")) == "GRID" or first in _ELEMENTS:
            raise blocks.error(f"the fields of {first} must be in columns, or between commas.")
    return list(nodes), [card for cards in by_shape.values() for card in cards]
