import re
import sys
import textwrap
from pathlib import Path

import pytest
from support.cuda import need_nvrtc

from relalg import Store

PROGRAMS = Path(__file__).parents[1] / "api" / "programs"
HEADER = """\
from __future__ import annotations
from collections.abc import Callable
from typing import Any, Literal, TypeVar
from relalg import *
from relalg.domains import tetmesh

class Nodes(Relation):
    x: Field[Nodes, Float32]
    next: Field[Nodes, Row[Nodes]]

R = TypeVar("R", bound=Relation)
"""


@pytest.fixture
def check(run, tmp_path):
    def check(source, name="model.py"):
        (tmp_path / name).write_text(HEADER + textwrap.dedent(source))
        return run(tmp_path / name)

    return check


def test_the_example_programs_pass(run):
    status, verdicts, text = run(PROGRAMS / "springs.py")
    assert (status, list(verdicts.values())) == (0, ["ok"] * 5)
    assert text == "3 relations and 5 kernels: 8 ok, 0 with errors, 0 not checked\n"
    assert run(PROGRAMS / "tracers.py")[:2] == (0, {"deposit": "ok", "smooth": "ok", "clear": "ok"})
    status, verdicts, text = run(PROGRAMS / "solver.py")
    inside = dict.fromkeys(["start", "descend", "turn"], "not checked")
    assert (status, verdicts) == (0, {"inner": "ok", **inside, "screened_laplacian": "ok"})
    assert "start is not checked: x is missing, as the function that makes" in text


def test_every_kernel_is_reported_after_an_error(check):
    status, verdicts, text = check("""
        @kernel
        def races(n: Row[Nodes]):
            d = n.next.x
            n.x = d

        @kernel
        def misspelt(n: Row[Nodes]):
            n.y = 1

        @kernel
        def fine(n: Row[Nodes]):
            assert n.x > 0
            print("ran", n.x)

        if __name__ == "__main__":
            raise SystemExit("ran")
    """)
    assert (status, verdicts) == (1, {"races": "error", "misspelt": "error", "fine": "ok"})
    assert re.search(r"model.py:16:5: error: races races .*\n.*model.py:15:5: note: reads", text)
    assert "ran" not in text


def test_arguments_are_made_up_from_annotations(check):
    status, verdicts, text = check("""
        S = TypeVar("S", bound=Real)
        G = TypeVar("G", bound=Grid2)

        class Material(Struct):
            k: Float32

        @kernel
        def values(n: Row[Nodes], a: float, b: int, c: Vec3f, /, d: Material, *, e: bool):
            n.x = a + b // 2 + c.z + d.k if e else 0

        @kernel
        def rows(n: Row[Nodes], a: Row[Nodes], b: Row[Nodes] | None, c: tuple[float, int]):
            n.next = a if b is None or c[0] > c[1] else b

        @kernel
        def generic(r: Row[R], a: Field[R, Vec3[S]], b: Field[R, Row[R]], out: Global[S]):
            out.value += a[b[r]].x

        @kernel
        def grid(c: Row[G], a: Field[G, Float32], b: Field[G, Float32]):
            a[c] = b[c(1, 0)]

        @kernel
        def default(n: Row[Nodes], f: Callable[[Float32], Float32] = sqrt):
            n.x = f(n.x)
    """)
    assert (status, list(verdicts.values())) == (0, ["ok"] * 5), text
    assert "assuming" not in text


def test_a_generic_race_is_named_by_its_parameter(check):
    status, _, text = check("""
        @kernel
        def shift(r: Row[R], heat: Field[R, Float32], to: Field[R, Row[R]]):
            heat[r] = heat[to[r]]

        @kernel
        def scale(r: Row[R], heat: Field[R, Float32], total: Global[Float32]):
            total.value += heat[r]
            heat[r] = total.value
    """)
    assert status == 1
    assert "shift races on heat" in text
    assert "scale races on total" in text


def test_each_literal_and_none_is_tried(check):
    _, verdicts, _ = check("""
        @kernel
        def literal(n: Row[Nodes], mode: Literal["own", "next"] = "own"):
            n.x = n.x if mode == "own" else n.next.x

        @kernel
        def optional(n: Row[Nodes], source: Field[Nodes, Float32] | None):
            n.x = n.next.x if source is None else source[n]
    """)
    assert verdicts == {"literal": "error", "optional": "error"}


def test_a_kernel_for_a_generic_base_is_checked_on_a_subclass(check):
    _, verdicts, text = check("""
        class V(tetmesh.Vertices["E", "T"]): ...
        class E(tetmesh.Edges[V]): ...
        class T(tetmesh.Tets[V, E]): ...

        @kernel
        def smooth(v: Row[tetmesh.Vertices[Any, Any]]):
            for e in v.edges:
                v.pos += e.head.pos
    """)
    assert verdicts == {"smooth": "error"}
    assert "races on" in text


