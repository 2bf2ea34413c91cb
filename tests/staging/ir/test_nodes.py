"""The verifier, the effects and the printer each know every class of node."""

import dataclasses
import importlib
import pkgutil

import pytest

import relalg
from relalg.staging import ir
from relalg.staging.analysis import effects
from relalg.staging.errors import DataError, StagingError
from relalg.staging.ir import array_values, dialects, markers, regions, shaders, verifier
from relalg.staging.ir.printer import show
from relalg.staging.ir.types import Column, Inverse, Register, RowBase, Scalar, Table
from relalg.staging.ir.unit import ITEMS, UNIT
from relalg.staging.source import NOWHERE

BOOL, I32, U32, F32 = Scalar.BOOL, Scalar.I32, Scalar.U32, Scalar.F32
GRID = Table("Grid", type("Grid", (RowBase,), {}), (False,))
NUMBER, KEY = Column("number", GRID, (I32,), None), Column("key", GRID, (GRID,), None)
TOTAL, SITE = Register("total", (U32,), (0,)), dialects.Site(GRID, False, NOWHERE)
VARIABLE, LABEL, WORD = ir.Variable(I32), ir.Label(), shaders.Address(0, 0, (4,))
INPUTS = CELL, TEST, INT, UINT, FLOAT = tuple(map(ir.Input, (GRID, BOOL, I32, U32, F32)))
ARRAY = ir.LocalArray(F32, 3)
WINS = dialects.Wins(BOOL, NUMBER, LABEL, args=(CELL, INT))

# A well-formed node of each class, by a kind of program that may hold it.
BY_KIND = {
    "scalar": [
        ir.Op(I32, "add", args=(INT, INT)),
        ir.Lookup(I32, (1, 2), args=(INT,)),
        ir.Read(I32, VARIABLE),
        ir.Assign(VARIABLE, args=(INT,)),
        ir.If(args=(TEST,), blocks=((), ())),
        ir.Scope(ir.Label(), blocks=((),)),
        ir.Loop(blocks=((),)),
        ir.For(ir.Input(I32), args=(INT, INT), blocks=((),)),
        ir.LoadElement(F32, ARRAY, args=(INT,)),
        ir.StoreElement(ARRAY, args=(INT, FLOAT)),
        ir.Leave(LABEL),
        ir.LoadGlobal(U32, TOTAL, 0),
        ir.StoreGlobal(TOTAL, 0, args=(UINT,)),
        ir.Print((("", None),), args=(INT,)),
        ir.Fail(("no",)),
        markers.Ruled(BOOL, "rule", 1, args=(FLOAT, FLOAT)),
        markers.Output(F32, 0, args=(FLOAT, TEST)),
        markers.Stopped(F32, args=(FLOAT,)),
    ],
    "rows": [
        ir.Extent(I32, GRID, 0),
        ir.Cell(GRID, args=(INT,)),
        ir.Coordinate(I32, 0, args=(CELL,)),
        ir.RowId(I32, args=(CELL,)),
        ir.Require(GRID, DataError, "unset", args=(CELL,)),
        ir.LoadField(I32, NUMBER, 0, args=(CELL,)),
        ir.StoreField(NUMBER, 0, "add", args=(CELL, INT)),
        ir.LoadFieldAt(I32, NUMBER, range(1), args=(CELL, INT)),
        ir.StoreFieldAt(NUMBER, range(1), "add", args=(CELL, INT, INT)),
        ir.ForEach(Inverse(((KEY, 0),)), ir.Input(GRID), args=(CELL,), blocks=((),)),
        ir.Descent(
            4, *map(ir.Input, (BOOL, I32, I32)), *[VARIABLE] * 4, args=(INT, INT), blocks=((),)
        ),
        dialects.Create(GRID, LABEL),
        dialects.Created(GRID, LABEL),
        dialects.Delete(args=(CELL,)),
        dialects.Abort(),
        dialects.Before(BOOL, args=(CELL, CELL)),
        dialects.Yield(GRID, args=(CELL,)),
    ],
    "items": [
        ir.Claim(NUMBER, 0, VARIABLE, args=(INT,)),
        ir.Append(NUMBER, TOTAL, args=(INT, INT, INT)),
        ir.Spread(ir.Input(I32), ((VARIABLE, "add"),), args=(INT, INT), blocks=((),)),
        dialects.Emit(SITE),
        dialects.Fresh(GRID, SITE),
        dialects.IsNew(BOOL, SITE),
        dialects.ReadBack(I32, SITE, NUMBER, 0),
        dialects.Write(SITE, NUMBER, 0, args=(INT,)),
        WINS,
        dialects.Opened(args=(WINS,)),
        dialects.ArgminStore(NUMBER, KEY, 0, args=(CELL, CELL)),
        dialects.Result(args=(INT,)),
    ],
    "task": [ir.Prefetch(NUMBER, 0, args=(INT,)), ir.Pause()],
    "shader": [
        shaders.Fetch(F32, WORD, args=(INT,)),
        shaders.Put(WORD, args=(INT, FLOAT)),
        shaders.FetchAdd(I32, WORD, "add", args=(INT, INT)),
        shaders.Quotient(I32, args=(INT, INT, UINT, UINT)),
        shaders.Contribute(shaders.GlobalReduction(WORD, I32, "add"), args=(INT,)),
    ],
}
EXAMPLES = {type(node): (kind, node) for kind, nodes in BY_KIND.items() for node in nodes}
each_example = pytest.mark.parametrize(
    ("kind", "node"), EXAMPLES.values(), ids=[cls.__name__ for cls in EXAMPLES]
)


