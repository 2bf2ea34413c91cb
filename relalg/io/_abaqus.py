"""Abaqus and CalculiX (.inp): keyword lines, each followed by lines of data.

meshio reads the nodes and elements of each part. It keeps only the last *NODE section, knows few
element types and no instances, and puts sets on the wrong blocks, so those are dealt with here.
"""

import re
from dataclasses import dataclass, field
from io import StringIO
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from relalg.io._blocks import WHOLE, CellBlocks, reading, unsupported
from relalg.io._decks import check_distinct, check_last_cell, expanded
from relalg.io._kinds import Indices
from relalg.io._mesh_data import MeshData
from relalg.staging.errors import DataError

_COMMENT = re.compile(r"^[ \t]*\*\*.*\n?", re.MULTILINE)
_INCLUDE = re.compile(
    r"^[ \t]*(?:\*include|(?P<kept>\*(?:node|element|nset|elset)[ \t]*(?:,[^\n]*)?))"
    r"[ \t]*,[ \t]*input[ \t]*=(?P<file>[^,\n]+),?[ \t]*$",
    re.MULTILINE | re.IGNORECASE,
)
# A keyword line that ends in a comma may go on in the next.
_KEYWORD = re.compile(r"^[ \t]*\*((?:.*,[ \t]*\n(?=[^*\n]*=))*.*)", re.MULTILINE)
_LABEL = re.compile(r"^[ \t]*([^,\s]+)", re.MULTILINE)
_NODE = re.compile(r"^([^,\n]+),([^,\n]*)(?:,([^,\n]*))?(?:,([^,\n]*))?.*", re.MULTILINE)
_THREE = re.compile(r",[^,\n]*,[^,\n]*,[ \t]*[^,\s]")
_FLAT = r"(CPEG?|CPS|CG?AX|[AD]C(2D|AX)|COH(2D|AX)|(SF)?M3D|[RF]3D|D?S|STRI)"
_SOLID = r"(([ADE]|EM)?C3D|Q3D|COH3D|DCC3D|SC|CSS)"
# For each shape, a type that meshio knows, and all the types of that shape.
_TYPES = {
    "T3D2": r"(T[23]D2|RB?[23]D2|RAX2|[AD]C1D2|[SM]AX1|(B|PIPE)[23][13])[A-Z]*",
    "S3": _FLAT + r"3[A-Z]*",
    "S4": _FLAT + r"4([A-Z]+5?)?",
    "C3D4": _SOLID + r"4[A-Z]*",
    "C3D6": _SOLID + r"6[A-Z]*",
    "C3D8": _SOLID + r"8[A-Z]*",
}
_NO_CELLS = re.compile(r"MASS|ROTARYI|HEATCAP|(SPRING|DASHPOT|CONN|DCOUP|GAP|JOINT)\w*")
# Skipping these would lose or misplace nodes and elements.
_GENERATORS = ("NGEN", "NFILL", "NCOPY", "NMAP", "ELGEN", "ELCOPY")
# The side that Exodus has for each of S1, S2 and so on. Edges have the same numbers in both.
_FACES = {"tetra": "412356", "wedge": "451236", "hexahedron": "561234"}
_SETS = {"NODE": "NSET", "NSET": "NSET", "ELEMENT": "ELSET", "ELSET": "ELSET"}


class _Section(NamedTuple):
    keyword: str
    options: dict[str, str]
    data: str

    def rows(self) -> list[list[str]]:
        rows = ([word.strip(' \t"') for word in line.split(",")] for line in self.data.split("\n"))
        return [list(filter(None, row)) for row in rows if any(row)]


@dataclass
class _Scope:
    """An instance, or what lies outside all parts. Each has its own labels."""

    prefix: str
    labels: dict[str, Indices] = field(default_factory=dict)
    """Of nodes, under NSET, and of elements, under ELSET."""
    positions: dict[str, Indices] = field(default_factory=dict)
    """Where each label's point or cell is in the mesh, or -1 for an element that is no cell."""


def read(path: Path) -> MeshData:
    with reading(path, "Abaqus"):
        return _Reader(path).read(expanded(path, _COMMENT, _INCLUDE))


def _sections(text: str) -> list[_Section]:
    pieces, sections = _KEYWORD.split(text), []
    for line, data in zip(pieces[1::2], pieces[2::2], strict=True):
        keyword, *options = line.split(",")
        pairs = (option.partition("=") for option in options)
        named = {key.strip().upper(): value.strip(' \t\n"') for key, _, value in pairs}
        sections.append(_Section("".join(keyword.upper().split()), named, data))
    return sections


