"""`relalg check` on schemas, on generic kernels, and on kernels that need stand-ins."""

import re

import pytest

HEADER = """\
from __future__ import annotations
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any, Generic, Literal, NamedTuple, TypeVar
from relalg import *
from relalg.domains import grid, remesh, trimesh
"""
# Pipes between tanks, in any precision and dimension, and an application with two networks.
PIPES = """
S = TypeVar("S", bound=Real)
N = TypeVar("N", bound=int)
Tc = TypeVar("Tc", bound="Tanks[Any, Any, Any]", covariant=True)
Pc = TypeVar("Pc", bound="Pipes[Any, Any]", covariant=True)

class Pipes(Relation, Generic[Tc, S]):
    @field
    def source(self) -> Row[Tc]: return stored()
    @field
    def sink(self) -> Row[Tc]: return stored()
    @field
    def width(self) -> S: return stored()

class Tanks(Relation, Generic[Pc, N, S]):
    outlets: Query[Tanks[Pc, N, S], Pc] = Query(lambda p: p.source)
    @field
    def pos(self) -> Vec[N, S]: return stored()
    @field
    def level(self) -> S: return stored()
"""
APP = """
import pipes
from pipes import N, S, Pc, Tc
class Flat(pipes.Tanks["FlatPipes", Literal[2], Float32]): ...
class FlatPipes(pipes.Pipes[Flat, Float32]): ...
class Deep(pipes.Tanks["DeepPipes", Literal[3], Float64]): ...
class DeepPipes(pipes.Pipes[Deep, Float64]): ...
"""
MESHES = """
class V(trimesh.Vertices["E", "T"]):
    heat: Field[V, Float32]
    next: Field[V, Float32]
class E(trimesh.Edges[V]): ...
class T(trimesh.Tris[V, E]): ...
class Cells(grid.Cells2):
    rho: Field[Cells, Float32]
class Corners(grid.Vertices2): ...
class Duals(grid.Duals2): ...
R = TypeVar("R", bound=Relation)
"""


@pytest.fixture
def exactly(write, run):
    """Checks app.py, whose errors and those of pipes.py must be on just the marked lines."""

    def exactly(app, library=PIPES, unchecked=()):
        files = {"app.py": HEADER + app, "pipes.py": HEADER + library}
        write(files)
        status, verdicts, text = run("app.py", "--verbose")
        lines = ((name, *x) for name in files for x in enumerate(files[name].splitlines(), 1))
        marked = {f"{name}:{i}" for name, i, line in lines if line.endswith("# E")}
        assert set(re.findall(r"^(\S+?:\d+):\d+: error", text, re.MULTILINE)) == marked, text
        assert status == bool(marked)
        assert {name for name, x in verdicts.items() if x == "not checked"} == set(unchecked), text
        return text

    return exactly


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("flow[p] = p.width * (u[p.source] - u[p.sink])", "flow[p] = p.width * u[p]"),
        ("flow[p] = u[p.source]", "flow[p.source] = u[p.source]"),
        ("u[p.sink] += flow[p]", "u[p.sink] = flow[p]"),
        ("flow[p] = p.sink.level", "flow[p] = p.level"),
        ("u[p.sink] += p.source.level", "u[p.sink] += sum(q.level for q in p.sink.outlets)"),
        ("flow[p] = p.sink.pos.y * p.width", "flow[p] = p.sink.pos.z * p.width"),
        ("p.width = flow[p]", "p.width = Float32(flow[p])"),
    ],
)  # fmt: skip
def test_an_imported_generic_kernel_is_checked_on_each_subclass(exactly, right, wrong):
    start = PIPES + "@kernel\ndef k(p: Row[Pc], u: Field[Tc, S], flow: Field[Pc, S]):\n"
    start += "    p.width += flow[p] * 0\n    "
    assert "k is ok on FlatPipes; DeepPipes" in exactly(APP, start + right)
    exactly(APP, f"{start}{wrong}  # E")


