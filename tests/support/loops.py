"""Random programs of counted loops, local arrays and computed slots, written straight in the IR.

Their numbers are integers, so every device must get exactly the same results. Values are uniform or
varying, and indices affine or not, by chance.
"""

from __future__ import annotations

import contextlib
import random
from typing import Literal

import numpy as np

from relalg import Array, Field, Global, Int8, Int32, Int64, Relation, Row, kernel
from relalg.kernels.kernel import derived_kernel
from relalg.staging import ir
from relalg.staging.errors import DataError
from relalg.staging.ir.builder import Builder
from relalg.staging.ir.types import Inverse, Scalar
from relalg.typed.fields import column_of

I32, I64, LENGTH = Scalar.I32, Scalar.I64, 41


class Hubs(Relation):
    given: Field[Hubs, Array[Literal[41], Int32]]
    sums: Field[Hubs, Array[Literal[41], Int32]]
    most: Field[Hubs, Array[Literal[41], Int64]]


class Items(Relation):
    x: Field[Items, Int32]
    out: Field[Items, Int32]
    hubs: Field[Items, Array[Literal[11], Row[Hubs]]]
    given: Field[Items, Array[Literal[41], Int32]]
    own: Field[Items, Array[Literal[41], Int32]]
    small: Field[Items, Array[Literal[41], Int8]]


class Spokes(Relation):
    item: Field[Spokes, Row[Items]]
    weight: Field[Spokes, Int32]


TABLE = Global(Array[Literal[41], Int32])
RESULTS = Hubs.sums, Hubs.most, Items.out, Items.own, Items.small


@kernel
def _blank(item: Row[Items], n: Int32, hub: Row[Hubs]) -> None:
    item.out = n + hub.given[0] + TABLE.value[0]


def kernel_of(write):
    """A kernel `(items, n, hub)`, whose body comes from `write(code, program)`."""

    def transform(program, _):
        write(code := Builder(), program)
        return ir.Program("written", program.row, program.parameters, code.body, "rows")

    return derived_kernel(_blank, "written", transform)


def random_kernel(seed):
    return kernel_of(lambda code, program: _Writer(seed, code, program).write())


def fill(store, seed):
    """Add the rows, pin random layouts, and give the arguments of a launch."""
    rng = np.random.default_rng(seed)
    hubs, items = store.add(Hubs, 21), store.add(Items, 37)
    for field in Hubs.given, Hubs.sums, Hubs.most, Items.given, Items.own, Items.small:
        store[field] = rng.integers(-99, 99, store[field].shape)
        if style := rng.choice(["", "", "aos", "soa"]):
            store.pin_layout(field, str(style))
    store[TABLE] = rng.integers(-99, 99, LENGTH)
    store[Items.x], store[Items.hubs] = rng.integers(0, 7, 37), rng.integers(0, 21, (37, 11))
    store.add(Spokes, 150)
    store[Spokes.item] = (37 * rng.random(150) ** rng.choice([1, 6])).astype(int)
    store[Spokes.weight] = rng.integers(0, 9, 150)
    rows = items if rng.random() < 0.7 else items.where(lambda item: item.x > 1)
    return rows, int(rng.integers(0, 4)), hubs[int(rng.integers(21))]


