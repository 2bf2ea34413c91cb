"""Binary Medit (.meshb): sections, each with a code and the position of the next.

meshio reads a copy that has only the sections of points and cells. It would skip cells of higher
order, stop at sections that it does not know, and let a cut file through.
"""

import re
import tempfile
from pathlib import Path

import numpy as np

from relalg.io._blocks import reading, unsupported
from relalg.io._groups import groups_of_tags
from relalg.io._kinds import joined
from relalg.io._mesh_data import MeshData
from relalg.io._stream import BinaryStream

_DIMENSION, _VERTICES, _END = 3, 4, 54
_CORNERS = {5: 2, 6: 3, 7: 4, 8: 4, 9: 6, 10: 8, 49: 5}
_OTHER_CELLS = re.compile(r"Gmf((?:Edges|Tri|Quad|Tet|Pyr|Pri|Hex)[a-z]*[PQ]\d|\w*Poly[gh]\w+)")
_REFERENCE = "medit:ref"


def read(path: Path) -> MeshData:
    import meshio

    with reading(path, "binary Medit"), tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, "copy.meshb")
        copy.write_bytes(_points_and_cells(path))
        mesh = meshio.medit.read(str(copy))
    cells, data = joined(
        [
            ({block.type: block.data}, {_REFERENCE: {block.type: references}})
            for block, references in zip(mesh.cells, mesh.cell_data[_REFERENCE], strict=True)
        ]
    )
    tags = {"vertex": mesh.point_data[_REFERENCE], **data.get(_REFERENCE, {})}
    return MeshData(points=mesh.points, cells=cells, groups=groups_of_tags(tags))


def _points_and_cells(path: Path) -> bytes:
    from meshio.medit._medit_internal import medit_codes

    data = path.read_bytes()
    order = ">" if data.startswith(b"\0\0\0\1") else "<"
    stream = BinaryStream(path, data, order)
    mark, version = stream.integers(2, "i4", "numbers")
    if mark != 1 or not 1 <= version <= 4:
        raise stream.error(0, "this is not binary Medit.", "Name a text file .mesh.")
    position, whole = "i8" if version > 2 else "i4", "i8" if version > 3 else "i4"
    kept, codes, dimension = [data[:8]], [], 0
    while (code := stream.integers(1, "i4", "more sections")[0]) != _END:
        start, (stop,) = stream.at - 4, stream.integers(1, position, "positions")
        if code == _DIMENSION:
            (dimension,) = stream.integers(1, "i4", "dimensions")
        elif code == _VERTICES or code in _CORNERS:
            (count,) = stream.integers(1, whole, "counts")
            row = stream.size(whole) * (1 + _CORNERS.get(code, 0))
            row += (code == _VERTICES) * dimension * (4 if version == 1 else 8)
            if count < 0 or stream.at + count * row > stream.end:
                raise stream.too_many(count, "rows")
            stream.at += count * row
        elif (other := _OTHER_CELLS.fullmatch(medit_codes.get(code, ("",))[0])) and any(
            stream.integers(1, whole, "counts")
        ):
            raise unsupported(path, other[1])
        if is_kept := code in (_DIMENSION, _VERTICES, *_CORNERS):
            kept.append(data[start : stream.at])
            codes.append(code)
        if not stop:  # the last section need not be End
            break
        if stop < stream.at or stop > (stream.at if is_kept else stream.end):
            raise stream.error(
                start,
                "the file is cut short, or this section's count is wrong.",
            )
        stream.at = stop
    if codes.count(_VERTICES) != 1:
        raise stream.error(None, "the file needs one section of vertices.")
    return b"".join([*kept, np.array(_END, order + "i4").tobytes()])