def test_the_annotation_chooses_the_subclasses_and_an_error_names_them(exactly):
    text = exactly(
        APP
        + """
@kernel
def solid(t: Row[pipes.Tanks[Any, Literal[3], Any]]): t.level = t.pos.z
@kernel
def loose(t: Row[pipes.Tanks[Any, Any, Any]]): t.level = t.pos.z  # E
@kernel
def shift(t: Row[pipes.Tanks[Any, N, S]], by: Vec[N, S], top: Global[S]):
    t.pos += by * top.value
@kernel
def either(t: Row[Flat] | Row[DeepPipes]): t.level = 0  # E
@join
def meet(t: Row[Tc], p: Row[Pc]): t.level += p.width * length(p.sink.pos - t.pos)
@kernel
def wide(t: Row[pipes.Tanks[Any, Literal[4], Any]]): t.level = t.pos.w
""",
        unchecked=["wide"],
    )
    assert "solid is ok on Deep\n" in text
    assert "when loose runs on Flat\n" in text
    assert "when either runs on DeepPipes\n" in text
    assert "meet is ok on Flat and FlatPipes; Deep and DeepPipes\n" in text
    assert "wide is not checked: Tanks is generic, and has no subclass in these files that" in text


def test_a_generic_relation_with_no_keys_needs_no_subclass(exactly):
    exactly("""
S = TypeVar("S", bound=Real)
class Stars(Relation, Generic[S]):
    @field
    def pos(self) -> Vec3[S]: return stored()
@kernel
def far(s: Row[Stars[Float64]]): s.pos += Vec3d(1)
@kernel
def scale(s: Row[Stars[S]], k: Global[S]): s.pos *= k.value
@kernel
def flat(s: Row[Stars[Any]]): s.pos = s.pos.x  # E
""")


def test_a_bound_as_an_argument_leaves_it_open(exactly):
    text = exactly(
        APP
        + """
G = TypeVar("G", bound=AnyGrid)
X = TypeVar("X", bound=Linear)
Tank = pipes.Tanks[Relation, int, Real]
@kernel
def fill(t: Row[Tank], u: FieldOf[Tank, Real], way: FieldOf[Tank, Vec[N, Real]], k: Real):
    t.pos += way[t] * u[t] * k
@kernel
def spill(p: Row[pipes.Pipes[Tank, S]], u: FieldOf[Tank, S], k: S | float):
    p.width = k * u[p]  # E
@kernel
def mean(c: Row[G], u: Field[G, X], out: Field[G, X]): out[c] = 0.5 * (u[c(1, 0)] + u[c(-1, 0)])
@kernel
def blur(c: Row[G], u: Field[G, X]): u[c] = u[c(1, 0)]  # E
@kernel
def ramp(c: Row[GridN[N]], u: FieldOf[GridN[N], Vec[N, Int32]]): u[c] = index(c)
"""
    )
    assert "fill is ok" in text


def test_a_subclass_with_no_counterpart_is_no_error(exactly):
    text = exactly(
        APP
        + """
class Leaks(Relation, Generic[N, S]):
    @field
    def pos(self) -> Vec[N, S]: return stored()
class DeepLeaks(Leaks[Literal[3], Float64]): ...
class Fish(Relation, Generic[S]):
    @field
    def depth(self) -> S: return stored()
class Cod(Fish[Float32]): ...
class Eel(Fish[Float64]): ...
@kernel
def leak(t: Row[Tc]): emit(Leaks).pos = t.pos
@kernel
def drip(t: Row[Tc]): emit(Leaks).pos = t.level  # E
@join
def swim(f: Row[Fish[Any]], t: Row[Tc]): f.depth += t.level
"""
    )
    assert "leak is ok on Deep\n" in text
    assert "swim is ok on Cod and Flat; Eel and Deep\n" in text


