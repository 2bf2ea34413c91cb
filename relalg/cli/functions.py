"""Stages, race-checks, proves and compiles one function, on each relation that it may run over."""

from __future__ import annotations

import itertools
import math
import re
import warnings
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from relalg import proofs
from relalg.cli.compilers import DeviceCompiler
from relalg.cli.importing import Made
from relalg.cli.reports import Diagnostic, Place, Status, Verdict, diagnose
from relalg.cli.stand_ins import trials
from relalg.cli.subjects import Class, Subject, are_related, subject_on, subjects_of
from relalg.cli.trials import NOT_OF_ROWS, Trial
from relalg.constraints.definitions import Definition
from relalg.constraints.schema import check_viewdef, schema_named_by
from relalg.edits.operation import Operation
from relalg.frontend.abstract_arguments import UnknowableError
from relalg.frontend.specialiser import Specialiser, specialiser_of
from relalg.joins.join import Join
from relalg.kernels.kernel import Kernel
from relalg.kernels.sweep import Sweep
from relalg.spatial.indexes import Index, index_specialiser
from relalg.staging.errors import (
    DeviceError,
    EffectError,
    RelalgError,
    SchemaError,
    VerificationError,
)
from relalg.staging.source import Position

_MOST_TRIALS = 48  # for one subject
_CERTAIN = EffectError | VerificationError  # no choice of types could mend these


class _Failure(NamedTuple):
    trial: Trial
    error: Exception

    @property
    def progress(self) -> tuple[float, ...]:
        """How far staging came. The trial that came furthest had the types that were meant."""
        if isinstance(self.error, _CERTAIN | UnknowableError):
            return (math.inf if isinstance(self.error, _CERTAIN) else -1,)
        return tuple(int(x) for x in re.findall(r"^  \S+:(\d+) ", str(self.error), re.MULTILINE))


def about(made: Made) -> tuple[str, Specialiser[Any, Any]]:
    """The name of its decorator, and its specialiser."""
    if isinstance(made, Definition):
        return made.role, made
    if isinstance(made, Index):
        return "index", index_specialiser(made)
    kinds = {Sweep: "sweep", Kernel: "kernel", Join: "join", Operation: "operation"}
    return next(name for cls, name in kinds.items() if isinstance(made, cls)), specialiser_of(made)


