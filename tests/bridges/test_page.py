import pytest
from support import pages
from support.bridges import need
from support.sources import import_source


@pytest.mark.slow
def test_the_examples_run(tmp_path):
    need("torch"), need("jax")
    text = "\n".join(block.text for block in pages.blocks("bridges.md"))
    assert import_source(tmp_path / "page_bridges.py", text).slopes.shape == (2,)