def test_many_open_types_hide_no_misspelling(exactly):
    parameters = ", ".join(f"{name}: Field[Any, Any]" for name in "abcd")
    source = f"""
@kernel
def typo(v: Row[V], {parameters}): v.haet = a[v]  # E
@kernel
def unclear(v: Row[V], {parameters}): v.heat = a[v][5]
"""
    assert "too many choices" in exactly(MESHES + source, unchecked=["unclear"])


def test_a_base_may_leave_a_method_to_its_subclasses(exactly):
    text = exactly("""
class Cars(Relation):
    v: Field[Cars, Float32]
    ahead: Field[Cars, Row[Cars]]
    def wish(self): raise NotImplementedError
class Calm(Cars):
    def wish(self): return 1.0
class Pushy(Cars):
    def wish(self): return self.ahead.speed  # E
@kernel
def drive(c: Row[Cars]): c.v = c.wish()
""")
    assert "when drive runs on Pushy\n" in text


def test_schemas_are_checked_with_no_kernel(exactly):
    exactly(
        APP
        + """
class Owner(Relation):
    fine: Field[Owner, Float32]
    stolen: Field[Flat, Float32]  # E
    plain: Field[Owner, float]  # E
    lost: Field[Owner, Row[Nowhere]]  # E
    mine: Query[Owner, FlatPipes] = Query(lambda p: p.source)  # E
class Heir(Owner): ...
class Swapped(pipes.Tanks[Flat, Literal[2], Float32]): ...  # E
class Strays(pipes.Pipes[FlatPipes, Float32]): ...  # E
class Open(pipes.Pipes[Flat, Any]): ...  # E
class Keyless(View):  # E
    x: Field[Keyless, Float32]
class Base(pipes.Tanks["Links", Literal[2], Float32]): ...
class Whole(Base): ...
class Links(pipes.Pipes[Whole, Float32]): ...
@kernel
def uses(o: Row[Owner]): o.stolen = 1
""",
        unchecked=["uses"],
    )


def test_a_call_that_mixes_meshes_or_passes_one_field_twice_is_an_error(exactly):
    exactly(
        MESHES
        + """
class V2(trimesh.Vertices["E2", "T2"]): ...
class E2(trimesh.Edges[V2]): ...
class T2(trimesh.Tris[V2, E2]): ...
@kernel
def smooth(v: Row[V], u: Field[V, Float32], out: Field[V, Float32]):
    out[v] = sum(u[e.head] for e in v.edges)
@kernel
def choose(v: Row[V], u: Field[V, Float32], how: Literal["own", "all"]):
    v.heat = u[v] if how == "own" else sum(u[e.head] for e in v.edges)
@kernel
def pull(r: Row[R], u: Field[R, Float32], out: Field[R, Float32], total: Global[Float32]):
    out[r] = u[r]
def main(store, vs):
    trimesh.load(store, (V, E, T), "a.obj")
    trimesh.load(store, (V2, E, T2), "b.obj")  # E
    trimesh.TriMesh(store, schema=(V, E, T2), points=[], tris=[])  # E
    smooth(vs, V.heat, V.next)
    smooth(vs, V.heat, out=V.heat)  # E
    choose(vs, V.heat, "own")
    pull(vs, V.heat, V.heat, store.total)
def shadowed(store, vs, E, smooth):
    trimesh.load(store, (V2, E, T2), "b.obj")
    smooth(vs, V.heat, V.heat)
def test_it_is_refused(vs, pytest):
    with pytest.raises(EffectError):
        smooth(vs, V.heat, V.heat)
"""
    )


def test_a_functions_declarations_are_checked_and_the_rest_does_not_run(exactly):
    text = exactly(
        """
Scalar = int
def build(Scalar, rate):
    raise SystemExit("ran")
    class Rods(Relation):
        x: Field[Rods, Float32]
        next: Field[Rods, Row[Rods]]
    class Long(Rods):
        y: Field[Long, float]  # E
    class Given(Relation):
        z: Field[Given, Scalar]
    def ahead(r): return r.next.x
    @kernel
    def races(r: Row[Rods]):
        x = ahead(r)
        r.x = x  # E
    @kernel
    def scales(r: Row[Rods]): r.x *= rate
    @kernel
    def fine(r: Row[Rods]): r.x = 1 if r.x > 0 else 2
class Suite:
    def test_default(self):
        class Valued(Relation):  # E
            x: Field[Valued, Float32] = 1
    def test_refusal(self):
        class Bad(Relation):
            x: Field[Bad, float]
        with self.assertRaises(SchemaError):
            Store().add(Bad)
""",
        unchecked=["scales"],
    )
    assert "Given is not checked" in text
    assert "scales is not checked: rate is missing" in text
    assert "ran" not in text.split()


