"""Which values, variables and jumps are the same for rows that run side by side."""

import pytest

from relalg.staging import ir
from relalg.staging.analysis.indices import Indices
from relalg.staging.analysis.uniformity import Uniformity
from relalg.staging.ir.builder import Builder
from relalg.staging.ir.types import Scalar


def analysed(code):
    return Uniformity(
        ir.Program("example", code.item.node, code.program("").parameters, code.body, "items")
    )


@pytest.mark.parametrize("varies", [False, True])
def test_a_variable_varies_if_a_branch_that_sets_it_does(varies):
    c = Builder()
    n = c.parameter()
    outer = c.var(0)
    with c.when((c.item if varies else n) < 3):
        outer.set(n)
        inner = c.var(n)
        inner.set(inner.get() + 1)
    outer.get()
    found = analysed(c)
    assert found.is_uniform(outer.variable) is not varies
    assert found.is_uniform(inner.variable)


@pytest.mark.parametrize("is_read_later", [False, True])
def test_rows_agree_on_a_counter_until_they_have_left_its_loop(is_read_later):
    c = Builder()
    count = c.var(0)
    with c.loop() as done:
        c.leave_if(count.get() >= c.item, done)
        count.set(count.get() + 1)
    if is_read_later:
        count.get()
    found, nodes = analysed(c), list(ir.walk(c.body))
    assert found.is_uniform(count.variable) is not is_read_later
    assert found.needs_mask([x for x in nodes if isinstance(x, ir.Assign)][-1]) is is_read_later
    assert found.loses_rows(next(x for x in nodes if isinstance(x, ir.Loop)))


def test_a_jump_varies_if_it_passes_rows_that_wait_at_the_end_of_a_scope():
    c = Builder()
    n = c.parameter()
    with c.scope() as outer:
        c.leave_if(n < 0, outer)
        with c.scope() as inner:
            c.leave_if(c.item < 0, inner)
            c.leave_if(n < 1, outer)
    jumps = [x for x in ir.walk(c.body) if isinstance(x, ir.Leave)]
    assert list(map(analysed(c).is_uniform, jumps)) == [True, False, False]


def test_an_affine_form_is_kept_only_where_nothing_wraps():
    c = Builder()
    with c.counted(c.const(0), c.const(100)) as i:
        index = c.op("add", c.op("mul", i, 24), 3)
        narrow, large = c.cast(index, Scalar.I8), c.op("mul", index, 1 << 21)
    indices = Indices(c.body)
    assert indices.form(index) == ({i: 24}, 3)
    assert indices.bounds(index) == (3, 2379)
    for wraps in narrow, large:
        assert indices.form(wraps) == ({wraps: 1}, 0)
        assert indices.bounds(wraps) == (wraps.type.lowest, wraps.type.highest)


def test_a_count_that_is_used_only_under_a_branch_still_lasts_from_turn_to_turn():
    c = Builder()
    count = c.var(0)
    with c.counted(c.const(0), c.const(9)) as k, c.when(c.op("lt", k, c.item.node)):
        count.set(count.get() + 1)
    assert not analysed(c).is_uniform(count.variable)
