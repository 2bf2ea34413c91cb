"""A time series for ParaView: a .pvd index and one .vtu file a frame."""

import math
import reprlib
from os import PathLike

from relalg.io._atomic import replacing
from relalg.io._formats import as_path, ranks_of, write
from relalg.io._mesh_data import MeshData
from relalg.io._vtu_writer import attribute
from relalg.staging.errors import DataError


class TimeSeries:
    """Frames that ParaView opens as one animation: `run.pvd` lists `run_000000.vtu` and so on.

    The index is whole after each frame, so there is nothing to close. The first frame replaces
    any earlier series of that name.
    """

    def __init__(self, path: str | PathLike[str]) -> None:
        self._path = as_path(path)
        if self._path.suffix.lower() != ".pvd":
            raise DataError(f"{self._path}: a time series needs a name that ends in .pvd.")
        if not self._path.parent.is_dir():
            raise DataError(f"{self._path}: the folder does not exist. Make it first.")
        self._path = self._path.absolute()
        try:
            self._stem = attribute(self._path.stem)
        except ValueError as error:
            raise DataError(f"{self._path}: {error} Choose another.") from None
        self._frames: list[tuple[float, str]] = []  # each one's time and suffix

    def write(self, time: float, mesh: MeshData) -> None:
        """Add a frame, at a later time than the last. Ranks' pieces make a `.pvtu` frame."""
        ranks = ranks_of(mesh)
        with ranks.call("adding a frame"):
            time = ranks.together(lambda: self._checked(time))
            ranks.check_same(time, "the time")
            suffix = ".vtu" if getattr(mesh, "comm", None) is None else ".pvtu"
            write(self._path.with_name(f"{self._path.stem}_{len(self._frames):06}{suffix}"), mesh)
            frames = [*self._frames, (time, suffix)]
            ranks.on_first(lambda: self._write_index(frames))
        self._frames = frames

    def _checked(self, time: float) -> float:
        try:
            time = float(time)
        except (TypeError, ValueError, OverflowError):
            given = reprlib.repr(time)
            raise DataError(f"{self._path}: the time must be a number, not {given}.") from None
        if not math.isfinite(time):
            raise DataError(f"{self._path}: the time must be finite, not {time}.")
        if self._frames and time <= (last := self._frames[-1][0]):
            raise DataError(f"{self._path}: the time {time} is not later than the last, {last}.")
        return time

    def _write_index(self, frames: list[tuple[float, str]]) -> None:
        listed = "".join(
            f'<DataSet timestep="{at!r}" part="0" file="{self._stem}_{frame:06}{suffix}"/>\n'
            for frame, (at, suffix) in enumerate(frames)
        )
        with replacing(self._path) as scratch:
            scratch.write_text(
                '<?xml version="1.0"?>\n<VTKFile type="Collection" version="1.0">\n'
                f"<Collection>\n{listed}</Collection>\n</VTKFile>\n",
                encoding="utf-8",
            )
