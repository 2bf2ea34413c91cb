"""The examples in docs/mpi.md run, as the page says to run them."""

import re
from pathlib import Path

import pytest
from support import crew


@pytest.mark.slow
def test_the_examples_run(tmp_path):
    text = (Path(__file__).parents[2] / "docs" / "mpi.md").read_text(encoding="utf-8")
    blocks = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    (tmp_path / "script.py").write_text("\n".join(blocks), encoding="utf-8")
    status, printed = crew.run_script(4, tmp_path / "script.py")
    assert status == 0, printed
    assert printed.count("0.24609375") == 1  # ten steps of a random walk end where they began
