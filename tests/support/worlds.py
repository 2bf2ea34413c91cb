"""A random schema with data and race-free kernels, the same for the same seed.

    world = World(seed, tmp_path)
    oracle, store = world.fill(Store("python")), world.fill(cpu_store(8, threads=3))
    for step in world.steps(12):
        step(oracle)
        step(store)
        world.assert_equal(store, oracle)

Kernels may run in any order and on any subset. Results are exact until some hundred thousand terms
have been added to one float.
"""

import random

import numpy as np

from relalg import Store
from support.expressions import PRELUDE
from support.kernels import kernel_source
from support.schemas import REALS, Schema
from support.sources import import_source
from support.steps import Borrow, Copy, Launch, Load, Swap

USUAL_SEEDS, USUAL_STEPS = range(30), 8
_IMPORTS = (
    "from __future__ import annotations\n\nfrom typing import Literal\n\nfrom relalg import *"
)


def leaf_views(array, axes):
    """A view for each scalar of the values in an array whose first `axes` axes count rows."""
    views = []
    for where in np.ndindex(array.shape[axes:]):
        part = array[(..., *where)]
        names = part.dtype.names
        views += [view for n in names for view in leaf_views(part[n], axes)] if names else [part]
    return views


class World:
    """`kernels` maps each kernel to its relation. `features` names what has been generated."""

    def __init__(self, seed, folder, kernels=4):
        self._rng, self._numbers = random.Random(seed), np.random.default_rng(seed)
        self.features = set()
        self.schema = Schema(self._rng)
        weights = [4, 2, 1, 2, 1.5, 1.5]
        tables = self._rng.choices(list(self.schema.tables.values()), weights, k=kernels)
        sources = [
            kernel_source(self._rng, self.schema, table, f"kernel{i}", self.features)
            for i, table in enumerate(tables)
        ]
        self.path = folder / f"world_{seed}_{kernels}.py"
        text = "\n\n\n".join([_IMPORTS, self.schema.source(), PRELUDE, *sources]) + "\n"
        self.module = import_source(self.path, text)
        self.kernels = {
            getattr(self.module, f"kernel{i}"): getattr(self.module, table.name)
            for i, table in enumerate(tables)
        }
        self._blank = self._with_tables(Store("python"))
        self._members = self.schema.fields + self.schema.globals
        self._loads = [Load(self.find(member), self._data(member)) for member in self._members]

    def find(self, member):
        """The `Field` or `Global` that a member of the schema describes."""
        return getattr(getattr(self.module, member.table or "", self.module), member.name)

    def _with_tables(self, store):
        for table in self.schema.tables.values():
            store.add(getattr(self.module, table.name), table.shape)
        return store

    def fill(self, store):
        """Give an empty store the tables and their first data, and return it."""
        return self.load(self._with_tables(store))

    def load(self, store):
        for load in self._loads:
            load(store)
        return store

    def _data(self, member):
        shape = self.schema.tables[member.table].shape if member.table else ()
        dtype = member.kind.annotation.lower() if member.kind.family == "scalar" else None
        array = np.array(self._blank[self.find(member)], dtype)
        for view, leaf in zip(leaf_views(array, len(shape)), member.kind.leaves, strict=True):
            view[...] = self._column(leaf, view.size).reshape(shape)
        return array

    def _column(self, leaf, count):
        numbers = self._numbers
        if leaf.is_key:
            return self._keys(leaf, count)
        if leaf.type == "Bool":
            return numbers.random(count) < 0.5
        if leaf.type in REALS:
            return numbers.integers(-128, 128, count) / 4
        limits = np.iinfo(leaf.type.lower())
        wide = numbers.integers(limits.min, limits.max, count, limits.dtype, endpoint=True)
        return wide >> numbers.integers(0, limits.bits, count, limits.dtype)

    def _keys(self, leaf, count):
        numbers, targets = self._numbers, self.schema.tables[leaf.type].count
        if not targets:
            return np.full(count, -1)
        spread = self._rng.choice(["even degrees", "random degrees", "skewed degrees"])
        self.features.add(spread)
        if spread == "even degrees":
            keys = numbers.permutation(count) % targets
        else:
            power = 4 if spread == "skewed degrees" else 1
            keys = numbers.permutation(targets)[
                (numbers.random(count) ** power * targets).astype(int)
            ]
        return np.where(numbers.random(count) < 0.3 * leaf.nullable, -1, keys)

    def launch(self, kernel=None):
        """A launch of one kernel, or of any, with new arguments and perhaps on a subset."""
        rng = self._rng
        kernel = kernel or rng.choice(list(self.kernels))
        relation, mask = self.kernels[kernel], None
        shape = self.schema.tables[relation.__name__].shape
        if rng.random() < 0.3:
            mask = self._numbers.random(shape) < rng.choice([0, 0.1, 0.5, 0.97])
            self.features.add("subset" if mask.any() else "empty subset")
        self.features.add("launch" if all(shape) else "empty table")
        return Launch(kernel, relation, (rng.randint(-3, 20), rng.randint(-20, 20) / 4), mask)

    def change(self):
        """A load, a swap, a copy or a borrow."""
        rng, what = self._rng, self._rng.choice(["load", "load", "swap", "copy", "borrow"])
        fields = self.schema.tables[rng.choice(list(self.kernels.values())).__name__].fields
        if what == "borrow":
            member, order = rng.choice(fields[:5]), rng.choice(["host", "storage"])
            self.features.add(f"borrow in {order} order")
            data = self._data(member)
            if order == "storage":
                data = data.reshape(-1, *data.shape[len(self.schema.tables[member.table].shape) :])
            return Borrow(self.find(member), order, data, self.launch())
        if rng.random() < 0.5:  # the keys that a query inverts are in other tables
            fields = rng.choice(list(self.schema.tables.values())).fields
        if what == "load":
            member = rng.choice(fields)
            self.features.add("load keys" if member.kind.leaves[-1].is_key else "load values")
            return Load(self.find(member), self._data(member))
        pair = rng.choice([(a, b) for a in fields for b in fields if a != b and a.kind == b.kind])
        self.features.add(f"{what} {'keys' if pair[0].kind.leaves[-1].is_key else 'values'}")
        return (Swap if what == "swap" else Copy)(*map(self.find, pair))

    def steps(self, count):
        """A launch of each kernel, then `count` more steps of any kind, repeats included."""
        steps = list(map(self.launch, self.kernels))
        for _ in range(count):
            earlier = self._rng.choice([step for step in steps if isinstance(step, Launch)])
            make = self._rng.choice([self.change, self.change, self.launch, None])
            steps.append(make() if make else earlier)
        return steps

    def assert_equal(self, store, expected, note=""):
        """Compare every field and global. The sign of a zero may depend on a reduction's order."""
        for member in self._members:
            ours, theirs = (np.asarray(s[self.find(member)]) for s in (store, expected))
            if not np.array_equal(ours, theirs):
                where = np.argwhere(ours != theirs)[0].tolist()
                raise AssertionError(
                    f"{member.table or 'global'}.{member.name}{where} is {ours[tuple(where)]}, not "
                    f"{theirs[tuple(where)]}, in {self.path} {note}"
                )
