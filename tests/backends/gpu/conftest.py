import pytest
from support.items import Items, fill

from relalg import Store


@pytest.fixture
def store(device):
    """As a user has it, so it does not wait for its launches."""
    store = Store(device)
    fill(store)
    return store


@pytest.fixture
def items(store):
    return store.all(Items)