def test_what_cannot_be_checked_is_said(check):
    status, verdicts, text = check("""
        @kernel
        def callback(n: Row[Nodes], f: Callable[..., Any]):
            n.x = f(n.x)

        @kernel
        def bare_row(n):
            n.x = 1

        @kernel
        def bad_guess(n: Row[Nodes], shift):
            n.x = shift.x

        @kernel
        def good_guess(n: Row[Nodes], dt):
            n.x += dt

        if False:
            @kernel
            def never(n: Row[Nodes]): ...
    """)
    unchecked = dict.fromkeys(["callback", "bare_row", "bad_guess", "never"], "not checked")
    assert (status, verdicts) == (0, {**unchecked, "good_guess": "ok"})
    assert "no argument can be made up for f: Callable" in text
    assert "it fails assuming that n is a row with no fields" in text
    assert "good_guess is ok: assuming that dt is a float" in text
    assert "the import does not reach it" in text


def test_kernels_are_found_wherever_the_import_makes_them(check):
    _, verdicts, _ = check("""
        def make(factor):
            @kernel
            def scale(n: Row[Nodes]):
                n.x *= factor
            return scale

        table = {"double": make(2)}

        class Solver:
            @kernel
            def relax(n: Row[Nodes]):
                n.x = n.next.x

        def plain(n: Row[Nodes]):
            n.x = 0

        clear = kernel(plain)
    """)
    assert verdicts == {"scale": "ok", "relax": "error", "plain": "ok"}


def test_a_script_is_stopped_at_its_first_launch(check):
    status, verdicts, text = check("""
        @kernel
        def early(n: Row[Nodes]):
            print("ran", n.x)

        @kernel
        def needs_more(n: Row[Nodes]):
            n.x = LIMIT

        early(Store().add(Nodes, 1))
        LIMIT = 1

        @kernel
        def late(n: Row[Nodes]): ...
    """)
    assert status == 0
    assert verdicts == {"early": "ok", "needs_more": "not checked", "late": "not checked"}
    assert "stopped at model.py:21, which launches a kernel" in text
    assert "ran" not in text


@pytest.mark.parametrize("name", ["model.py", "__init__.py", "__main__.py"])
def test_the_package_and_the_folder_are_importable(check, tmp_path, name):
    (tmp_path / "project" / "inner").mkdir(parents=True)
    for file in ("__init__.py", "units.py", "inner/__init__.py", "inner/neighbour.py"):
        (tmp_path / "project" / file).write_text("A = 1.0\n")
    source = """
        import neighbour, project.units
        from .. import units

        @kernel
        def fill(n: Row[Nodes]):
            n.x = units.A + project.units.A + neighbour.A
    """
    assert check(source, f"project/inner/{name}")[:2] == (0, {"fill": "ok"})


@pytest.mark.parametrize("name", ["random.py", "__main__.py", "my-model.v2.py", "script"])
def test_any_file_name_will_do(check, name):
    source = """
        assert __name__ != "__main__"

        @kernel
        def fill(n: Row[Nodes]):
            n.x = 1 if n.x > 0 else 2
    """
    assert check(source, name)[:2] == (0, {"fill": "ok"})
    assert hasattr(sys.modules["random"], "shuffle")


@pytest.mark.parametrize(
    ("source", "message"),
    [("1 / 0", "ZeroDivisionError"), ("raise SystemExit(0)", "SystemExit"), ("import no_", "no_")],
)
def test_a_failed_import_is_an_error_with_its_line(check, source, message):
    status, _, text = check(source)
    assert status == 1
    assert re.fullmatch(
        rf".*model.py:12:1: error: importing model.py .*{message}.*\n1 file: .*\n", text
    )


def test_a_file_without_kernels_says_so(run, tmp_path):
    (tmp_path / "empty.py").write_text("")
    status, _, text = run(tmp_path / "empty.py")
    assert status == 0
    assert "makes no kernels" in text


@pytest.mark.slow
@pytest.mark.parametrize(("flags", "target"), [((), "sm_75"), (("--arch", "90"), "sm_90")])
def test_cuda_kernels_are_compiled_with_no_gpu(run, monkeypatch, flags, target):
    need_nvrtc()
    monkeypatch.setitem(sys.modules, "cupy", None)
    for name, count in ("springs", 5), ("tracers", 3):
        status, _, text = run(PROGRAMS / f"{name}.py", "--device", "cuda", *flags)
        reports = re.findall(rf" is ok: {target}: [1-9]\d* registers, no spills\n", text)
        assert (status, len(reports)) == (0, count)


