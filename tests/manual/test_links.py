"""Every relative link of the manual leads to a file, and to a heading if it names one."""

import re
from collections import Counter

import pytest
from support import pages
from support.pages import PAGES, ROOT

FILES = [*PAGES.values(), *sorted(ROOT.glob("examples/*/README.md"))]


def links(path):
    text = re.sub(r"`[^`]*`", "", pages.prose(path.read_text(encoding="utf-8")))
    found = re.findall(r'\]\(([^)]*)\)|(?:src|href)="([^"]*)"|^\[.*\]: (\S+)', text, re.MULTILINE)
    return [link for link in map("".join, found) if not re.match(r"\w+:", link)]


def anchors(path):
    """As GitHub makes them."""
    text, seen = pages.prose(path.read_text(encoding="utf-8")), Counter()
    for heading in re.findall(r"^#+ (.*)", text, re.MULTILINE):
        slug = re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")
        yield f"{slug}-{seen[slug]}" if seen[slug] else slug
        seen[slug] += 1


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.relative_to(ROOT).as_posix())
def test_the_links_resolve(path):
    for link in links(path):
        name, _, anchor = link.partition("#")
        target = (path.parent / name).resolve() if name else path
        assert target.is_relative_to(ROOT), link
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_readme_lists_every_page():
    listed = re.findall(r"^\| \[.*?\]\(docs/(.*?)\)", pages.text_of("README.md"), re.MULTILINE)
    assert sorted(listed) == sorted(set(PAGES) - {"README.md"})


def test_the_pictures_are_small():
    sizes = [path.stat().st_size for path in ROOT.glob("docs/**/*.png")]
    assert 0 < max(sizes) < 100_000
