from __future__ import annotations

from xml.etree import ElementTree as ET

import numpy as np

from relalg import Field, Float32, Grid2, Int32, Mat4f, Relation, Row, Store, Struct, Vec2f


class Tag(Struct):
    number: Int32
    at: Vec2f


class Cells(Grid2):
    heat: Field[Cells, Float32]


class Dust(Relation):
    pos: Field[Dust, Vec2f]
    cell: Field[Dust, Row[Cells] | None]
    tag: Field[Dust, Tag]
    frame: Field[Dust, Mat4f]


def html(thing):
    return thing._repr_html_()


def parsed(html):
    table = ET.fromstring(html)
    assert {part.tag for part in table.iter()} <= {
        *("table", "caption", "thead", "tbody", "tr", "th", "td")
    }
    return table[0].text, [[cell.text or "" for cell in row] for row in table.iter("tr")]


def test_a_store_lists_its_tables_and_fields():
    store = Store("python")
    assert parsed(html(store))[0] == "Store on python, with no tables"
    store.add(Cells, (2000, 3))
    store.add(Dust, 2)
    charge = Field(Cells, Int32)
    store[charge] = 1
    assert parsed(html(store))[1][1:5] == [
        ["Cells", "2,000 x 3", "heat", "Float32"],
        ["", "", "charge", "Int32"],
        ["Dust", "2", "pos", "Vec2f"],
        ["", "", "cell", "Row[Cells] | None"],
    ]


def test_a_set_shows_the_values_at_its_ends():
    store = Store()
    cells, dust = store.add(Cells, (4, 3)), store.add(Dust, 100)
    store[Dust.pos], store[Dust.cell] = np.arange(200).reshape(100, 2) / 2, np.arange(100) % 12
    caption, rows = parsed(html(dust.where(np.arange(100) % 2 == 1)))
    assert caption == "50 of the 100 rows of Dust. Not yet used: tag, frame"
    assert [row[0] for row in rows[1:]] == [*"13579…", "91", "93", "95", "97", "99"]
    assert (rows[0], rows[-2]) == (["id", "pos", "cell"], ["97", "[97, 97.5]", "1"])
    assert rows[5][2] == "9"
    store[Cells.heat] = np.arange(12).reshape(4, 3) / 4
    assert parsed(html(cells))[1][-2] == ["10", "(3, 1)", "2.5"]
    assert len(parsed(html(cells - cells))[1]) == 1


def test_structs_are_named_and_large_values_are_cut():
    store = Store("python")
    dust = store.add(Dust, 1)
    store[Dust.tag], store[Dust.frame] = Tag(7, Vec2f(1, 2)), np.eye(4)
    row = ["0", "(number=7, at=[1, 2])", "[[1, 0, 0, 0], [0, 1, 0, 0], …]"]
    assert parsed(html(dust))[1][1] == row


def test_names_stay_text():
    name = '<b title="x">&amp;'
    odd = type(name, (Relation,), {})
    odd = type(name, (odd,), {"<i>": Field(odd, Int32)})
    store = Store("python")
    rows = store.add(odd, 1)
    store[getattr(odd, "<i>")] = 4
    assert parsed(html(store))[1][1] == [name, "1", "<i>", "Int32"]
    assert parsed(html(rows)) == (f"1 of the 1 rows of {name}", [["id", "<i>"], ["0", "4"]])