def holding(kind, *nodes):
    first = (WINS,) if any(WINS in node.args for node in nodes) else ()
    body = (ir.Scope(LABEL, blocks=((*first, *nodes),)),)
    if kind == "shader":
        return shaders.Shader("example", 1, ir.Input(I32), INPUTS, body)
    table = {"rows": GRID, "scalar": UNIT}.get(kind, ITEMS)
    return ir.Program("example", ir.Input(table), INPUTS, body, kind)


def verify(kind, *nodes):
    (verifier.verify_runnable if kind == "shader" else verifier.verify)(holding(kind, *nodes))


def descendants(cls):
    return {found for child in cls.__subclasses__() for found in (child, *descendants(child))}


def test_every_class_of_node_is_declared_in_the_ir_and_has_rules():
    for module in pkgutil.walk_packages(relalg.__path__, "relalg."):
        if not module.name.endswith("__main__"):
            importlib.import_module(module.name)
    classes = {cls for cls in descendants(ir.Node) if cls.__module__ != __name__} - {ir.Value}
    assert all(cls.__module__.startswith("relalg.staging.ir.") for cls in classes)
    traced = {x for x in classes if x.__module__ in (array_values.__name__, regions.__name__)}
    traced.add(markers.Differentiate)
    classes -= traced  # they are lowered before the verifier first runs, and it refuses them
    assert classes == set(verifier.RULES)
    assert classes == set(effects.RULES)
    assert classes == {*EXAMPLES, ir.Const, ir.Input}


def test_a_new_class_of_node_is_not_passed_over():
    class Novel(ir.Node):
        pass

    with pytest.raises(AssertionError, match="has no rule"):
        verify("rows", Novel())
    with pytest.raises(KeyError, match="Novel"):
        effects.effects_of(holding("rows", Novel()))


@each_example
def test_a_node_verifies_and_prints(kind, node):
    verify(kind, node)
    line = show(holding(kind, node)).splitlines()[-1]
    word = node.name if isinstance(node, ir.Op) else type(node).__name__.removesuffix("Field")
    assert word.lower() in line.split()
    assert " at 0x" not in line


@each_example
def test_a_wrong_operand_or_block_is_refused(kind, node):
    with pytest.raises(AssertionError, match="blocks"):
        verify(kind, dataclasses.replace(node, blocks=(*node.blocks, ())))
    if not isinstance(node, dialects.Result | markers.Ruled):  # which take anything
        with pytest.raises(AssertionError, match="ill typed"):
            verify(kind, dataclasses.replace(node, args=(*node.args, FLOAT)))


@pytest.mark.parametrize(
    ("kind", "cls"),
    [
        ("rows", ir.Claim),
        ("rows", ir.Append),
        ("rows", dialects.Wins),
        ("rows", shaders.Put),
        ("scalar", dialects.Emit),
        ("items", ir.Pause),
        ("items", dialects.Delete),
        ("task", ir.Spread),
        ("shader", ir.LoadGlobal),
    ],
)
def test_a_kind_of_program_holds_only_its_own_nodes(kind, cls):
    with pytest.raises(AssertionError, match=f"may not stand in a program of the kind '{kind}'"):
        verify(kind, EXAMPLES[cls][1])


def test_a_kind_agrees_with_its_table():
    for kind, other in ("rows", "items"), ("items", "rows"), ("task", "scalar"):
        with pytest.raises(AssertionError, match="is over"):
            verifier.verify(dataclasses.replace(holding(kind), kind=other))


def test_only_the_librarys_programs_use_numbers_as_keys():
    load = ir.LoadField(I32, NUMBER, 0, args=(INT,))
    verify("items", load)
    with pytest.raises(AssertionError, match="ill typed"):
        verify("rows", load)


def test_a_spread_keeps_its_number_and_leaves_by_no_outer_label():
    spread = EXAMPLES[ir.Spread][1]
    with pytest.raises(StagingError, match="outside the branch"):
        verify("items", spread, ir.Assign(VARIABLE, args=(spread.number,)))
    with pytest.raises(AssertionError, match="outside the scope"):
        verify("items", dataclasses.replace(spread, blocks=((ir.Leave(LABEL),),)))


def test_no_device_is_given_a_node_of_joins_or_edits():
    for kind, node in EXAMPLES.values():
        if type(node).__module__ == dialects.__name__:
            with pytest.raises(AssertionError, match="must be lowered"):
                verifier.verify_runnable(holding(kind, node))


@pytest.mark.parametrize(
    ("cls", "accesses", "resized"),
    [
        (ir.Claim, [(NUMBER, "read"), (NUMBER, "add")], ()),
        (ir.Append, [(NUMBER, "write"), (TOTAL, "add")], ()),
        (ir.Prefetch, [], ()),
        (dialects.ArgminStore, [(KEY, "argmin of number")], ()),
        (dialects.Emit, [], (GRID,)),
        (dialects.Create, [], (GRID,)),
        (dialects.Delete, [], (GRID,)),
        (dialects.Yield, [], (GRID,)),
    ],
)
def test_effects_of_the_librarys_nodes(cls, accesses, resized):
    found = effects.effects_of(holding(*EXAMPLES[cls]))
    assert [(access.target, access.mode) for access in found.accesses] == accesses
    assert found.resized == resized
