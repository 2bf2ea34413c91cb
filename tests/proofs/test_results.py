"""A function that returns something is told what its own kind does instead."""

import pytest

from relalg import Field, Int32, Relation, Row, StagingError, Store, invariant, operation


def test_an_operation_aborts_and_an_invariant_asserts():
    class Things(Relation):
        x: Field["Things", Int32]

    @operation
    def give_up(t: Row[Things]):
        return False

    store = Store("python")
    things = store.add(Things, 1)
    with pytest.raises(StagingError, match=r"an operation returns nothing.*abort\(\)"):
        give_up(things[0])

    @invariant
    def is_positive(t: Row[Things]):
        return t.x > 0

    with pytest.raises(StagingError, match=r"an invariant returns nothing.*assert"):
        store.check()
