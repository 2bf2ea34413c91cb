"""In the tests, a pass or a library program that is ill formed stops where it is made."""

import ast
import dataclasses
import os
from pathlib import Path

import pytest

import relalg
from relalg import Field, Float32, Relation, Row, Store, kernel
from relalg.backends.gpu.frame import ShaderBuilder
from relalg.primitives.arrays import integers
from relalg.primitives.workspace import Workspace
from relalg.runtime.context import Context
from relalg.runtime.devices import open_device
from relalg.staging import ir
from relalg.staging.ir.builder import Builder
from relalg.staging.ir.types import Scalar
from relalg.staging.passes import dce
from relalg.staging.passes.pipeline import PipelineError, ir_pass

NUMBERS = integers("numbers")


class Samples(Relation):
    x: Field["Samples", Float32]


def storing(kind):
    c = Builder()
    c.store(NUMBERS, c.item, c.parameter(kind) + 1)
    return c.program("store")


@ir_pass
def drop_first(program):
    return dataclasses.replace(program, body=program.body[1:])


def test_the_tests_and_their_subprocesses_verify():
    assert os.environ["RELALG_VERIFY_IR"] == "1"


def test_a_broken_pass_is_named():
    with pytest.raises(PipelineError, match="store is ill formed after drop_first"):
        drop_first(storing(Scalar.I32))


def test_a_pass_is_not_blamed_for_what_it_was_given():
    with pytest.raises(PipelineError, match=r"before drop_first: the StoreField .* is ill typed"):
        drop_first(storing(Scalar.F32))


def test_a_broken_pass_stops_a_kernel(monkeypatch):
    @kernel
    def double(s: Row[Samples]) -> None:
        s.x *= 2

    store = Store()
    rows = store.add(Samples, 3)
    monkeypatch.setattr(dce, "without_dead_code", lambda body: body[1:])
    with pytest.raises(PipelineError, match="double is ill formed after eliminate_dead_code"):
        double(rows)


def test_a_broken_library_program_reaches_no_device(device):
    space = Workspace(Context(open_device(device)), "test")
    space.reserve(NUMBERS, 1)
    space.run(storing(Scalar.I32), 1, 1)
    with pytest.raises(PipelineError, match="store is ill formed on its way to a device"):
        space.run(storing(Scalar.F32), 1, 1.0)


def test_a_broken_shader_is_refused():
    f = ShaderBuilder()
    f.emit(ir.Pause())
    with pytest.raises(PipelineError, match="may not stand in a program of the kind 'shader'"):
        f.shader("paused", ())


def test_nothing_is_verified_for_users(monkeypatch):
    monkeypatch.delenv("RELALG_VERIFY_IR")
    assert len(drop_first(storing(Scalar.F32)).body) == 1


def test_every_function_from_a_program_to_a_program_is_a_declared_pass():
    root, undeclared = Path(relalg.__file__).parent, set()
    for folder in (root, root / "staging", root / "backends"):
        for path in folder.rglob("*.py"):
            text = path.read_text(encoding="utf-8")
            for node in ast.walk(ast.parse(text)) if "-> ir.Program" in text else ():
                if isinstance(node, ast.FunctionDef) and node.returns:
                    takes = {ast.unparse(x.annotation) for x in node.args.args if x.annotation}
                    is_pass = "ir.Program" in takes & set(ast.unparse(node.returns).split(" | "))
                    if is_pass and "ir_pass" not in map(ast.unparse, node.decorator_list):
                        undeclared.add(node.name)
    assert undeclared == {"rebuild", "substitute"}  # the walks of which passes are made
