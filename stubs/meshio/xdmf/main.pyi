from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element

from numpy.typing import NDArray

class XdmfReader:
    def __init__(self, filename: str | Path) -> None: ...
    def _read_data_item(self, data_item: Element, root: Element | None = None) -> NDArray[Any]: ...
