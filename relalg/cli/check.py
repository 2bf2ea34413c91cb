"""`relalg check`: imports a project, and judges its relations, functions and calls."""

from __future__ import annotations

import ast
import contextlib
import inspect
from collections.abc import Iterator, Sequence
from pathlib import Path

from relalg.cli import schemas
from relalg.cli.compilers import DeviceCompiler
from relalg.cli.functions import Judge, about
from relalg.cli.importing import Made, Module, Project
from relalg.cli.reports import Diagnostic, Place, Status, Verdict, diagnose, raised_at
from relalg.cli.sources import Source
from relalg.cli.subjects import Class
from relalg.cli.syntax import Call, Outline
from relalg.frontend.abstract_arguments import is_generic
from relalg.joins.join import Join
from relalg.kernels.kernel import Kernel
from relalg.spatial.indexes import BVH, SpatialHash
from relalg.staging.errors import RelalgError
from relalg.staging.source import Position
from relalg.typed.fields import Field
from relalg.typed.globals import Global

_NEEDS_LOCALS = "the function that makes this one is not run"
_MAIN = '`if __name__ == "__main__":`'
_MOST_FRAMES = 6


def check_files(sources: Sequence[Source], compiler: DeviceCompiler | None = None) -> list[Verdict]:
    """The verdicts on these files and on what they import, by file and then by line."""
    with contextlib.closing(Project(sources)) as project:
        for source in sources:
            project.load(source)
        verdicts = _Check(project, compiler).verdicts()
    ranks = {source.file: i for i, source in enumerate(sources)}
    return sorted(verdicts, key=lambda x: (ranks.get(Path(x.place.file), len(ranks)), x.place))