class _Writer:
    def __init__(self, seed, code, program):
        self.rng, self.c, self.row = random.Random(seed), code, program.row
        self.n, self.hub = program.parameters
        (load,) = (x for x in ir.walk(program.body) if isinstance(x, ir.LoadGlobal))
        self.register = load.register
        self.x = code.emit(ir.LoadField(I32, column_of(Items.x), 0, args=(self.row,)))
        self.numbers, self.variables, self.arrays, self.labels = [], [], [], []
        self.spoke = None

    def write(self):
        self.variables.append(total := self.c.variable(self.x))
        with self.locals():
            self.array()
            if self.rng.random() < 0.5:
                self.build()
            self.block(3, 4)
        self.c.emit(ir.StoreField(column_of(Items.out), 0, args=(self.row, self.c.read(total))))

    def mix(self, value):
        c, total = self.c, self.variables[0]
        c.assign(total, c.op("add", c.op("mul", c.read(total), 31), value))

    @contextlib.contextmanager
    def locals(self):
        """What the block declares may count towards the result at its end."""
        variables, arrays = list(self.variables), list(self.arrays)
        yield
        for variable in self.variables[len(variables) :]:
            if self.rng.random() < 0.7:
                self.mix(self.c.read(variable))
        for array in self.arrays[len(arrays) :]:
            with self.c.counted(self.c.const(0), self.c.const(array.length)) as k:
                self.mix(self.c.element(array, k))
        self.variables, self.arrays = variables, arrays

    def array(self):
        c, array = self.c, ir.LocalArray(I32, self.rng.choice([5, 12, 30, 30]))
        with c.counted(c.const(0), c.const(array.length)) as k:
            c.set_element(array, k, c.op("add", k, self.value(0)))
        self.arrays.append(array)

    def uniform(self):
        c, rng = self.c, self.rng
        numbers = [c.cast(number, I32) for number, _ in self.numbers]
        found = rng.choice([self.n, c.const(rng.randrange(5)), *numbers, *numbers])
        return c.read(rng.choice(self.variables)) if rng.random() < 0.25 else found

    def index(self, count):
        c, rng = self.c, self.rng
        if rng.random() < 0.3:
            return c.op("mod", self.uniform() if rng.random() < 0.5 else self.value(1), count)
        index, room = c.const(0, I64), count - 1
        for number, most in rng.sample(self.numbers, len(self.numbers)):
            factor = rng.choice([0, 1, 1, 1, 2, 5, -1])
            if most is not None and factor and abs(factor) * most <= room:
                term = c.op("mul", c.cast(number, I64), factor)
                index = c.op("add", index, c.op("add", term, most) if factor < 0 else term)
                room -= abs(factor) * most
        return c.cast(c.op("add", index, rng.randint(0, min(room, 2))), I32)

    def slots(self):
        return self.rng.choice([*[range(41)] * 4, range(1, 41, 3), range(2, 7), (9, 2, 30, 3) * 3])

    def key(self):
        if self.rng.random() < 0.3:
            return self.hub
        column, kind = column_of(Items.hubs), self.hub.type
        key = self.c.emit(ir.LoadFieldAt(kind, column, range(11), args=(self.row, self.index(11))))
        return self.c.emit(ir.Require(kind, DataError, "unset", args=(key,)))

    def load(self, field, row):
        column, slots = column_of(field), self.slots()
        args = row, self.index(len(slots))
        return self.c.cast(
            self.c.emit(ir.LoadFieldAt(column.slots[0], column, slots, args=args)), I32
        )

    def value(self, depth=2):
        c, rng = self.c, self.rng
        match rng.randrange(11 if depth else 3):
            case 0 | 1:
                return self.uniform()
            case 2:
                return self.x
            case 3 | 4 if self.arrays:
                return c.element(array := rng.choice(self.arrays), self.index(array.length))
            case 5:
                return self.load(rng.choice([Items.given, Items.own, Items.small]), self.row)
            case 6:
                return self.load(Hubs.given, self.key())
            case 7 if rng.random() < 0.5:
                return c.emit(
                    ir.LoadGlobal(I32, self.register, 0, ((41, 1),), args=(self.index(41),))
                )
            case 7:
                numbers = tuple(np.int32(rng.randrange(9)) for _ in range(12))
                return c.emit(ir.Lookup(I32, numbers, args=(self.index(12),)))
        name = rng.choice(["add", "sub", "mul", "xor", "min"])
        return c.op(name, self.value(depth - 1), self.value(depth - 1))

    def test(self):
        a = self.uniform() if self.rng.random() < 0.6 else self.c.op("and", self.value(1), 3)
        return self.c.op(self.rng.choice(["lt", "le", "eq", "ne"]), a, self.uniform())

    def store(self, field, row, reduction=None):
        c, column, slots = self.c, column_of(field), self.slots()
        index, value = self.index(len(slots)), c.cast(self.value(), column.slots[0])
        c.emit(ir.StoreFieldAt(column, slots, reduction, args=(row, index, value)))

    def statement(self):
        c, rng = self.c, self.rng
        match rng.randrange(12):
            case 0:
                self.variables.append(c.variable(self.uniform()))
            case 1 | 2:
                variable = rng.choice(self.variables)
                step = self.uniform() if rng.random() < 0.7 else self.value()
                c.assign(variable, c.op("add", c.read(variable), step))
            case 3:
                self.mix(self.value())
            case 4:
                self.store(rng.choice([Items.own, Items.own, Items.small]), self.row)
            case 5 if rng.random() < 0.7:
                self.store(Hubs.sums, self.key(), "add")
            case 5:
                self.store(Hubs.most, self.key(), "maximum")
            case 6 if self.labels:
                c.leave_if(self.test(), rng.choice(self.labels))
            case 7 if rng.random() < 0.3:
                self.array()
            case 7:
                c.emit(
                    ir.StoreField(
                        column_of(Items.own), rng.randrange(4), args=(self.row, self.value())
                    )
                )
            case _:
                index = self.index((array := rng.choice(self.arrays)).length)
                old = c.element(array, index) if rng.random() < 0.6 else self.x
                c.set_element(array, index, c.op("add", old, self.value(1)))

    def block(self, depth, length=2):
        with self.locals():
            for _ in range(self.rng.randint(1, length)):
                if depth and self.rng.random() < 0.6:
                    self.compound(depth - 1)
                else:
                    self.statement()

    def compound(self, depth):
        c, rng = self.c, self.rng
        match rng.randrange(11):
            case 0 | 1:
                test, blocks = self.test(), []
                for _ in range(2):
                    with c.block() as nodes:
                        self.block(depth)
                    blocks.append(tuple(nodes))
                c.emit(ir.If(args=(test,), blocks=tuple(blocks)))
            case 2 | 3:
                stop = c.op("and", rng.choice([self.n, self.x]), 3)
                with c.count(c.const(0), stop) if rng.random() < 0.5 else self.scope() as found:
                    self.labels.append(found[1])
                    self.numbers.append((found[0], None))
                    self.block(depth, 3)
                    self.numbers.pop(), self.labels.pop()
            case 5:
                self.nest()
            case 6:
                self.build()
            case 4 if self.spoke is None:
                self.query(depth)
            case _:
                self.counted(depth)

    def nest(self):
        """Loops like those of a matrix product, whose turns may or may not be independent."""
        c, rng, column = self.c, self.rng, column_of(Items.own)
        array, rows, columns = rng.choice(self.arrays), rng.choice([2, 3, 5]), rng.choice([2, 5, 6])
        is_field = rng.random() < 0.3 or array.length < rows * columns

        def load(index):
            if is_field:
                return c.emit(ir.LoadFieldAt(I32, column, range(41), args=(self.row, index)))
            return c.element(array, index)

        with self.turns(rows) as i, self.turns(columns) as j:
            at = c.op("add", c.op("mul", i, rng.choice([columns] * 5 + [1, 0])), j)
            with self.turns(rng.choice([3, 13])) as k:
                args = self.row, c.op("add", c.op("mul", k, 2), rng.choice([i, j]))
                term = c.emit(ir.LoadFieldAt(I32, column_of(Items.given), range(41), args=args))
                other = load(rng.choice([i, j])) if rng.random() < 0.25 else self.value(0)
                value = c.op("add", c.op("mul", load(at), 3), c.op("xor", term, other))
                if is_field:
                    c.emit(ir.StoreFieldAt(column, range(41), args=(self.row, at, value)))
                else:
                    c.set_element(array, at, value)

    def build(self):
        """An array that is filled, perhaps overwritten, changed, and copied to a field."""
        c, rng, array = self.c, self.rng, ir.LocalArray(I32, 30)
        for count in 30, rng.choice([30, 30, 29, 1]):
            with self.turns(count) as k:
                c.set_element(array, k, c.op("add", k, self.value(rng.randrange(2))))
        self.arrays.append(array)
        for _ in range(rng.randrange(3)):
            self.statement()
        with self.turns(rng.choice([30, 30, 30, 29])) as k:
            value = c.element(array, c.op("sub", 29, k) if rng.random() < 0.15 else k)
            c.emit(ir.StoreFieldAt(column_of(Items.own), range(5, 35), args=(self.row, k, value)))
        if rng.random() < 0.8:
            self.arrays.remove(array)

    @contextlib.contextmanager
    def turns(self, count):
        with self.c.counted(self.c.const(0), self.c.const(count)) as number:
            self.numbers.append((number, count - 1))
            yield number
            self.numbers.pop()

    def query(self, depth):
        c, key, weight, x = self.c, column_of(Spokes.item), column_of(Spokes.weight), self.x
        self.spoke = spoke = ir.Input(key.table)
        with c.block() as nodes:
            self.x = c.emit(ir.LoadField(I32, weight, 0, args=(spoke,)))
            if self.rng.random() < 0.5:
                self.block(depth)
            else:  # which may go along a long row, or lane by lane
                with c.counted(c.const(0), c.op("add", self.n, 1)) as k:
                    total, term = (
                        self.variables[0],
                        c.op("mul", c.op("add", k, self.uniform()), self.x),
                    )
                    c.assign(total, c.op(self.rng.choice(["add", "sub"]), term, c.read(total)))
        self.spoke, self.x = None, x
        c.emit(ir.ForEach(Inverse(((key, 0),)), spoke, args=(self.row,), blocks=(tuple(nodes),)))

    @contextlib.contextmanager
    def scope(self):
        with self.c.scope() as label:
            yield self.n, label

    def counted(self, depth):
        c, rng = self.c, self.rng
        kind, most = rng.choice([I32, I64]), rng.choice([1, 2, 3, 4, 4, 8])
        low, high = c.const(0, kind), c.const(most + 1, kind)
        if rng.random() < 0.25:
            high = c.cast(c.op("mod", rng.choice([self.uniform(), self.x]), most + 2), kind)
        if rng.random() < 0.1:
            low = c.cast(c.op("and", rng.choice([self.uniform(), self.x]), 1), kind)
        step = rng.choice([1, 1, 1, 1, 2, -1])
        if step < 0:
            low, high = c.const(most, kind), c.const(-1, kind)
        with c.counted(low, high, step) as number:
            self.numbers.append((number, most))
            self.block(depth)
            self.numbers.pop()
