"""Reading and writing mesh files."""

from relalg.io._formats import read, write
from relalg.io._mesh_data import MeshData
from relalg.io._series import TimeSeries

__all__ = ["MeshData", "TimeSeries", "read", "write"]