class _Reader:
    def __init__(self, path: Path) -> None:
        self.path, self.blocks = path, CellBlocks(path)
        self.points: list[NDArray[np.float64]] = []
        self.instances: dict[str, _Scope] = {}
        self.sets = {"NSET": self.blocks.node_sets, "ELSET": self.blocks.cell_sets}
        self.spellings: dict[str, str] = {}

    def read(self, text: str) -> MeshData:
        sections, outside = _sections(text), list[_Section]()
        parts: dict[str, list[_Section]] = {}
        instances: list[list[_Section]] = []
        current, unclosed = outside, []
        for section in sections:
            self._check(section)
            if section.keyword == "PART":
                current = parts[section.options["NAME"].upper()] = []
            elif section.keyword == "INSTANCE":
                instances.append(current := list(parts[section.options["PART"].upper()]))
            current.append(section)
            if section.keyword in ("PART", "INSTANCE", "ASSEMBLY"):
                unclosed.append(section.keyword)
            elif unclosed and section.keyword == "END" + unclosed[-1]:
                unclosed.pop()
                current = outside
        if unclosed:
            raise self.blocks.error(f"*END {unclosed[-1]} is missing, so the file seems cut short.")
        for own in instances or parts.values():
            head = next((each for each in own if each.keyword == "INSTANCE"), own[0])
            name = head.options["NAME"]
            self.instances[name.upper()] = self._scope(own, f"{name}.", head.rows())
        scope = self._scope(outside, "", [])
        if not self.points:
            raise DataError(f"{self.path}: there is no *NODE line. Give an Abaqus input file.")
        if not self.blocks.blocks:
            raise self.blocks.error("there are no elements, so the file seems cut short.")
        if sections[-1].keyword == "ELEMENT" and text[-1].isdigit() and not parts:
            cells = [cells for _, cells in self.blocks.blocks]
            check_last_cell(self.path, cells, scope.labels["NSET"])
        width = max(points.shape[1] for points in self.points)
        points = [np.pad(points, ((0, 0), (0, width - points.shape[1]))) for points in self.points]
        return self.blocks.mesh(np.concatenate(points))

    def _check(self, section: _Section) -> None:
        keyword, options, data = section
        if (
            keyword in _GENERATORS
            or (keyword == "SYSTEM" and data.strip())
            or (keyword == "NODE" and options.get("SYSTEM", "R").upper() != "R")
        ):
            raise DataError(
                f"{self.path}: *{keyword} generates or moves part of the mesh, which is not "
                "supported. Export it with every node and element listed, in global coordinates."
            )
        if keyword in _SETS and "INPUT" in options:
            raise self.blocks.error(f"INPUT must come last on the line of *{keyword}.")

    def _scope(self, sections: list[_Section], prefix: str, placement: list[list[str]]) -> _Scope:
        scope = _Scope(prefix)
        own = self._geometry(sections, scope, placement)
        for at, section in enumerate(sections):
            keyword, options, _ = section
            if keyword == "SURFACE":
                self._surface(section, scope)
            elif (space := _SETS.get(keyword)) and (name := options.get(space)):
                members = own[at] if at in own else self._members(section, scope)
                self.sets[space].setdefault(self._name(prefix + name), []).append(members)
        return scope

    def _geometry(
        self, sections: list[_Section], scope: _Scope, placement: list[list[str]]
    ) -> dict[int, Indices]:
        """Add the points and cells, and give the positions of those of each section."""
        import meshio

        none, first = np.empty(0, np.int64), sum(map(len, self.points))
        labels, positions = {"NSET": [none], "ELSET": [none]}, {"NSET": [none], "ELSET": [none]}
        own: dict[int, Indices] = {}
        nodes, elements = [], {}
        for at, (keyword, options, data) in enumerate(sections):
            name = options.get("TYPE", "").upper()
            if keyword == "NODE":
                labels["NSET"].append(np.array(_LABEL.findall(data), np.int64))
                start = first + sum(map(len, positions["NSET"]))
                own[at] = start + np.arange(len(labels["NSET"][-1]))
                positions["NSET"].append(own[at])
                nodes.append(_three_coordinates(data))
            elif keyword == "ELEMENT" and (_NO_CELLS.fullmatch(name) or not data.strip()):
                labels["ELSET"].append(np.array(_LABEL.findall(data), np.int64))
                positions["ELSET"].append(np.full(len(labels["ELSET"][-1]), -1))
                own[at] = none
            elif keyword == "ELEMENT":
                known = [known for known, types in _TYPES.items() if re.fullmatch(types, name)]
                if not known:
                    raise unsupported(self.path, repr(name))
                elements[at] = f"*ELEMENT, TYPE={known[0]}{data}\n"
        check_distinct(self.path, np.concatenate(labels["NSET"]), "node")
        try:
            mesh = meshio.abaqus.read(StringIO("".join(["*NODE\n", *nodes, *elements.values()])))
        except KeyError as error:
            raise self.blocks.error(f"an element has the undefined node {error.args[0]}.") from None
        if len(mesh.points):
            is_flat = not any(
                _THREE.search(each.data) for each in sections if each.keyword == "NODE"
            )
            points = _placed(mesh.points, placement)
            self.points.append(points[:, :2] if is_flat and not points[:, 2].any() else points)
        for at, block in zip(elements, mesh.cells, strict=True):
            own[at] = self.blocks.add(block.type, first + block.data)
            words = sections[at].data.replace(",", " ").split()
            labels["ELSET"].append(np.array(words[:: 1 + block.data.shape[1]], np.int64))
            positions["ELSET"].append(own[at])
        check_distinct(self.path, np.concatenate(labels["ELSET"]), "element")
        for space in labels:
            order = np.argsort(joined := np.concatenate(labels[space]))
            scope.labels[space] = joined[order]
            scope.positions[space] = np.concatenate(positions[space])[order]
        return own

    def _name(self, name: str) -> str:
        """Case does not matter in a name, which keeps its first spelling."""
        return self.spellings.setdefault(name.upper(), name)

    def _members(self, section: _Section, scope: _Scope) -> Indices:
        space, options, _ = section
        if "INSTANCE" in options:
            scope = self.instances[options["INSTANCE"].upper()]
        if space == "NSET" and "ELSET" in options:
            cells, start, nodes = self._find("ELSET", [options["ELSET"]], scope), 0, []
            for _, block in self.blocks.blocks:
                nodes.append(block[np.isin(start + np.arange(len(block)), cells)].ravel())
                start += len(block)
            return np.concatenate(nodes)
        if "GENERATE" not in options:
            return self._find(space, [word for row in section.rows() for word in row], scope)
        labels, positions = scope.labels[space], scope.positions[space]
        chosen = np.zeros(len(labels), np.bool_)
        for row in section.rows():
            low, high, step = map(int, row if len(row) == 3 else [*row, "1"])
            chosen |= (labels >= low) & (labels <= high) & ((labels - low) % (step or 1) == 0)
        return positions[chosen & (positions >= 0)]

    def _find(self, space: str, words: list[str], scope: _Scope) -> Indices:
        """The points or cells that labels and the names of sets stand for."""
        what = "node" if space == "NSET" else "element"
        wanted = np.array([word for word in words if word.isdigit()], np.int64)
        labels = scope.labels[space]
        at = np.searchsorted(labels, wanted)
        if (missing := wanted[at == np.searchsorted(labels, wanted, side="right")]).size:
            raise self.blocks.error(f"a set holds the undefined {what} {missing[0]}.")
        found = [scope.positions[space][at]]
        for word in (word for word in words if not word.isdigit()):
            instance, _, label = word.upper().rpartition(".")
            if (name := self._name(scope.prefix + word)) in self.sets[space]:
                found += self.sets[space][name]
            elif label.isdigit() and instance in self.instances:
                found.append(self._find(space, [label], self.instances[instance]))
            else:
                raise self.blocks.error(f"the {what} set {word} is used before it is defined.")
        positions = np.concatenate(found)
        return positions[positions >= 0]

    def _surface(self, section: _Section, scope: _Scope) -> None:
        """A surface that does not list its faces, such as a solid's exterior, is left out."""
        name, rows = self._name(scope.prefix + section.options["NAME"]), section.rows()
        made_of = section.options.get("TYPE", "ELEMENT").upper()
        if section.options.keys() & {"COMBINE", "CROP"}:
            return
        if made_of == "NODE":
            members = self._find("NSET", [row[0] for row in rows], scope)
            self.blocks.node_sets.setdefault(name, []).append(members)
        faces = [row[1].upper() if len(row) == 2 else "" for row in rows]
        if made_of != "ELEMENT" or not all(re.fullmatch(r"[SE][1-6]|SPOS|SNEG", x) for x in faces):
            return
        stops = np.cumsum([len(cells) for _, cells in self.blocks.blocks])
        orders = [_FACES.get(kind, "123456") for kind, _ in self.blocks.blocks]
        for face in dict.fromkeys(faces):
            words = [row[0] for row, own in zip(rows, faces, strict=True) if own == face]
            cells = self._find("ELSET", words, scope)
            sides = [int(order[int(face[1]) - 1]) if len(face) == 2 else WHOLE for order in orders]
            of_cells = np.array(sides)[np.searchsorted(stops, cells, side="right")]
            self.blocks.side_sets.setdefault(name, []).append(np.stack([cells, of_cells], axis=1))


def _three_coordinates(data: str) -> str:
    """A coordinate that is left out is 0, and a normal may follow the third."""
    data = data.translate(str.maketrans("Dd_", "ee?"))
    return _NODE.sub(lambda row: ",".join(x.strip() or "0" for x in row.groups("")), data) + "\n"


def _placed(points: NDArray[np.float64], placement: list[list[str]]) -> NDArray[np.float64]:
    """An instance is translated, and then turned about the line through two points."""
    for row in placement:
        values = np.array(row, np.float64)
        if len(values) <= 3:
            points = points + np.pad(values, (0, 3 - len(values)))
        else:
            from scipy.spatial.transform import Rotation

            start, end, (degrees,) = np.split(values, [3, 6])
            turn = degrees * (end - start) / np.linalg.norm(end - start)
            points = start + Rotation.from_rotvec(turn, degrees=True).apply(points - start)
    return points