class Judge:
    """Judges functions on the sound relations of a project."""

    def __init__(
        self,
        relations: Sequence[Class],
        broken: Sequence[Class],
        positions: Mapping[Any, Position],
        owns: Callable[[str], bool],
        compiler: DeviceCompiler | None,
    ) -> None:
        self._relations, self._broken, self._positions = relations, broken, positions
        self._owns, self._compiler = owns, compiler

    def subjects(self, made: Made) -> list[Subject]:
        found = subjects_of(about(made)[1].signature, self._relations)
        return [x for x in found if set(x.rows).isdisjoint(self._broken)] or found

    def judge(
        self, made: Made, subjects: Sequence[Subject], verdict: Verdict, unfinished: str | None
    ) -> None:
        """Add to a verdict. `unfinished` says why names may be missing, if they may."""
        variants, details = [], dict[str, None]()
        errors: dict[Place, tuple[Diagnostic, list[str]]] = {}
        names = Counter(subject.name() for subject in subjects)
        with warnings.catch_warnings(record=True, action="always") as warned:
            outcomes = [(subject, self._search(made, subject)) for subject in subjects]
        verdict.add(Status.OK, *map(_warning, warned or ()))
        passed = {row for x, each in outcomes if not isinstance(each, _Failure) for row in x.rows}
        for subject, outcome in outcomes:
            name = subject.name(in_full=names[subject.name()] > 1)
            if not isinstance(outcome, _Failure):
                trial, staged = outcome
                variants += staged
                verdict.tables += [name] * bool(name)
                details[_assumed(trial)] = None
            elif passed and _is_never_launched(outcome, subject, passed):
                continue
            elif (doubt := self._doubt(outcome, unfinished)) is not None:
                verdict.note(Status.UNCHECKED, f"on {name}, {doubt}" if subjects[1:] else doubt)
            else:
                found = diagnose(outcome.error, self._home(subject, verdict), self._owns)
                errors.setdefault(found.place, (found, []))[1].append(name)
                verdict.tables += [name] * bool(name)
        annotated = about(made)[1].signature.relation()
        for found, failing in errors.values():
            is_plain = len(subjects) == 1 and subjects[0].rows[0] in (annotated, None)
            on = (found.place, f"when {verdict.name} runs on {'; '.join(failing)}")
            verdict.add(Status.ERROR, found._replace(notes=found.notes + (on,) * (not is_plain)))
        if variants and verdict.status is Status.OK:
            self._compile(made, variants, verdict, next(filter(None, details), ""))

    def _home(self, subject: Subject, verdict: Verdict) -> Place:
        """An installed kernel's error is shown at the project's class."""
        places = (Place.of(self._positions[x]) for x in subject.rows if x in self._positions)
        return verdict.place if self._owns(verdict.place.file) else next(places, verdict.place)

    def race(self, made: Made, given: Mapping[str, Any]) -> EffectError | None:
        """The race that a function has with these fields and globals, whatever else it is given."""
        specialiser, found = about(made)[1], None
        subjects = self.subjects(made)
        if subjects[0].rows == (None,):  # it runs on any relation, so try those of the fields
            relations = dict.fromkeys(x.relation for x in given.values() if hasattr(x, "relation"))
            subjects = [
                subject_on(specialiser.signature, [cls]) or subjects[0] for cls in relations
            ]
        for subject in subjects:
            each = trials(specialiser.signature, subject, self._relations, given)
            for trial in itertools.islice(each, _MOST_TRIALS):
                try:
                    calls = trial.calls()
                except (UnknowableError, RelalgError):
                    continue
                for call in calls:
                    try:
                        specialiser.variant(tuple(trial.tables), call, trial.resolve)
                    except EffectError as error:
                        found = found or (None if trial.guesses or trial.uses_defaults else error)
                    except RelalgError:
                        continue
                    else:
                        return None
        return found

    def _search(self, made: Made, subject: Subject) -> tuple[Trial, list[Any]] | _Failure:
        """The first trial that passes, with its variants; or else the one that came furthest."""
        failures: list[_Failure] = []
        for trial in trials(about(made)[1].signature, subject, self._relations):
            if len(failures) == _MOST_TRIALS:
                error = UnknowableError("its annotations leave too many choices of types")
                return _Failure(trial, error)
            try:
                return trial, _staged(made, trial)
            except (UnknowableError, RelalgError) as error:
                failures.append(_Failure(trial, error))
                lacks = any(f" {x.__name__} has no field" in str(error) for x in subject.rows if x)
                if lacks or isinstance(error, _CERTAIN | _UndecidedError):
                    return failures[-1]
        is_lookup = isinstance(failures[0].error.__cause__, AttributeError | IndexError)
        if is_lookup and failures[1:] and len({str(x.error) for x in failures}) == 1:
            first = failures[0].trial  # numbers and vectors failed alike, so it is not their fault
            first.guesses = [x for x in first.guesses if x.causes != NOT_OF_ROWS]
            return failures[0]
        return max(failures, key=lambda x: (x.progress, not self._doubt(x, None)))

    def _doubt(self, failure: _Failure, unfinished: str | None) -> str | None:
        """Why a failure may not be the function's fault."""
        (trial, error), text = failure, str(failure.error)
        fault = f"{type(error).__name__}: {text}"
        if isinstance(error, UnknowableError):
            return text
        if isinstance(error.__cause__, NameError) or "cannot resolve the annotation" in text:
            missing = re.search(r"'(\w+)'", text.rpartition(": ")[2] if "\n" not in text else text)
            return (
                unfinished and f"{missing[1] if missing else 'a name'} is missing, as {unfinished}"
            )
        if trial.generic and not isinstance(error, EffectError):
            return f"{trial.generic[0]} is generic, and has no subclass in these files that fits"
        if isinstance(error, SchemaError):
            named = (x.__name__ for x in self._broken if re.search(rf"\b{x.__name__}\.", text))
            if name := next(named, None):
                return f"the relation {name} has an error"
        lacking = re.search(r"(\w+) has no field", text)
        if isinstance(error, _CERTAIN) or (lacking and lacking[1] not in trial.doubted):
            return None
        if any(re.search(guess.causes, text) for guess in trial.guesses):
            return f"it fails {_assumed(trial)}. Annotate it more closely\n{fault}"
        return None

    def _compile(self, made: Made, variants: list[Any], verdict: Verdict, assumed: str) -> None:
        needs = ""
        try:
            if self._compiler and isinstance(made, Kernel):
                needs = self._compiler.compile(variants)
            elif self._compiler and isinstance(made, Join):  # edits run on the host
                needs = self._compiler.compile_joins(variants)
        except DeviceError as error:
            verdict.add(Status.ERROR, diagnose(error, verdict.place, self._owns))
        except RelalgError as error:  # this is the fault of the made-up store
            verdict.note(Status.UNCHECKED, f"{type(error).__name__}: {error}")
        else:
            if detail := f"{needs}\n{assumed}".strip():
                verdict.note(Status.OK, detail)


class _UndecidedError(UnknowableError): ...


def _staged(made: Made, trial: Trial) -> list[Any]:
    """Stage and prove each call."""
    try:
        calls = [index_specialiser(made).builds] if isinstance(made, Index) else trial.calls()
    except RelalgError as error:
        raise UnknowableError(f"its arguments cannot be made up: {error}") from None
    try:
        variants = [about(made)[1].variant(tuple(trial.tables), x, trial.resolve) for x in calls]
    except SystemExit:
        raise UnknowableError("staging it ends the program") from None
    if isinstance(made, Operation):
        reasons = [proofs.prove(x, schema_named_by(x.staged, trial.nearby)) for x in variants]
        for reason in filter(None, reasons):
            raise _UndecidedError(
                f"it could be neither proved nor refuted ({reason}), so it will run with checks"
            )
    elif isinstance(made, Definition) and made.role == "viewdef":
        check_viewdef(variants[0])
    return variants


def _assumed(trial: Trial) -> str:
    texts = dict.fromkeys(guess.text for guess in trial.guesses)
    return f"assuming that {' and '.join(texts)}" if texts else ""


def _is_never_launched(failure: _Failure, subject: Subject, passed: set[Class | None]) -> bool:
    """Whether a function that passes on other relations fails because it is not meant for these.

    A base may leave a method to its subclasses, and a 2D mesh may have only 3D particles beside it.
    """
    if isinstance(failure.error.__cause__, NotImplementedError):
        return any(row.__subclasses__() for row in subject.rows if row)
    is_odd_pair = not are_related(*subject.rows) and passed.issuperset(subject.rows)
    return (failure.trial.is_mixed or is_odd_pair) and not isinstance(failure.error, _CERTAIN)


def _warning(warned: warnings.WarningMessage) -> Diagnostic:
    place = Place.of(Position(warned.filename, warned.lineno))
    message = str(warned.message).partition("\n")[0]
    return Diagnostic(place, "warning", message, warned.category.__name__)
