"""Two tables and a query between them, with the query's result worked out on the host."""

from __future__ import annotations

import numpy as np

from relalg import Field, Int32, Relation, Row, kernel, row_id

NODES, LINKS = 301, 1203


class Nodes(Relation):
    weight: Field[Nodes, Int32]
    digest: Field[Nodes, Int32]


class Links(Relation):
    key: Field[Links, Row[Nodes]]
    spare: Field[Links, Row[Nodes]]


@kernel
def digest(node):
    """Depends on which links hold the node, and on their order."""
    node.digest = node.weight
    for link in Links.key.inverse(node):
        node.digest = (node.digest * 31 + row_id(link) + link.spare.weight) % 65521


def random_keys(rng):
    """Uneven enough that rows are worth reordering."""
    return rng.permutation(NODES)[(rng.random(LINKS) ** 1.3 * NODES).astype(int)]


def fill(store, rng):
    """Return the two key arrays that were loaded."""
    store.add(Nodes, NODES)
    store.add(Links, LINKS)
    keys, spares = random_keys(rng), random_keys(rng)
    store[Nodes.weight], store[Links.key], store[Links.spare] = 3 * np.arange(NODES), keys, spares
    return keys, spares


def assert_holds(store, keys, spares):
    """The store has these keys, and the query follows them."""
    expected = [3 * node for node in range(NODES)]
    assert store[Nodes.weight].tolist() == expected
    assert store[Links.key].tolist() == keys.tolist()
    assert store[Links.spare].tolist() == spares.tolist()
    for link, (key, spare) in enumerate(zip(keys.tolist(), spares.tolist(), strict=True)):
        expected[key] = (expected[key] * 31 + link + 3 * spare) % 65521
    digest(store.all(Nodes))
    assert store[Nodes.digest].tolist() == expected
