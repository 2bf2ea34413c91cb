"""A recorded run as a function of arrays, with its vector-Jacobian product.

The run works in the store's own fields. Each field that it changes has a hidden twin, and swaps
bring out either the user's values or those that the forward half left.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import importlib
import itertools
import warnings
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from relalg.frontend.specialiser import parts_of
from relalg.gradients.gradient import checked_memory, inputs_of
from relalg.gradients.rounds import Round
from relalg.gradients.rules import Data, Derivation, Target
from relalg.gradients.stacks import is_swappable, saver
from relalg.gradients.tape import Tape
from relalg.graphs.bindings import frozen
from relalg.graphs.graph import Graph
from relalg.graphs.preflight import outputs_of
from relalg.graphs.runner import Runner
from relalg.runtime import steps
from relalg.runtime.specialise import tables_of
from relalg.staging.errors import DataError, RelalgError, SchemaError
from relalg.staging.ir.types import Column, Register
from relalg.staging.source import here, user_depth
from relalg.staging.stage import Staged
from relalg.storage import transfer
from relalg.store import Store
from relalg.typed.arrays import checked_slots, dtype_of
from relalg.typed.fields import Field
from relalg.typed.globals import Global, global_kind
from relalg.typed.kinds import Kind
from relalg.typed.words import checked_words

Places: TypeAlias = Sequence[Field[Any, Any] | Global[Any]]
_MOST_REMEMBERED = 64  # states of the store, to name what has changed in an error


def library(name: str) -> Any:
    """The module of the extra of that name."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise RelalgError(f"this needs {name}: pip install 'relalg-sim[{name}]'") from error


class Port(NamedTuple):
    """An input or an output."""

    target: Data
    kind: Kind

    @property
    def dtype(self) -> np.dtype[Any]:
        return dtype_of(self.kind).base


class Call(NamedTuple):
    """All that a backward half must know of its forward half, but for the inputs. Each number has
    32 bits, so that JAX can carry it."""

    serial: int
    checksum: int  # of what the run took from the store