class _Check:
    def __init__(self, project: Project, compiler: DeviceCompiler | None) -> None:
        self._project, self._verdicts = project, dict[tuple[Place, str], Verdict]()
        self._imported = {*project.made, *project.relations}  # and not declared in a function
        self._outlines = list({x.file: Outline(x) for x in project.modules}.values())
        for outline in self._outlines:
            self._declare_locals(outline)
        tables = [x for x in project.relations if hasattr(x, "__table__") and not is_generic(x)]
        self._faults = {cls: schemas.faults_of(cls) for cls in tables}
        broken = [cls for cls in tables if self._faults[cls]]
        sound = [cls for cls in tables if not self._faults[cls]]
        self._positions = {
            x: at for x, (at, _) in project.relations.items() if project.owns(at.file)
        }
        self._judge = Judge(sound, broken, self._positions, project.owns, compiler)
        self._by_function: dict[Made, Verdict] = {}

    def verdicts(self) -> list[Verdict]:
        for source, error in self._project.failures:
            self._raised(error, Place(str(source.file), 1, 1), "file")
        nodes = [node for outline in self._outlines for node in ast.walk(outline.tree)]
        mentioned = {getattr(node, "attr", None) or getattr(node, "id", None) for node in nodes}
        for made, (position, module) in list(self._project.made.items()):
            with self._project.entered(module.source):
                self._function(made, position, module, mentioned)
        misplaced: set[Class] = set()
        for outline in self._outlines:
            self._missing(outline)
            with self._project.entered(outline.module.source):
                for call in outline.calls():
                    self._launch(call, outline.module)
                    self._index(call, outline.module)
                    misplaced.update(self._schema(call, outline.module))
        self._relations(misplaced)
        return list(self._verdicts.values())

    def _verdict(self, place: Place, name: str, kind: str) -> Verdict:
        """One serves all that a line makes, as in a function that is called twice."""
        return self._verdicts.setdefault((place, name), Verdict(place, name, kind))

    def _declare_locals(self, outline: Outline) -> None:
        project, module = self._project, outline.module
        made = [origin.position for origin in (*project.made.values(), *project.relations.values())]
        lines = [position.line for position in made if Path(position.file) == module.file]
        with project.entered(module.source), project.recording(module.source, module):
            for error in outline.declare_locals(lines):
                self._raised(error, Place(str(module.file), 1, 1), "relation")

    def _raised(self, error: BaseException, default: Place, kind: str) -> None:
        """Report an exception at the project's innermost line, once for all that reach it."""
        error.__cause__ = error.__context__ = None
        owns, message = self._project.owns, str(error)
        places = [*dict.fromkeys(place for place in raised_at(error) if owns(place.file))]
        if isinstance(error, SyntaxError) and owns(file := error.filename or ""):
            message = error.msg
            places.append(Place(file, error.lineno or 1, max(error.offset or 1, 1)))
        if isinstance(error, SystemExit):
            message = f"it ends the program ({message}). Put that under {_MAIN}"
        *outer, place = places[-_MOST_FRAMES:] or [default]
        first, *rest = message.splitlines() or [""]
        code = type(error).__name__
        if kind == "file":
            first = f"importing {Path(place.file).name} failed: {first}".rstrip(": ")
        notes = *((place, line) for line in rest), *((at, "reached from here") for at in outer)
        verdict = self._verdict(place, Path(place.file).name, kind)
        if not verdict.diagnostics:
            verdict.add(Status.ERROR, Diagnostic(place, "error", first, code, notes))

    def _function(self, made: Made, at: Position, module: Module, mentioned: set[object]) -> None:
        project, (kind, specialiser) = self._project, about(made)
        code = getattr(inspect.unwrap(specialiser.function), "__code__", None)
        if code is not None and project.owns(code.co_filename):
            at = Position(code.co_filename, code.co_firstlineno)
        subjects = self._judge.subjects(made)
        if not project.owns(at.file):
            # An installed package's kernel matters only where the project may launch it.
            subjects = [x for x in subjects if self._positions.keys() & x.rows]
            is_relalgs = str(module.names.get("__name__")).startswith("relalg.")
            if not subjects or specialiser.name not in mentioned or is_relalgs:
                return
        unfinished = _stop(module) if made in self._imported else _NEEDS_LOCALS
        verdict = self._by_function[made] = self._verdict(Place.of(at), specialiser.name, kind)
        self._judge.judge(made, subjects, verdict, unfinished)

    def _missing(self, outline: Outline) -> None:
        """List the decorated functions that were not made."""
        file = outline.module.file
        judged = {place.line for place, _ in self._verdicts if Path(place.file).resolve() == file}
        for line, name, kind, owner in outline.decorated():
            if line not in judged:
                why = _stop(outline.module) or "the import does not reach it"
                inside = f"it is made inside {owner}(), which the import does not call"
                verdict = self._verdict(Place.of(Position(str(file), line)), name, kind)
                verdict.note(Status.UNCHECKED, inside if owner else why)

    def _launch(self, call: Call, module: Module) -> None:
        """Look for a race that comes of the fields and globals which a launch names."""
        if not isinstance(made := call.callee, Kernel | Join) or made not in self._by_function:
            return
        signature = about(made)[1].signature
        names = (p.name for p in signature.others if p.kind <= p.POSITIONAL_OR_KEYWORD)
        passed = dict(zip(names, call.args[len(signature.rows) :], strict=False)) | call.kwargs
        given = {name: x for name, x in passed.items() if isinstance(x, Field | Global)}
        is_sound = self._by_function[made].status is Status.OK
        if given and is_sound and (error := self._judge.race(made, given)):
            self._call(call, diagnose(error, _place(call, module), lambda _: False))

    def _index(self, call: Call, module: Module) -> None:
        """Stage the function that a BVH or a hash is given. Only a certain failure is reported."""
        is_index = call.callee is BVH or call.callee is SpatialHash
        if is_index and call.args and inspect.isfunction(call.args[0]):
            try:
                made = call.callee(call.args[0])
            except RelalgError as error:
                self._call(call, diagnose(error, _place(call, module), lambda _: False))
                return
            verdict = Verdict(_place(call, module), repr(made), "call")
            self._judge.judge(made, self._judge.subjects(made), verdict, _NEEDS_LOCALS)
            for found in (x for x in verdict.diagnostics if x.severity == "error"):
                self._call(call, found)

    def _schema(self, call: Call, module: Module) -> Iterator[Class]:
        """Report a schema that mixes two meshes, and yield the classes that are out of place."""
        for cls, message in [*schemas.mixed_meshes(call)][:1]:
            place, origin = _place(call, module), self._project.relations.get(cls)
            notes = [(Place.of(origin[0]), x) for _, x in self._faults.get(cls, ()) if origin]
            self._call(call, Diagnostic(place, "error", message, "SchemaError", (*notes,)))
            yield cls

    def _call(self, call: Call, found: Diagnostic) -> None:
        self._verdict(found.place, ast.unparse(call.node.func), "call").add(Status.ERROR, found)

    def _relations(self, misplaced: set[Class]) -> None:
        positions = self._positions
        for cls, faults in self._faults.items():
            # A base may be completed by its subclasses, and need not be a table itself.
            has_sound = any(issubclass(x, cls) for x, others in self._faults.items() if not others)
            if cls not in positions or cls in misplaced or (faults and has_sound):
                continue
            found = schemas.judge_relation(cls, faults, positions)
            verdict = self._verdict(found.place, found.name, found.kind)
            said = {x.place for each in self._verdicts.values() for x in each.diagnostics}
            if faults and self._is_unfinished(cls, faults):
                verdict.note(
                    Status.UNCHECKED, f"it names what the import does not reach\n{faults[0][1]}"
                )
            else:
                verdict.add(found.status, *(x for x in found.diagnostics if x.place not in said))

    def _is_unfinished(self, cls: Class, faults: Sequence[tuple[object, str]]) -> bool:
        """Whether it may name a class that was never reached."""
        is_cut = self._project.relations[cls].module.stopped or cls not in self._imported
        return bool(is_cut) and any("cannot resolve" in message for _, message in faults)


def _place(call: Call, module: Module) -> Place:
    return Place.of(Position(str(module.file), call.node.lineno), call.node.col_offset)


def _stop(module: Module) -> str | None:
    return module.stopped and (
        f"the import was stopped at {module.stopped}, which launches a kernel. Put launches under "
        f"{_MAIN}"
    )
