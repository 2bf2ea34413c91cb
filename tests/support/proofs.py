"""Asking the prover about an operation, with no store."""

import pytest

from relalg import VerificationError
from relalg.frontend.specialiser import specialiser_of
from relalg.proofs import prove


def verdict(operation):
    ((script, schema),) = specialiser_of(operation).without_store()
    return prove(script, schema)


def refutation(operation):
    with pytest.raises(VerificationError) as caught:
        verdict(operation)
    return str(caught.value)