class Simulation(Graph):
    """No method changes the store, and each gives new arrays.

    Arrays are NumPy's. On "cuda" they may be CuPy's, and `on_device` asks for those.
    """

    def __init__(
        self,
        store: Store,
        run: Graph | Callable[[], None],
        inputs: Places,
        outputs: Places,
        memory: int | None,
    ) -> None:
        super().__init__(store)
        self._context.executor.check_alone("a bridge to PyTorch or JAX")
        self.is_on_cuda = self._context.device.name == "cuda"
        self.inputs, self.outputs = self._ports(inputs, "inputs"), self._ports(outputs, "outputs")
        self._memory, self._derivation = checked_memory(memory), Derivation(self._context)
        self.call(run)
        self._check_rows_stay()
        self._serials, self._restagings = itertools.count(), 0
        self._states: dict[int, dict[object, int]] = {}
        self._taped: tuple[Call, list[int]] | None = None  # whose values the tape and twins hold
        self._finals: list[Callable[[], None]] = []  # these put back the globals that it left
        self._halves: tuple[Runner, Runner] | None = None
        self._codes: list[object] | None = None
        self._prepare()
        if names := ", ".join(x.name for x in self._tape.unreached):
            message = f"no output depends on the starting value of {names}"
            warnings.warn(f"{message}, so that derivative is zero", stacklevel=user_depth())

    def _ports(self, places: Places, role: str) -> list[Port]:
        ports = []
        for target, place in inputs_of(self._context, places, role).items():
            kind = target.kind if isinstance(target, Column) else global_kind(place)
            ports.append(Port(target, kind))
            if ports[-1].dtype.names:
                raise SchemaError(
                    f"{target} holds {kind}, which is no tensor\n{here().quote()}\n"
                    "Keep each of its parts in a field or a global of its own"
                )
        if len(ports) < len(places):
            raise SchemaError(f"{role} names a field or a global twice\n{here().quote()}")
        return ports

    def _prepare(self) -> None:
        """Follow names that were rebound, and tables that have grown."""
        body = self._recorded()
        codes: list[object] = [step.stage() for step in steps.staged(body)]
        if codes != self._codes:
            self._frozen = frozen(body)
            self._differentiate(self.outputs)
            self._codes, self._restagings = codes, self._restagings + 1
            self._reads = self._tape.reads - {x.target for x in self.inputs}
        elif self._tape.is_outgrown():
            self._halves = self._taped = None
            self._tape.schedule()

    def _differentiate(self, outputs: list[Port]) -> None:
        ends = [[x.target for x in ports] for ports in (self.inputs, outputs)]
        self._tape = Tape(self._derivation, self._frozen, ends[0], ends[1], self._memory)
        self._seeded, self._halves, self._taped = outputs, None, None

    def _parts(self) -> Iterator[Staged]:
        for step in steps.staged(self._recorded()):
            yield from parts_of(step.stage())

    def _check_rows_stay(self) -> None:
        refilled = outputs_of(self._recorded())
        for x, _ in (*self.inputs, *self.outputs):
            if isinstance(x, Column) and (x.table.is_sparse or x.table in refilled):
                raise SchemaError(
                    f"a tensor has a fixed shape, and the rows of {x} may come and go\n"
                    f"{here().quote()}\nCopy it from or to a field of another table, in the run"
                )

    def shape(self, port: Port) -> tuple[int, ...]:
        return self._rows(port.target) + dtype_of(port.kind).shape

    def _rows(self, target: Data) -> tuple[int, ...]:
        if isinstance(target, Register):
            return ()
        with self._context.access("calling a simulation") as storage:
            (rows := storage.rows(target.table)).refresh()
            return rows.shape

    def check(self, arrays: Sequence[Any], dtype: Callable[[np.dtype[Any]], object]) -> None:
        """Refuse arguments that do not fit. `dtype` gives the library's type for one of NumPy's."""
        self.check_count(arrays)
        for port, x in zip(self.inputs, arrays, strict=True):
            if x.dtype != dtype(port.dtype) or tuple(x.shape) != self.shape(port):
                raise DataError(
                    f"{port.target} takes {dtype(port.dtype)} of shape {self.shape(port)}, not "
                    f"{x.dtype} of shape {tuple(x.shape)}\n{here().quote()}\n"
                    "Convert or broadcast it first"
                )

    def check_count(self, arrays: Sequence[Any]) -> None:
        if len(arrays) != len(self.inputs):
            names = ", ".join(x.target.name for x in self.inputs)
            raise DataError(
                f"this function takes an argument for each of {names}, and was given "
                f"{len(arrays)}\n{here().quote()}"
            )

    def evaluate(self, arrays: Sequence[Any], *, on_device: bool = False) -> list[Any]:
        """The outputs. It saves nothing."""
        with self._context.access("calling a simulation"):
            self._prepare()
            with self._aside():
                self._load(self.inputs, arrays)
                self.run()
                return self._read(self.outputs, on_device)

    def forward(self, arrays: Sequence[Any], *, on_device: bool = False) -> tuple[list[Any], Call]:
        self._bindings.warn_of_changes()
        due: list[steps.Notice] = []
        with self._context.access("calling a simulation"):
            self._prepare()
            call = Call(next(self._serials) % 2**32, self._checksum())
            with self._aside():
                self._load(self.inputs, arrays)
                self._runners()[0].run(due)
                results = self._read(self.outputs, on_device)
                messages = [(notice.message(), notice.category) for notice in due]
                fields, others = self._changed()
                # Rows and keys have no twins, and a sparse grid's go with any deleted cell.
                may_resume = all(isinstance(x, Register) for x in others)
                if may_resume := may_resume and not any(x.table.is_sparse for x in fields):
                    self._finals = [saver(self._context, x)() for x in others]
            self._taped = (call, self._generations()) if may_resume else None
        for message, category in messages:
            warnings.warn(message, category, stacklevel=user_depth())
        return results, call

    def backward(
        self, call: Call, arrays: Sequence[Any], seeds: Sequence[Any], *, on_device: bool = False
    ) -> list[Any]:
        """The adjoints of a call's inputs, which were `arrays`, given those of its outputs."""
        with self._context.access("differentiating a simulation"):
            if (now := self._checksum()) != call.checksum:
                self._refuse(self._states.get(call.checksum), self._states[now])
            used = [x for x, seed in zip(self.outputs, seeds, strict=True) if seed.any()]
            if any(x not in self._seeded for x in used):
                self._differentiate(self.outputs)
            found = self._pull_back(call, arrays, seeds, on_device)
            # The seed 0 of an unused output makes NaN of an infinite slope, so leave that one out.
            if len(used) < len(self._seeded) and any(np.isnan(x).any() for x in found):
                self._differentiate(used)
                found = self._pull_back(call, arrays, seeds, on_device)
            return found

    def _pull_back(
        self, call: Call, arrays: Sequence[Any], seeds: Sequence[Any], on_device: bool
    ) -> list[Any]:
        forward, backward = self._runners()
        resumes = self._taped == (call, self._generations())
        with self._aside(resumes=resumes):
            if not resumes:
                self._load(self.inputs, arrays)
                forward.run([])
            self._load(self._shadows(self.outputs), seeds)
            backward.run([])
            return self._read(self._shadows(self.inputs), on_device)

    def _generations(self) -> list[int]:
        """Rows that are made again lose their saved values, though their own may be the same."""
        return [self._context.storage.rows(x.table).generation for x in self._changed()[0]]

    def _runners(self) -> tuple[Runner, Runner]:
        if self._halves is None:
            context, tape = self._context, self._tape
            self._halves = Runner(context, tape.forward), Runner(context, tape.backward)
        return self._halves

    def _shadows(self, ports: Sequence[Port]) -> list[Port]:
        return [Port(self._derivation.shadow(x.target), x.kind) for x in ports]

    def _changed(self) -> tuple[list[Column], list[Target]]:
        """The fields that have twins, and all else that a call changes."""
        every = self._derivation.to_save(self._tape.changes | {x.target for x in self.inputs})
        return [x for x in every if is_swappable(x)], [x for x in every if not is_swappable(x)]

    @contextlib.contextmanager
    def _aside(self, *, resumes: bool = False) -> Iterator[None]:
        """A block after which the store is as it was. One that `resumes` starts with the values
        that the last one ended with."""
        context, (fields, others) = self._context, self._changed()
        context.check_not_lent(*map(context.storage.column, fields))
        self._taped = None
        with contextlib.ExitStack() as undo:
            for restore in reversed([saver(context, x)() for x in others]):
                undo.callback(restore)
            for field in fields:
                aside = self._derivation.once(("aside", field), functools.partial(_twin, field))
                (context.executor.swap if resumes else context.executor.copy)(field, aside)
                undo.callback(context.executor.swap, field, aside)
            for restore in self._finals if resumes else ():
                restore()
            yield

    def _checksum(self) -> int:
        """Of all that the outputs may depend on, but for the inputs. Search structures follow from
        the rest, and any run may rebuild them."""
        storage, sums = self._context.storage, dict[object, int]()
        sums["a name that a kernel reads"] = self._restagings
        for x in self._derivation.ordered(self._reads):
            if isinstance(x, Register) and x.has_global:
                sums[x] = _crc(storage.register(x).read()[transfer.slot_bytes(x)])
            elif isinstance(x, Column) and not x.table.is_internal:
                sums[x] = _crc(self._context.executor.read(x))
            elif isinstance(x, Round):
                sums[x.name] = _crc(np.sort(x.rows()[0]))
        for table in {table: None for part in self._parts() for table in tables_of(part)}:
            if table in storage.tables and not table.is_internal:
                (rows := storage.rows(table)).refresh()
                cells = rows.coordinates(np.arange(rows.count)) if table.is_sparse else rows.shape
                sums[table] = _crc(cells)
        total = _crc(list(sums.values()))
        if total not in self._states and len(self._states) == _MOST_REMEMBERED:
            del self._states[next(iter(self._states))]
        self._states[total] = sums
        return total

    def _refuse(self, then: dict[object, int] | None, now: dict[object, int]) -> None:
        names = ", ".join({str(x): None for x in now if then and x in then and then[x] != now[x]})
        raise DataError(
            f"{names or 'the store'} changed between a call of this simulation and its backward "
            "pass, which needs it as it was. Change it afterwards, or make it one of the inputs"
        )

    def _load(self, ports: Sequence[Port], arrays: Sequence[Any]) -> None:
        for port, x in zip(ports, arrays, strict=True):
            self._load_one(port, x)

    def _load_one(self, port: Port, x: Any) -> None:
        executor, (target, kind) = self._context.executor, port
        if x.shape != (shape := self.shape(port)):
            raise DataError(f"{target} now has shape {shape}, and this call is for {x.shape}")
        if isinstance(target, Register):
            values = x if isinstance(x, np.ndarray) else x.get()
            executor.load_global(target, lambda: checked_words(kind, values, target.name))
        elif isinstance(x, np.ndarray):
            executor.load(target, lambda: checked_slots(kind, x, self._rows(target), target.name))
        else:
            with self._lent(target) as array:
                array[...] = x

    def _read(self, ports: Sequence[Port], on_device: bool) -> list[Any]:
        self._context.device.check()
        arrays = []
        for target, kind in ports:
            if isinstance(target, Register):
                arrays.append(np.array(transfer.read_global(self._context.storage, target, kind)))
            elif on_device:
                with self._lent(target) as array:
                    arrays.append(array.copy())
            else:
                arrays.append(self._context.executor.read(target))
        return arrays

    @contextlib.contextmanager
    def _lent(self, column: Column) -> Iterator[Any]:
        loan = self._context.executor.lend(column, in_place=False)
        try:
            yield loan.array
        finally:
            loan.end()


def _crc(values: ArrayLike) -> int:
    return zlib.crc32(np.ascontiguousarray(values).reshape(-1).view(np.uint8).data)


def _twin(field: Column) -> Column:
    return dataclasses.replace(field, name=f"{field} aside")