STAND_INS = {
    "near: Neighbours[V, Literal[3], Float32]": (
        "v.next = sum(b.heat * r.z for b, r in near.around(v.pos))",
        "v.heat = sum(b.heat * r.z for b, r in near.around(v.pos))",
    ),
    "near: Neighbours[V, Any, Any]": (
        "v.next = sum(r.y for _, r in near.around(Vec2f(v.heat, 0)))",
        "v.next = sum(b.area for b, _ in near.around(Vec2f(v.heat, 0)))",
    ),
    "tree: Tree[T]": (
        "v.next = sum(t.v[0].heat for t in tree.overlapping(Box2.around(Vec2d(0, 1))))",
        "v.next = tree.nearest(v.pos, lambda t: length(t.v[0].pos - v.pos))[0].v[0].heat",
    ),
    "tree: trimesh.TriTree[T]": (
        "v.heat = tree.ray_cast(v.pos, Vec3f(0, 0, 1)).distance",
        "v.pos = tree.ray_cast(v.pos, Vec3f(0, 0, 1)).distance",
    ),
    "front: Worklist[V]": ("for e in v.edges: front.add(e.head)", "for e in v.edges: front.add(e)"),
    "rows: Set[V] | None": (
        "v.next = sum(b.heat for b in rows) if rows is not None else 0",
        "v.next = sum(b.heat for b in rows)",
    ),
    "box: grid.Grid[Cells, Corners, Duals]": (
        "v.heat = box.sample(Cells.rho, Vec2f(v.pos.x, v.pos.y))",
        "v.heat = box.sample(Cells.rho, v.pos)",
    ),
    "box: grid.Grid[Any, Any, Any]": (
        "v.heat = box.cell_at(Vec2f(v.pos.x, v.pos.y)).rho",
        "v.haet = box.cell_at(Vec2f(v.pos.x, v.pos.y)).rho",
    ),
    "mesh: trimesh.TriMesh[V, E, T]": (
        "v.next = sum(t.v[0].heat for t in mesh.tris) if v in mesh.boundary else 0",
        "v.next = sum(t.heat for t in mesh.tris)",
    ),
    "state: State[V]": (
        "state.u[v] = state.k * v.heat",
        "state.u[v] = state.k * sum(state.u[e.head] for e in v.edges)",
    ),
    "rates: Rates, law: Law": (
        "v.heat = rates.k * rates.u[v] * rates.turns if law is Law.LINEAR else 0",
        "v.heat = rates.kk",
    ),
    "f: Callable[[Vec3f], Float32]": ("v.heat = f(v.pos)", "v.pos = f(v.pos)"),
    "us: Sequence[Field[V, Float32]]": (
        "v.heat = sum(u[v] for u in us)",
        "for u in us: u[v] = sum(u[e.head] for e in v.edges)",
    ),
    "kind: type[V], u: Field[V, Any]": ("u[v] = kind.heat[v]", "u[v] = v.haet"),
}
STATE = """
@dataclass(frozen=True)
class State(Generic[R]):
    u: Field[R, Float32]
    k: float
class Rates(NamedTuple):
    u: Field[V, Float32]
    k: float
    turns: int = 1
class Law(Enum):
    LINEAR = 1
"""


