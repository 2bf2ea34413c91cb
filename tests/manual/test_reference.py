"""docs/reference.md lists each public name once, and no other."""

import pkgutil
import re

import pytest
from support import pages
from support.pages import ROOT

# Their `__all__` is for the rest of relalg.
INTERNAL = {"relalg.checkpoints", "relalg.cli", "relalg.proofs"}
SECTIONS = dict(
    re.findall(
        r"^## `(.*?)`\n(.*?)(?=^## |\Z)", pages.text_of("reference.md"), re.MULTILINE | re.DOTALL
    )
)


def exporting_modules():
    for path in ROOT.glob("relalg/**/*.py"):
        name = ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
        if "._" not in name and re.search(
            r"^__all__\b", path.read_text(encoding="utf-8"), re.MULTILINE
        ):
            yield name


def test_every_public_module_has_a_section():
    assert set(SECTIONS) == set(exporting_modules()) - INTERNAL | {"relalg.Store"}


@pytest.mark.parametrize("section", SECTIONS)
def test_it_lists_the_public_names(section):
    owner = pkgutil.resolve_name(section)
    is_class = isinstance(owner, type)
    public = [name for name in dir(owner) if name[0] != "_"] if is_class else owner.__all__
    rows = re.findall(r"^\| (?!Name \|)(.*?) \|", SECTIONS[section], re.MULTILINE)
    listed = [re.fullmatch(r"\[`(\w+)`\]\(.+\)", row)[1] for row in rows]
    assert sorted(listed) == sorted(public)
