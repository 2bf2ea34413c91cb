"""The builders, in functions with and without source text."""

import textwrap

import pytest
from support.chains import Nodes, chain_store, plain_nodes
from support.sources import import_source

from relalg import StagingError

HEADER = "from relalg import *\n@kernel\ndef run(v):\n"


@pytest.fixture(params=["file", "exec"])
def has_source(request):
    return request.param == "file"


@pytest.fixture
def run(device, tmp_path):
    def run(body, has_source):
        text, names = HEADER + textwrap.indent(textwrap.dedent(body), "    "), {}
        if has_source:
            names = vars(import_source(tmp_path / "built.py", text))
        else:
            exec(text, names)
        store = chain_store(device)
        names["run"](store.all(Nodes))
        return store[Nodes.out].tolist()

    return run


def test_when_and_otherwise(run, has_source):
    body = """
        with when(v.weight > 0):
            with when(v.weight > 2):
                v.out = 2
            v.out += 1
        with otherwise():
            v.out = select(v.weight < -1.75, v.weight, 9)
    """
    assert run(body, has_source) == [1, -2, 1, 3, 3, 9]


def test_a_weak_var_takes_the_type_that_a_loop_assigns(run, has_source):
    body = """
        total = Var(0)
        with for_each(v.links) as link:
            total.value += link.length * Vec3d(1, 2, 3)
        v.out = total.value.y
    """
    expected = [2 * sum(link.length for link in node.links) for node in plain_nodes()]
    assert run(body, has_source) == expected


def test_loop_while_follows_keys(run, has_source):
    body = """
        at, depth = Var(v), Var(0)
        with loop_while(lambda: is_none(at.value.parent) == False):
            depth.value += 1
            at.value = at.value.parent
        v.out = depth.value
    """
    assert run(body, has_source) == [0, 1, 1, 2, 3, 0]


def test_a_nullable_key_is_read_under_is_none(run, has_source):
    body = """
        with when(is_none(v.parent)):
            v.out = -1
        with otherwise():
            v.out = v.parent.weight
    """
    assert run(body, has_source) == [-1, 1, 1, 0.5, 4, -1]


def test_a_name_is_a_temporary_in_two_blocks(run, has_source):
    body = """
        with when(v.weight > 0):
            t = v.weight
            v.out = t
        with otherwise():
            t = 7
            v.out = t
    """
    assert run(body, has_source) == [1, 7, 0.5, 4, 3, 7]


@pytest.mark.parametrize(
    "body",
    [
        "t = 0\nwith when(v.weight > 0):\n    t = 1\nv.out = t",
        "t = 0\nwith when(v.weight > 0):\n    t = v.weight * 2\nv.out = t",
        "t = 0\nwith for_each(v.links) as link:\n    t += 1\nv.out = t",
        "t = 0\nwith for_each(v.links) as link:\n    t += link.length\n    v.out = t",
    ],
)
def test_a_name_does_not_carry_a_value_out_of_a_block(run, has_source, body):
    with pytest.raises(StagingError, match="Var"):
        run(body, has_source)


def test_a_builder_of_ones_own(run, has_source):
    body = """
        import contextlib
        @contextlib.contextmanager
        def heavy_links(limit):
            with for_each(v.links) as link, when(link.length > limit):
                yield link
        with heavy_links(1) as link:
            v.out += link.length
    """
    assert run(body, has_source) == [4, 4, 3, 0, 1.5, 0]


def test_a_loop_that_writes_a_key_undoes_its_test(run, has_source):
    body = """
        with when(is_none(v.parent) == False), for_each(v.links):
            v.out += v.parent.weight
            v.parent = None
    """
    with pytest.raises(StagingError, match=r"may be None|is_none"):
        run(body, has_source)


def test_otherwise_needs_its_when(run, has_source):
    with pytest.raises(StagingError, match="straight after"):
        run("with otherwise():\n    v.out = 1", has_source)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("if v.weight > 0:\n    v.out = 1", "Put the function in a file"),
        ("for link in v.links:\n    v.out += 1", "Put the function in a file"),
        ("v.out = max(v.weight, 0)", "Put the function in a file"),
        ("v.out = 1 if v.parent is None else 2", "is_none"),
        ("k = Var(v)\nk.value = None\nv.out = k.value is None", "is_none"),
        ("a = Vec3d(0)\na.x = v.weight", "source"),
    ],
)
def test_python_control_flow_needs_source(run, body, message):
    with pytest.raises(StagingError, match=message):
        run(body, has_source=False)
