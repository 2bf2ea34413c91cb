"""The examples in the page on kernels run."""

import re
from pathlib import Path

from support.sources import import_source

PAGE = Path(__file__).resolve().parents[2] / "docs" / "kernels.md"


def test_the_examples_run(tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.DOTALL)
    text = "\n".join([*blocks, "from relalg import Var, for_each, when"])
    page = import_source(tmp_path / "page.py", text)
    page.count_warmer(page.nodes)
    assert page.store[page.Nodes.flow].tolist() == [1, 0]
