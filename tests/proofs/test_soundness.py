"""The prover against a model checker that runs the same source as plain Python."""

import collections
import itertools
import random
import re

import pytest
from support import edit_sources
from support.edit_model import BLANK, Model, small_states
from support.seeds import seeds
from support.sources import import_source

from relalg import EffectError, StagingError, VerificationError
from relalg.constraints.schema import schema_of
from relalg.frontend.specialiser import specialiser_of
from relalg.proofs import prove
from relalg.typed.relations import table_of


def first_fault(source, nullable):
    """The size of the first state from which the model goes wrong, and how."""
    model, fields = Model(source), [name for name in ("flag", "next") if f".{name}" in source]
    for state in small_states(fields, random.Random(0)):
        if model.enter(state) is None:
            nodes = [("Nodes", i) for i in state["Nodes"]]
            for a, b in itertools.product(nodes, nodes + [None] * nullable):
                if model.fault(state, a, b) not in (None, "overwrite"):
                    return (len(state["Nodes"]), len(state["Links"])), (state, a, b)
    return None, None


def printed_case(message):
    def value(text):
        row = re.fullmatch(r"(\w+)\[(\d+)\]", text)
        return (row[1], int(row[2])) if row else {"None": None, "True": True, "False": False}[text]

    state = {}
    for table, blank in BLANK.items():
        count = re.search(rf"(?m)^  {table}: (\d+) row", message)
        state[table] = {i: dict(blank) for i in range(int(count[1]) if count else 0)}
    for table, i, fields in re.findall(r"(?m)^ +(?:with )?(\w+)\[(\d+)\]: (.*)$", message):
        pairs = (field.split(" = ") for field in fields.split(", "))
        state[table][int(i)] |= {name: value(text) for name, text in pairs}
    return state, *map(value, re.search(r"edit\(a=(.*), b=(.*)\), on", message).groups())


def check_refutation(source, message, size):
    """The printed case is allowed, goes wrong, and is no larger than the model's own."""
    state, a, b = printed_case(message)
    model, shown = Model(source), f"{source}\n{message}"
    assert model.enter(state) is None, shown
    assert model.fault(state, a, b) is not None, shown
    own = len(state["Nodes"]), len(state["Links"])
    assert size is None or (max(own), sum(own)) <= (max(size), sum(size)), shown


def compare(source, path):
    """The prover's verdict, once the model agrees with it."""
    module = import_source(path, edit_sources.with_schema(source))
    tables = [module.Nodes, module.Links] + [module.Pairs] * ("Pairs" in source)
    schema = schema_of(map(table_of, tables), (), lambda table: table)
    try:
        scripts = [script for script, _ in specialiser_of(module.edit).without_store()]
    except (EffectError, StagingError):
        return "refused"
    size, case = first_fault(source, "| None" in source)
    try:
        reasons = [prove(script, schema) for script in scripts]
    except VerificationError as error:
        check_refutation(source, str(error), size)
        return "refuted"
    assert case is None, f"{source}\n{reasons}, but it fails on {case}"
    return "undecided" if any(reasons) else "proved"


@pytest.mark.slow
@pytest.mark.parametrize("name", edit_sources.CORRECT)
def test_correct_operations_are_proved_and_their_faulty_mutants_refuted(name, tmp_path):
    rules, body = edit_sources.CORRECT[name]
    assert compare(edit_sources.definitions(rules, body), tmp_path / f"{name}.py") == "proved"
    found = collections.Counter(
        compare(edit_sources.definitions(rules, mutant), tmp_path / f"{name}{i}.py")
        for i, mutant in enumerate(edit_sources.mutants(body))
    )
    assert found["refuted"]


@pytest.mark.slow
@pytest.mark.parametrize("seed", seeds(4))
def test_random_operations(seed, tmp_path):
    dice = random.Random(seed)
    found = collections.Counter(
        compare(edit_sources.Writer(dice).source(), tmp_path / f"random{seed}_{i}.py")
        for i in range(15)
    )
    assert found["proved"]
    assert found["refuted"]