@pytest.mark.parametrize("parameters", STAND_INS)
def test_a_kernel_is_staged_with_stand_ins(exactly, parameters):
    right, wrong = STAND_INS[parameters]
    head = "@kernel\ndef {}(v: Row[V], " + parameters + "):\n    "
    exactly(f"{MESHES}{STATE}{head.format('right')}{right}\n{head.format('wrong')}{wrong}  # E")


def test_a_grid_of_any_dimension_goes_with_the_row(exactly):
    source = """
from relalg.domains import particles
D, S = TypeVar("D", bound=int), TypeVar("S", bound=Real)
class Boxes(grid.Cells3[Float64], periodic=True): ...
class Nodes(grid.Vertices3[Float64], periodic=True): ...
class Middles(grid.Duals3, periodic=True): ...
class Dust(particles.Particles2[Cells]): ...
class Drops(particles.Particles3[Boxes, Float64]): ...
Point = particles.ParticlesN[grid.CellsN[D, Real], D, S]
@kernel
def right(p: Row[Point[D, S]], box: grid.GridIn[D], mass: FieldOf[grid.CellsN[D, Real], S]):
    p.cell = box.cell_at(p.pos)
    box.scatter(mass, p.pos, 1.0)
@kernel
def wrong(p: Row[Point[D, S]], box: grid.GridIn[D]): p.pos = box.cell_at(p.pos.x).center  # E
"""
    report = exactly(MESHES + source)
    assert "right is ok" in report
    assert "when wrong runs on Dust; Drops" in report


def test_a_stand_in_has_its_parameters_name(exactly):
    source = "@kernel\ndef k(v: Row[V], front: Worklist[E]): front.add(v)  # E"
    assert "in k: front holds rows of E, not Row[V]" in exactly(MESHES + source)


def test_what_a_stand_in_lacks_is_not_the_kernels_fault(exactly):
    source = """
class Settings:
    k: float
    def __init__(self): self.extra = 2.0
class Ball(Struct):
    r: Float32
    def overlaps(self, other): return self.r < other.r
@kernel
def extra(v: Row[V], s: Settings): v.heat = s.k * s.extra
@kernel
def own(v: Row[V], tree: Tree[T]): v.heat = sum(1.0 for _ in tree.overlapping(Ball(v.heat)))
@kernel
def third(v: Row[V], xs: Sequence[float]): v.heat = xs[2]
@kernel
def default(v: Row[V], xs: Sequence[float] = (1, 2, 3)): v.heat = xs[2]
@kernel
def swapped(v: Row[V], box: grid.Grid[Corners, Cells, Duals]): ...
"""
    exactly(MESHES + source, unchecked=["extra", "own", "third", "swapped"])


@pytest.mark.slow
def test_an_operation_is_proved_on_a_subclass_of_a_domains_relations(exactly):
    exactly("""
class V(remesh.Vertices["E", "T"]): ...
class E(remesh.Edges[V]): ...
class T(remesh.Tris[V]): ...
@operation
def drop(t: Row[T]): delete(t)
@operation
def strand(t: Row[T]): delete(t.v[0])  # E
""")


def test_a_failure_that_no_type_of_value_could_mend_is_an_error(run, write):
    text = """
        from __future__ import annotations
        from typing import TypeVar
        from relalg import *
        X = TypeVar("X")
        class Ends(Relation): ...
        class Rods(Relation):
            ends: Field[Rods, tuple[Row[Ends], Row[Ends]]]
        @kernel
        def third(r: Row[Rods], a: Field[Ends, X], b: Field[Rods, X]) -> None:
            b[r] = a[r.ends[2]]
        @kernel
        def of_a_struct(r: Row[Rods], b: Field[Rods, X], out: Field[Rods, Float32]) -> None:
            out[r] = b[r].mass
        @kernel
        def of_an_array(r: Row[Rods], b: Field[Rods, X], out: Field[Rods, Float32]) -> None:
            out[r] = b[r][7]
    """
    write({"rods.py": text})
    expected = {"third": "error", "of_a_struct": "not checked", "of_an_array": "not checked"}
    assert run("rods.py")[1] == expected