def test_the_variant_that_spills_is_reported_and_so_is_a_limit_of_the_device(run, tmp_path):
    need_nvrtc()
    source = """
        many = [Field(Nodes, Float64) for _ in range(600)]

        @kernel
        def crowded(n: Row[Nodes], count: Literal[1, 160]):
            held = [field[n] for field in many[:count]]
            while n.x < 9:
                n.x += 1
                held = [a * b for a, b in zip(held, held[1:] + held[:1])]
            many[-1][n] = sum(held)

        @kernel
        def wide(n: Row[Nodes]):
            for field in many:
                field[n] = 1
    """
    (tmp_path / "limits.py").write_text(HEADER + textwrap.dedent(source))
    status, _, text = run(tmp_path / "limits.py", "--device", "cuda")
    assert status == 1
    assert re.search(r"crowded is ok: sm_75: \d+ registers, [\d,]+ bytes spilled", text)
    assert re.search(r"error: wide uses 60\d arrays.*\[DeviceError\]", text)


def test_a_missing_nvrtc_or_an_unknown_architecture_is_an_error(run, monkeypatch):
    need_nvrtc()
    status, _, text = run(PROGRAMS / "springs.py", "--device", "cuda", "--arch", "7")
    assert (status, "does not know sm_7. For --arch, choose among" in text) == (1, True)
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    status, _, text = run(PROGRAMS / "springs.py", "--device", "cuda")
    assert (status, text.count("\n"), "relalg-sim[cuda13]" in text) == (1, 1, True)


@pytest.mark.wgpu
def test_wgpu_kernels_are_compiled_on_the_adapter(run, monkeypatch):
    driver, compiled = Store("wgpu")._context.device.driver, []
    real = driver.compile
    monkeypatch.setattr(driver, "compile", lambda *args: compiled.append(real(*args)))
    status, _, text = run(PROGRAMS / "springs.py", "--device", "wgpu")
    reports = text.count(f" is ok: compiles on {driver.capabilities.adapter}\n")
    assert (status, reports, len(compiled)) == (0, 5, 5)


def test_joins_are_staged_and_race_checked_and_none_runs(check):
    status, verdicts, text = check("""
        @join
        def sums(a: Row[Nodes], b: Row[Nodes], step: float):
            a.x += step

        @join
        def races(a: Row[Nodes], b: Row[Nodes]):
            a.x += b.x

        @kernel
        def fine(n: Row[Nodes]):
            n.x = 0

        nodes = Store().add(Nodes, 3)
        sums(nodes, nodes, 1.0)

        @join
        def late(a: Row[Nodes], b: Row[Nodes]): ...
    """)
    assert verdicts == {"sums": "ok", "races": "error", "fine": "ok", "late": "not checked"}
    assert (status, "error: races races on Nodes.x [EffectError]" in text) == (1, True)
    assert "1 relation, 1 kernel and 3 joins: 3 ok, 1 with errors, 1 not checked" in text


@pytest.mark.slow
def test_a_kernel_that_emits_or_adds_to_a_worklist_is_compiled(run, tmp_path):
    need_nvrtc()
    source = """
        class Notes(Relation):
            number: Field[Notes, Float64]

        front = Worklist(Store().add(Nodes, 3))

        @kernel
        def note(n: Row[Nodes]):
            emit(Notes).number = 1

        @kernel
        def stay(n: Row[Nodes]):
            front.add(n)
    """
    (tmp_path / "rounds.py").write_text(HEADER + textwrap.dedent(source))
    status, _, text = run(tmp_path / "rounds.py", "--device", "cuda")
    assert (status, len(re.findall(r" is ok: sm_75: [1-9]\d* registers", text))) == (0, 2), text


@pytest.mark.slow
def test_joins_are_compiled_for_cuda(run, tmp_path):
    need_nvrtc()
    status, _, text = run(PROGRAMS / "contacts.py", "--device", "cuda")
    assert (status, len(re.findall(r" is ok: sm_75: [1-9]\d* registers", text))) == (0, 3)
    source = """
        class Pairs(Relation): ...

        many = [Field(Nodes, Float64) for _ in range(600)]

        @join
        def wide(a: Row[Nodes], b: Row[Nodes]):
            emit(Pairs)
            for field in many:
                field[a] += 1
    """
    (tmp_path / "limits.py").write_text(HEADER + textwrap.dedent(source))
    status, _, text = run(tmp_path / "limits.py", "--device", "cuda")
    assert (status, "error: wide uses" in text) == (1, True)
