"""The examples in docs/algebra.md run."""

import re
import runpy
from pathlib import Path


def test_the_examples_run(tmp_path):
    text = (Path(__file__).parents[2] / "docs" / "algebra.md").read_text(encoding="utf-8")
    blocks = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    (tmp_path / "page.py").write_text("\n".join(blocks), encoding="utf-8")
    assert {"near", "spread", "reads"} <= set(runpy.run_path(str(tmp_path / "page.py")))
