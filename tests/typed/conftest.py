import numpy as np
import pytest
from support.devices import waiting_store

from relalg import Field, Relation, kernel


@pytest.fixture
def store(device):
    return waiting_store(device)


@pytest.fixture
def compute(device):
    """Apply a function of values to arrays of them: on the host, or in a kernel on each device.

    Each input is a type and its array. A tuple of result types gives a list of arrays.
    """

    def run(function, result, *inputs):
        class Cases(Relation):
            pass

        store = waiting_store("python" if device == "host" else device)
        cases = store.add(Cases, len(inputs[0][1]))
        sources = [Field(Cases, kind) for kind, _ in inputs]
        for source, (_, data) in zip(sources, inputs, strict=True):
            store[source] = data
        many = isinstance(result, tuple)
        targets = [Field(Cases, kind) for kind in (result if many else [result])]

        def results(case):
            found = function(*[source[case] for source in sources])
            return found if many else [found]

        @kernel
        def apply(case):
            for target, value in zip(targets, results(case), strict=True):
                target[case] = value

        if device == "host":
            for target, *values in zip(targets, *map(results, cases), strict=True):
                store[target] = values
        else:
            apply(cases)
        arrays = [np.array(store[target]) for target in targets]
        return arrays if many else arrays[0]

    return run
