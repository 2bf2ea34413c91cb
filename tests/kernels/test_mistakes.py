"""What newcomers try, and the error that tells them what to write instead."""

from __future__ import annotations

import copy
import dataclasses
import pickle

import numpy as np
import pytest
from support.scalars import Cases

from relalg import (
    Bool,
    DataError,
    EffectError,
    Field,
    Float32,
    Global,
    Graph,
    Grid2,
    Query,
    Relation,
    RestagingWarning,
    Row,
    SchemaError,
    StagingError,
    Store,
    Var,
    Vec2f,
    Vec3,
    join,
    kernel,
    operation,
    row_id,
    when,
)

REFUSED = Cases()


class People(Relation):
    age: Field[People, Float32]
    pos: Field[People, Vec2f]
    calls: Query[People, Calls] = Query(lambda call: call.caller)


class Calls(Relation):
    caller: Field[Calls, Row[People]]


class Cells(Grid2): ...


@dataclasses.dataclass
class Settings:
    rate: float = 2.0
    seen: list = dataclasses.field(default_factory=list)


total = Global(Float32)
changed = Global(Bool)
SUM, FOUND, SETTINGS, ARRAY = 0.0, [], Settings(), np.zeros(3)


@pytest.fixture
def store():
    store = Store("python")
    store.add(People, 3), store.add(Calls, 2)
    store[People.age], store[Calls.caller] = [-1, 0.5, 4], 1
    return store


@REFUSED.saying("People has no field 'agge'. Did you mean 'age'")
def misspelt_read(p):
    p.age = p.agge


@REFUSED.saying("People has no field 'height'. It has age, calls, pos")
def unknown_write(p):
    p.height = 1


@REFUSED.saying(r"there is no Global \* int\. .* `value`")
def global_as_a_number(p):
    p.age = total * 2


@REFUSED.saying(r"UnboundLocalError: .* `total\.value \+= x`")
def global_as_a_variable(p):
    total += p.age  # noqa: F823, F841


@REFUSED.saying(r"People\.age is the whole field\. One row's value is row\.age")
def field_as_a_number(p):
    p.age = People.age + p.age


@REFUSED.saying("no number or truth value. For that of changed, use its `value`")
def global_as_a_test(p):
    if changed:
        p.age = 0


@REFUSED.saying("Global cannot be compared with int.* `value`")
def global_in_a_comparison(p):
    p.age = 1 if total == 0 else 2


@REFUSED.saying("Field cannot be compared with int.* the whole field")
def field_in_a_comparison(p):
    p.age = 1 if People.age != 0 else 2


@REFUSED.saying("Rows cannot be compared with list of 0")
def query_in_a_comparison(p):
    p.age = 1 if p.calls == [] else 2


@REFUSED.saying("a Var is neither true nor false")
def variable_as_a_test(p):
    p.age = 1 if Var(False) else 2


@REFUSED.saying(r"when\(\) does nothing outside a `with`\n.*if when")
def builder_as_a_test(p):
    if when(p.age > 100):
        p.age = 0


@REFUSED.saying("Rows cannot be indexed. Loop over")
def query_as_a_list(p):
    p.age = p.calls[0].caller.age


@REFUSED.saying(r"Rows has no \.caller\. Loop over")
def query_as_a_table(p):
    p.age = sum(p.calls.caller)


@REFUSED.saying(r"there is no Row\[People\] \+ int\. A row is no number")
def row_as_a_number(p):
    p.age = (p + 1).age


@REFUSED.saying("A row is no number.* row_id")
def row_as_an_index(p):
    p.age = ARRAY[p]


@REFUSED.saying(r"Vec2f has no \.norm\. .* length")
def method_of_a_vector(p):
    p.age = p.pos.norm()


@REFUSED.saying(r"int has no \.value")
def member_of_a_chosen_constant(p):
    p.age = (1 if p.age > 0 else 2).value


@REFUSED.saying(r"there is no Vec2f @ int. To scale, use \*")
def product_with_a_number(p):
    p.pos = p.pos @ 2


@REFUSED.saying(r"NumPy's norm\(\) fails .* length.*\n[^\n]*p\.pos\)$")
def function_of_numpy(p):
    p.age = np.linalg.norm(p.pos)


@REFUSED.saying("a NumPy array cannot be written .* use a field")
def result_in_an_array(p):
    ARRAY[row_id(p)] = p.age


@REFUSED.saying(r"SUM is left holding .* Global\n.*SUM \+= p\.age")
def result_in_a_name(p):
    global SUM
    SUM += p.age


@REFUSED.saying(r"a Python list is left holding .*\n.*FOUND\.append")
def result_in_a_list(p):
    FOUND.append((p.pos, 1))


@REFUSED.saying("a Python list is left holding")
def result_deep_in_an_object(p):
    SETTINGS.seen.append(p)


@REFUSED.saying("a Python Settings is left holding")
def result_in_an_attribute(p):
    SETTINGS.rate += p.age


@pytest.mark.parametrize("body", REFUSED)
def test_the_error_says_what_to_do(store, body):
    with pytest.raises(StagingError, match=body.message):
        kernel(body)(store.all(People))
    assert (SUM, FOUND, SETTINGS, ARRAY.any()) == (0, [], Settings(), False)


def test_a_result_in_a_closure_is_refused(store):
    oldest = 0.0

    @kernel
    def find(p):
        nonlocal oldest
        oldest = max(oldest, p.age)

    with pytest.raises(StagingError, match="oldest is left holding"):
        find(store.all(People))
    assert oldest == 0


