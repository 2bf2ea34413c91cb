from typing import TextIO

from meshio import Mesh

def read(filename: str | TextIO) -> Mesh: ...
