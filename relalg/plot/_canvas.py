"""Makes and saves figures. matplotlib is imported only once something is drawn."""

from __future__ import annotations

import importlib
import io
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

from relalg.staging.errors import DataError, RelalgError
from relalg.support.replacing import scratch_for

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def require_matplotlib() -> None:
    try:
        importlib.import_module("matplotlib")
    except ImportError:
        raise RelalgError("pictures need matplotlib: pip install 'relalg-sim[plot]'") from None


def axes(ax: Axes | None, out: str | PathLike[str] | None, size: tuple[float, float]) -> Axes:
    require_matplotlib()
    from matplotlib.axes import Axes
    from matplotlib.backend_bases import FigureCanvasBase
    from matplotlib.figure import Figure

    if out is not None and _format(out) not in FigureCanvasBase.get_supported_filetypes():
        raise DataError(f"{out} names no picture. End it in .png, .svg or .pdf")
    if ax is not None:
        if not isinstance(ax, Axes) or ax.name != "rectilinear":
            raise DataError("ax must be ordinary matplotlib axes, also for a body in 3D")
        return ax
    if out is not None:
        # pyplot would want a screen, and would keep the figure for ever.
        return Figure(figsize=size, layout="compressed").add_subplot()
    from matplotlib import pyplot as plt

    return plt.figure(figsize=size, layout="compressed").add_subplot()


def save(ax: Axes, out: str | PathLike[str] | None) -> None:
    if out is None:
        return
    picture = io.BytesIO()  # so that a failure to draw leaves an earlier file whole
    ax.figure.figure.savefig(picture, format=_format(out), dpi=130, bbox_inches="tight")
    try:
        with scratch_for(Path(out)) as scratch:  # several ranks may be saving the same picture
            scratch.write_bytes(picture.getvalue())
    except OSError as error:
        raise DataError(f"{out} cannot be written: {error.strerror}") from None


def literal(text: str) -> str:
    """Text in which matplotlib finds no mathematics."""
    return text.replace("$", r"\$")


def _format(out: str | PathLike[str]) -> str:
    return Path(out).suffix[1:].lower()
