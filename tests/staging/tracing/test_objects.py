"""Python objects in a kernel: classes, and changes that depend on the row."""

import collections
import dataclasses
import functools
import random
from typing import NamedTuple

import numpy as np
import pytest
from support.scalars import Cases, agree, as_kernel, launched

from relalg import StagingError

AGREE, REFUSED = Cases(), Cases()
SOURCELESS = {}
exec("log = []\ndef note(): log.append(1)", SOURCELESS)


class Pair(NamedTuple):
    low: float
    high: float


@dataclasses.dataclass
class Box:
    size: float

    @property
    def positive(self):
        return self.size if self.size > 0 else 0.0

    def __add__(self, other):
        return Box(max(self.size, other.size))

    def __call__(self, y):
        return y if y > self.size else -y


class Crate(Box):
    def __init__(self, size):
        super().__init__(size if size < 3 else 3.0)
        self.__extra = 1

    @property
    def positive(self):
        return super().positive + self.__extra

    @staticmethod
    def sign(y):
        return 1 if y > 0 else -1


def doubled(function):
    @functools.wraps(function)
    def wrapper(*args):
        return 2 * function(*args)

    return wrapper


@doubled
def ramp(y):
    return y if y > 0 else 0.0


@AGREE
def classes(x, n):
    return (Box(x) + Box(1.0)).positive + Crate(x).positive + Crate.sign(x) + Box(1.0)(x)


@AGREE
def decorators_and_partials(x, n):
    return ramp(x) + functools.partial(ramp, -x)()


@AGREE
def named_tuples_merge(x, n):
    pair = Pair(x, 1.0) if x < 1 else Pair(1.0, x)
    return pair.low + 10 * pair.high


@AGREE
def list_made_in_the_branch(x, n):
    if n > 0:
        items = [x]
        items.append(2 * x)
        x = sum(items)
    return x


@AGREE
def list_changed_after_an_early_return(x, n):
    items = [x]
    if n < 0:
        return 0
    items.append(1)
    return sum(items)


@AGREE
def chosen_list_is_copied(x, n):
    items = list([1.0, x] if n > 1 else [x, 2.0])
    items.append(3)
    return items[0] + 10 * items[1] + len(items)


@REFUSED.saying(r"a Python list is changed under a branch")
def append_under_branch(x, n):
    items = []
    if x > 0:
        items.append(1)
    return len(items)


@REFUSED.saying(r"a Python list is changed under a branch")
def append_after_break(x, n):
    items = []
    for k in range(3):
        if k > x:
            break
        items += [k]
    return len(items)


@REFUSED.saying(r"a Python Box is changed under a branch")
def attribute_in_loop(x, n):
    box = Box(0)
    for _ in range(n):
        box.size += 1
    return box.size


@REFUSED.saying(r"a Python ndarray is changed under a branch")
def array_under_branch(x, n):
    array = np.zeros(2)
    if x > 0:
        np.add(array, 1, out=array)
    return array[0]


@REFUSED.saying(r"is changed under a branch")
def random_in_loop(x, n):
    return sum(random.random() for _ in range(n))


@REFUSED.saying(r"is changed under a branch")
def iterator_under_branch(x, n):
    items = iter([1, 2])
    if x > 0:
        x = max(items)
    return x + sum(items)


@REFUSED.saying(r"after a choice between lists")
def change_to_a_chosen_list(x, n):
    a, b = [1], [2]
    chosen = a if x > 0 else b
    a[0] = 5
    return chosen[0]


@REFUSED.saying(r"which list this is")
def identity_of_a_chosen_list(x, n):
    a, b = [1], [2]
    return (a if x > 0 else b) is a


@REFUSED.saying(r"a different Python Box")
def chosen_object(x, n):
    return (Box(1) if x > 0 else Box(2)).size


@dataclasses.dataclass
class Lazy:
    size: float

    def __post_init__(self):
        self.floor = max(self.size, 0)

    @functools.cached_property
    def ceiling(self):
        return min(self.size, 1)


class Slotted:
    __slots__ = ("size",)


class Bag:
    def __init__(self):
        self.items = iter([1, 2])

    def __iter__(self):
        return self.items


@AGREE
def hooks_are_rewritten(x, n):
    lazy = Lazy(x)
    return lazy.floor + 10 * lazy.ceiling + lazy.ceiling


@REFUSED.saying(r"a Python Lazy is changed")
def property_cached_under_branch(x, n):
    lazy = Lazy(x)
    return lazy.ceiling if n else 0


@REFUSED.saying(r"a Python Slotted is changed")
def slot_set_by_a_built_in(x, n):
    thing = Slotted()
    thing.size = 1
    if x > 0:
        object.__setattr__(thing, "size", 2)
    return thing.size


@REFUSED.saying(r"a Python list is changed")
def change_inside_a_foreign_object(x, n):
    items = collections.UserList()
    if x > 0:
        items.append(1)
    return len(items)


@REFUSED.saying(r"a Python list is changed")
def change_by_a_function_without_source(x, n):
    if x > 0:
        SOURCELESS["note"]()
    return len(SOURCELESS["log"])


@REFUSED.saying(r"a Python defaultdict is changed")
def default_made_under_branch(x, n):
    counts = collections.defaultdict(int)
    return (counts["a"] if x > 0 else 0) + len(counts)


@REFUSED.saying(r"iterator is changed")
def iterator_unpacked_under_branch(x, n):
    items = iter([1, 2])
    if x > 0:
        x, _ = items
    return x + sum(items)


@REFUSED.saying(r"iterator is changed")
def iterator_starred_under_branch(x, n):
    items = iter([1, 2])
    return (max(*items) if x > 0 else 0) + sum(items)


@REFUSED.saying(r"iterator is changed")
def iterator_searched_under_branch(x, n):
    items = iter([1, 2])
    return (x > 0 and 1 in items) + sum(items)


@REFUSED.saying(r"iterator is changed")
def iterator_kept_by_an_object(x, n):
    bag = Bag()
    return (sum(bag) if x > 0 else 0) + sum(bag)


@pytest.mark.parametrize("function", AGREE)
def test_agrees_with_python(function, device):
    agree(function, device)


@pytest.mark.parametrize("function", REFUSED)
def test_is_refused(function, device):
    with pytest.raises(StagingError, match=function.message):
        launched(as_kernel(function), device)
