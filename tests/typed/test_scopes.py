"""Annotations mean what they meant where they were written, with or without postponement."""

import sys
import textwrap

import pytest

from relalg import Float32, Float64, SchemaError, Vec3d, Vec3f

modern = pytest.mark.skipif(sys.version_info < (3, 12), reason="type parameter syntax")


@pytest.fixture(params=["", "from __future__ import annotations\n"], ids=["eager", "postponed"])
def cell(request):
    """Runs text in one namespace, as a notebook does, and returns that."""
    names = {"__name__": "notebook"}

    def run(text):
        exec(compile(request.param + textwrap.dedent(text), "<cell>", "exec"), names)
        return names

    run("from typing import *\nfrom typing_extensions import TypeVar\nfrom relalg import *")
    return run


PAIR = """
class A{0}(Relation):
    b: Field["A", Row["B"] | None]
class B(Relation):
    a: Field["B", Row[A]]
"""


@pytest.mark.parametrize("parameters", ["", pytest.param("[T]", marks=modern)])
def test_redefined_classes_refer_to_each_other(cell, parameters):
    made = [dict(cell(PAIR.format(parameters))) for _ in range(3)]
    for names in made:
        assert (names["A"].b.kind, names["B"].a.kind) == (names["B"] | None, names["A"])


@pytest.mark.parametrize("parameters", ["", pytest.param("[T]", marks=modern)])
def test_classes_in_a_function_and_a_loop(cell, parameters):
    body = textwrap.indent(PAIR.format(parameters) + "yield A, B", " " * 8)
    names = cell(
        f"A = B = int\ndef make():\n    for _ in range(2):{body}\nmade = [*make(), *make()]"
    )
    for a, b in names["made"]:
        assert (a.b.kind, b.a.kind) == (b | None, a)


def test_each_turn_keeps_its_types(cell):
    names = cell("""
        made = []
        for S in (Float32, Float64):
            class Box(Struct):
                low: Vec3[S]
            class A(Relation):
                box: Field["A", Box]
            made.append(A)
    """)
    assert [type(a.box.kind(0).low) for a in names["made"]] == [Vec3f, Vec3d]


def test_a_global_is_read_when_the_class_is_defined(cell):
    cell("""
        def make():
            class A(Relation):
                x: Field["A", Scalar]
            return A
    """)
    names = cell("Scalar = Float32; a = make(); Scalar = Float64; b = make(); Scalar = Int8")
    assert (names["a"].x.kind, names["b"].x.kind) == (Float32, Float64)


def test_types_defined_in_the_class_s_body(cell):
    names = cell("""
        Scalar = Float32
        class A(Relation):
            Scalar = Float64
            class Box(Struct):
                low: Vec3d
            x: Field["A", Scalar]
            box: Field["A", Box]
    """)
    assert (names["A"].x.kind, names["A"].box.kind) == (Float64, names["A"].Box)


@pytest.mark.parametrize("bases", ["Relation, Generic[S]", "Generic[S], Relation"])
def test_type_arguments_pass_through_generic_bases(cell, bases):
    names = cell(f"""
        S, T = TypeVar("S", default=Float32), TypeVar("T")
        def make():
            Own = Float64
            class Base({bases}):
                @field
                def pos(self) -> Vec3[S]:
                    return stored()
                own: Field[Any, Own]
            return Base
        Base = make()
        class Middle(Base[T]):
            pair: Field[Any, tuple[T, Row[Self]]]
        class Mixin(Base[Any]): ...
        class Plain(Base): ...
        class Double(Middle[Float64]): ...
        class Mixed(Mixin, Base[Float64]): ...
    """)
    assert [names[name].pos.kind for name in ("Plain", "Double", "Mixed")] == [Vec3f, Vec3d, Vec3d]
    double = names["Double"]
    assert double.pair.kind == tuple[Float64, double]
    assert names["Plain"].own.kind is Float64


@modern
def test_type_parameters_and_type_statements(cell):
    names = cell("""
        type Twice[T] = tuple[T, T]
        class Box[S](Struct):
            ends: Twice[Vec3[S]]
        class Base[S](Relation):
            box: Field[Any, Box[S]]
        class A(Base[Float64]): ...
    """)
    assert names["A"].box.kind((0, 0)).ends == (Vec3d(0), Vec3d(0))
    assert type(names["Box"]((Vec3d(0), Vec3d(0)))) is names["A"].box.kind


def test_an_unknown_name_is_named(cell):
    names = cell('class A(Relation):\n    b: Field["A", Row["Nowhere"]]')
    with pytest.raises(SchemaError, match=r"A\.b: .*Nowhere"):
        _ = names["A"].b.kind
