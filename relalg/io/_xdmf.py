"""XDMF (.xdmf, .xmf): XML that describes arrays, which are in it or in HDF5 files beside it.

meshio reads the arrays and mixed topologies. It refuses sets, series and a second grid, so the
grids are walked here.
"""

import xml.etree.ElementTree as ET
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from relalg.io._blocks import CellBlocks, reading, require, unsupported
from relalg.io._kinds import Indices, corners_of, first_of_equal_rows, positions_by_value
from relalg.io._mesh_data import MeshData
from relalg.staging.errors import DataError

if TYPE_CHECKING:
    from meshio import Mesh

_SHAPES = (
    "Polyvertex",
    "Polyline",
    "Triangle",
    "Quadrilateral",
    "Tetrahedron",
    "Pyramid",
    "Wedge",
    "Hexahedron",
    "Mixed",
)


def read(path: Path) -> MeshData:
    require(path, "h5py")
    with reading(path, "XDMF"):
        root, blocks = ET.parse(path).getroot(), CellBlocks(path)
        grids, reader = list(_grids(root)), _Reader(blocks, root)
        # A time step, or a grid of tags, may refer to another grid for its points.
        wholes = [grid for grid in grids if grid.find("Geometry") is not None]
        if not wholes:  # the steps of a series may refer to the first
            wholes = [grid for grid in root.iter("Grid") if grid.find("Geometry") is not None][:1]
        if len(wholes) != 1:
            raise DataError(
                f"{path}: the file holds {len(wholes)} meshes. Export one, as a single grid."
            )
        geometry, topology = (_child(blocks, wholes[0], tag) for tag in ("Geometry", "Topology"))
        tagged = [g for g in grids if g is not wholes[0] and g.find("Topology") is not None]
        attributes = [x for g in grids if g not in tagged for x in g.findall("Attribute")]
        mesh = reader.grid(geometry, topology, attributes)
        for block in mesh.cells:
            blocks.add(block.type, block.data)
        blocks.point_data = {name: _flat(values) for name, values in mesh.point_data.items()}
        blocks.cell_data = {name: _flat(np.concatenate(x)) for name, x in mesh.cell_data.items()}
        for members in wholes[0].findall("Set"):
            sets = {"Node": blocks.node_sets, "Cell": blocks.cell_sets}
            if (space := sets.get(members.get("SetType") or members.get("Type", ""))) is not None:
                indices = reader.indices(_child(blocks, members, "DataItem"))
                space.setdefault(members.get("Name", ""), []).append(indices.ravel())
        for grid in tagged:
            own = _child(blocks, grid, "Topology")
            _add_tags(blocks, reader.grid(geometry, own, grid.findall("Attribute")))
        return blocks.mesh(mesh.points)


def _grids(parent: ET.Element) -> Iterator[ET.Element]:
    """The grids that hold arrays, with only the last step of each series."""
    children = [child for child in parent if child.tag in ("Domain", "Grid")]
    if parent.tag == "Grid" and not children:
        yield parent
    for child in children[-1:] if parent.get("CollectionType") == "Temporal" else children:
        yield from _grids(child)


def _child(blocks: CellBlocks, element: ET.Element, tag: str) -> ET.Element:
    if len(children := element.findall(tag)) != 1:
        raise blocks.error(f"a {element.tag} needs one {tag}, and has {len(children)}.")
    return children[0]


def _flat(values: NDArray[Any]) -> NDArray[Any]:
    return values[:, 0] if values.shape[1:] == (1,) else values


def _add_tags(blocks: CellBlocks, tags: "Mesh") -> None:
    """FEniCS lists tagged cells and facets again, in a grid of their own."""
    for n, block in enumerate(tags.cells):
        start, known, places = 0, [], [np.empty(0, np.int64)]
        for kind, cells in blocks.blocks:
            if kind == block.type:
                known.append(cells)
                places.append(start + np.arange(len(cells)))
            start += len(cells)
        positions = np.concatenate(places)
        first = first_of_equal_rows(np.sort(np.concatenate([*known, block.data])))[len(positions) :]
        is_new = first >= len(positions)
        found = np.empty(len(first), np.int64)
        found[~is_new] = positions[first[~is_new]]
        found[is_new] = blocks.add(block.type, block.data[is_new])
        for name, values in blocks.cell_data.items() if is_new.any() else ():
            blocks.cell_data[name] = np.r_[
                values, np.full((is_new.sum(), *values.shape[1:]), np.nan)
            ]
        for name, parts in tags.cell_data.items():
            if parts[n].dtype.kind in "iu" and parts[n].size == len(found):
                for tag, rows in positions_by_value(parts[n].ravel()).items():
                    blocks.cell_sets.setdefault(f"{name} {tag}", []).append(found[rows])


