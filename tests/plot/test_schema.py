from __future__ import annotations

import pytest

from relalg import Field, Float32, Query, Relation, Row, SchemaError, Store, plot


class Nodes(Relation):
    heat: Field[Nodes, Float32]
    parent: Field[Nodes, Row[Nodes] | None]
    links: Query[Nodes, Links] = Query(lambda link: link.ends)


class Links(Relation):
    ends: Field[Links, tuple[Row[Nodes], Row[Nodes]]]


class Marks(Relation):
    link: Field[Marks, Row[Links]]


def arrows(ax):
    """Each arrow as the first word of the line that it leaves, and of the box that it enters."""
    boxes = [patch.get_bbox() for patch in ax.patches[1::2] if hasattr(patch, "get_bbox")]
    words = {text.get_position(): text.get_text().split()[0] for text in ax.texts}

    def word(x, y):
        (box,) = (box for box in boxes if box.x0 <= x <= box.x1)
        return words[box.x0 + 1, y]

    ends = [line.get_xydata()[[0, -1]] for line in ax.lines]
    return {(word(*start), word(end[0], 0.5)) for start, end in ends}


def test_keys_lead_to_their_tables_even_those_not_given(tmp_path):
    ax = plot.schema([Marks], out=tmp_path / "a.png")
    assert arrows(ax) == {("link", "Links"), ("ends", "Nodes"), ("parent", "Nodes")}
    texts = [" ".join(text.get_text().split()) for text in ax.texts]
    assert {"heat Float32", "links query of Links", "ends 2 x Row[Nodes]"} <= set(texts)


def test_a_store_gives_sizes_and_keys_to_subclasses(tmp_path):
    class Mine(Links):
        pass

    store = Store("python")
    for relation, size in [(Nodes, 1200), (Mine, 2), (Marks, 0)]:
        store.add(relation, size)
    ax = plot.schema(store, out=tmp_path / "a.png")
    assert ("link", "Mine") in arrows(ax)
    assert "Nodes (1,200)" in [text.get_text() for text in ax.texts]


def test_text_stays_in_its_box_and_is_not_mathematics(tmp_path):
    odd = type(r"$\nope$ and a very long name indeed", (Relation,), {})
    ax = plot.schema(odd, out=tmp_path / "a.png")
    ax.figure.draw_without_rendering()
    box, text = ax.patches[1].get_window_extent(), ax.texts[0].get_window_extent()
    assert box.x0 < text.x0 < text.x0 + 0.8 * box.width < text.x1 < box.x1


@pytest.mark.parametrize("nothing", [[], Store("python"), [int], 3])
def test_it_needs_tables(nothing):
    with pytest.raises(SchemaError, match="no table"):
        plot.schema(nothing)
