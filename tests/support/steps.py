"""What a test does to a store. Each step is called with the store, and is the same on any."""

from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from support.lent import assign


@dataclass
class Launch:
    """Over all rows, or over those that a mask picks."""

    kernel: Any
    relation: type
    arguments: tuple
    mask: np.ndarray | None = field(default=None, repr=False)
    _sets: WeakKeyDictionary = field(default_factory=WeakKeyDictionary, repr=False)

    def rows(self, store):
        """The same set each time, so that what a launch keeps on it must survive other steps."""
        if store not in self._sets:
            rows = store.all(self.relation)
            self._sets[store] = rows if self.mask is None else rows.where(self.mask)
        return self._sets[store]

    def __call__(self, store):
        self.kernel(self.rows(store), *self.arguments)


@dataclass
class Load:
    target: Any
    data: np.ndarray = field(repr=False)

    def __call__(self, store):
        store[self.target] = self.data


@dataclass
class Swap:
    a: Any
    b: Any

    def __call__(self, store):
        store.swap(self.a, self.b)


@dataclass
class Copy:
    source: Any
    target: Any

    def __call__(self, store):
        store.copy(self.source, self.target)


@dataclass
class Borrow:
    """Writes through a loan, and launches a kernel while it lasts."""

    target: Any
    order: str
    data: np.ndarray = field(repr=False)
    meanwhile: Launch

    def __call__(self, store):
        with store.borrow(self.target, order=self.order) as array:
            # Storage order is free to differ between devices, so there all rows get one value.
            assign(array, self.data if self.order == "host" else self.data[:1])
            self.meanwhile(store)