class _Reader:
    """Applies the defaults and the options of a DataItem that meshio would ignore."""

    def __init__(self, blocks: CellBlocks, root: ET.Element) -> None:
        self.blocks, self.root = blocks, root

    def array(self, item: ET.Element) -> NDArray[Any]:
        from meshio.xdmf.main import XdmfReader

        path = self.blocks.path
        if reference := item.get("Reference"):
            xpath = ((item.text or "") if reference == "XML" else reference).strip()
            if (target := self.root.find("./" + xpath.removeprefix("/Xdmf/"))) is None:
                raise self.blocks.error(f"nothing is at {xpath}.")
            return self.array(target)
        form, text = item.get("Format", "XML"), (item.text or "").strip()
        if len(item) or form not in ("XML", "HDF"):
            raise DataError(
                f"{path}: only plain arrays, in XML or HDF5, can be read. Export it with those."
            )
        if form == "HDF" and not (file := path.parent / text.partition(":")[0]).is_file():
            raise DataError(f"{path}: its arrays are in {file}, which is missing. Put it there.")
        is_whole = "Int" in item.get("DataType", "") + item.get("NumberType", "")
        plain = ET.Element("DataItem", Format=form, Dimensions=item.get("Dimensions", ""))
        plain.attrib |= {"DataType": "Int" if is_whole else "Float", "Precision": "8"}
        plain.text = text
        return XdmfReader(path)._read_data_item(plain)

    def indices(self, item: ET.Element) -> Indices:
        values = self.array(item)
        if not (np.abs(values) < 2**53).all() or (values % 1).any():
            raise self.blocks.error("an index is not a whole number.")
        return values.astype(np.int64)

    def grid(
        self, geometry: ET.Element, topology: ET.Element, attributes: list[ET.Element]
    ) -> "Mesh":
        import meshio
        from meshio.xdmf.common import translate_mixed_cells, xdmf_to_meshio_type

        blocks = self.blocks
        written = topology.get("TopologyType") or topology.get("Type", "")
        if (shape := written.title()) not in _SHAPES:
            raise unsupported(blocks.path, repr(written))
        layout = (geometry.get("GeometryType") or geometry.get("Type", "XYZ")).upper()
        if layout in ("XY", "XYZ"):
            points = self.array(_child(blocks, geometry, "DataItem"))
            points = points.reshape(-1, len(layout)) if points.ndim != 2 else points
        elif layout in ("X_Y", "X_Y_Z"):
            points = np.stack([self.array(item).ravel() for item in geometry], axis=1)
        else:
            raise blocks.error(f"the geometry must list its points, as XYZ does, not be {layout}.")
        indices = self.indices(_child(blocks, topology, "DataItem"))
        if shape == "Mixed":
            cells = [(block.type, block.data) for block in translate_mixed_cells(indices.ravel())]
        else:
            kind = xdmf_to_meshio_type[shape]
            size = int(topology.get("NodesPerElement") or corners_of(kind) or 1)
            cells = [(kind, indices if indices.ndim == 2 else indices.reshape(-1, size))]
        base = int(topology.get("BaseOffset", "0"))
        mesh = meshio.Mesh(points, [(kind, rows - base) for kind, rows in cells])
        bounds = np.cumsum([len(rows) for _, rows in cells])[:-1]
        for attribute in attributes:
            name, centre = attribute.get("Name", ""), attribute.get("Center", "Node")
            if centre in ("Node", "Cell") and len(attribute) == 1:
                values = self.array(attribute[0])
                if centre == "Node":
                    mesh.point_data[name] = values
                else:
                    mesh.cell_data[name] = np.split(values, bounds)
        return mesh