def test_objects_that_end_with_the_kernel_may_hold_anything(store):
    def scaled(**options):
        options["by"] = options["by"] * 2
        return options["by"]

    @kernel
    def double(p):
        FOUND.append(scaled(by=p.age))
        p.age = FOUND.pop()

    double(store.all(People))
    assert store[People.age].tolist() == [-2, 1, 8]


def test_numpy_clips_and_chooses_scalars(device):
    @kernel
    def limit(p):
        p.pos = Vec2f(np.clip(p.age, 0, 1), np.where(p.age > 0, p.age, 7))

    store, ages = Store(device), np.array([-1, 0.5, 4, np.nan])
    people = store.add(People, 4)
    store[People.age] = ages
    limit(people)
    expected = [np.clip(ages, 0, 1), np.where(ages > 0, ages, 7)]
    np.testing.assert_array_equal(store[People.pos].T, expected)


def test_numpy_knows_scalars(store):
    @kernel
    def square(p, by: float):
        p.age = np.square(p.age) * by if np.isscalar(by) and np.isscalar(p.age) else 0

    square(store.all(People), 2)
    assert store[People.age].tolist() == [2, 0.5, 32]


def test_a_flag_is_set_as_the_error_advises(store):
    def assigning(p):
        if p.age > 1:
            changed.value = True

    def reducing(p):
        changed.value |= p.age > 1
        total.value = max(total.value, p.age)

    with pytest.raises(EffectError, match=r"g\.value \|= test.*max\(g\.value, x\)"):
        kernel(assigning)(store.all(People))
    kernel(reducing)(store.all(People))
    assert (store[changed], store[total]) == (True, 4)


def test_a_set_cannot_be_collected_in_a_kernel(store):
    people = store.all(People)
    with pytest.raises(StagingError, match="Use them in a `for` loop"):
        kernel(lambda p: list(people))(people)
    with pytest.raises(StagingError, match="a `for` loop takes the set itself"):
        kernel(lambda p: [*people])(people)


def test_a_method_is_made_a_kernel_as_the_error_advises(store):
    class Simulation:
        def __init__(self):
            self.rate, self.grow = 2.0, kernel(self.body)

        def body(self, p):
            p.age *= self.rate

        decorated = kernel(body)

    with pytest.raises(StagingError, match=r"keep `kernel\(self\.method\)`"):
        Simulation().decorated(store.all(People))
    Simulation().grow(store.all(People))
    assert store[People.age].tolist() == [-2, 1, 8]


def test_a_new_object_at_each_launch_warns(store):
    @kernel
    def grow(p, settings):
        p.age += settings.rate

    kept = Settings()
    for _ in range(40):
        grow(store.all(People), kept)
    for _ in range(30):
        grow(store.all(People), Settings())
    with pytest.warns(RestagingWarning, match="grow is compiled again for each new Settings"):
        grow(store.all(People), Settings())
    assert store[People.age].tolist() == [141, 142.5, 146]


def test_a_class_that_was_defined_again_is_named_as_such(store):
    again = type("People", (Relation,), {})
    age = Field(again, Float32)

    def body(p: Row[People]): ...

    with pytest.raises(StagingError, match="two classes named People"):
        kernel(body)(Store("python").add(again, 1))

    def pair(a: Row[People], b: Row[People]): ...

    rows = Store("python").add(again, 1)
    for attempt in (lambda: operation(body).each(rows), lambda: join(pair)(rows, rows)):
        with pytest.raises(StagingError, match="two classes named People"):
            attempt()
    for attempt in (lambda: store.all(again), lambda: store[age]):
        with pytest.raises(
            SchemaError, match=r"has no People\. There are two classes named People"
        ):
            attempt()
    with pytest.raises(SchemaError, match="Add it first"):
        store.all(Cells)


def test_mistakes_in_a_schema():
    with pytest.raises(SchemaError, match="Query needs a function"):
        Query(Calls.caller)
    with pytest.raises(SchemaError, match=r"as in Vec3\[Float32\]"):
        Field(People, Vec3)


def test_mistakes_on_the_host(store):
    with pytest.raises(SchemaError, match="read_part or load_part"):
        store[People.age, 0] = 1
    with pytest.raises(DataError, match="pass a function of the row"):
        store.all(People).where(People.age == 1)


def test_a_global_is_not_taken_for_its_value_on_the_host(store):
    for attempt in (lambda: bool(changed), lambda: total == 0, lambda: 0.5 != total):  # noqa: SIM300
        with pytest.raises(StagingError, match=r"(changed|total), use store\["):
            attempt()
    assert total in [None, changed, total]
    with pytest.raises(StagingError, match="use its `value`"), Graph(store).when(lambda: changed):
        pass


def test_a_write_to_a_set_is_not_lost(store):
    with pytest.raises(AttributeError, match="age"):
        store.all(People).age = 1


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, pickle.dumps])
def test_stores_and_sets_refuse_to_be_copied(store, duplicate):
    with pytest.raises(DataError, match="save and load"):
        duplicate(store)
    with pytest.raises(DataError, match="belongs to its store"):
        duplicate(store.all(People))


def test_a_copy_of_settings_names_the_same_data():
    named = [People.age, People.calls, total, Field(People, Float32)]
    assert all(a is b for a, b in zip(copy.deepcopy(named), named, strict=True))
    assert pickle.loads(pickle.dumps(People.age)) is People.age


def test_queries_show_their_names_and_rows(store):
    assert repr(People.calls) == "<query People.calls>"
    assert repr(store.all(People)[1].calls) == "Rows([Calls[0], Calls[1]])"


def test_a_vast_set_is_shown_without_listing_its_ids():
    assert "1999999999" in Store("python").add(People, 2 * 10**9)._repr_html_()
