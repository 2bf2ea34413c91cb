"""The README's example runs, and its links lead somewhere."""

import re
import runpy
from pathlib import Path

ROOT = Path(__file__).parent.parent
TEXT = (ROOT / "README.md").read_text()


def test_the_example_runs(tmp_path):
    (tmp_path / "example.py").write_text(re.search(r"```python\n(.*?)```", TEXT, re.DOTALL)[1])
    names = runpy.run_path(str(tmp_path / "example.py"))
    assert names["store"][names["Nodes"].flow].tolist() == [-2, 2, 0]


def test_the_manual_lists_every_page():
    linked = set(re.findall(r"\]\((docs/[\w-]+\.md)", TEXT))
    assert linked == {f"docs/{page.name}" for page in (ROOT / "docs").glob("*.md")}
