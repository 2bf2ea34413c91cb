import re
import runpy
from pathlib import Path


def test_the_example_draws(monkeypatch, tmp_path):
    page = (Path(__file__).parents[2] / "docs" / "pictures.md").read_text(encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    Path("example.py").write_text(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1])
    runpy.run_path("example.py")
    assert Path("whirl.png").read_bytes().startswith(b"\x89PNG")
    assert "Vec2f" in Path("schema.svg").read_text(encoding="utf-8")
