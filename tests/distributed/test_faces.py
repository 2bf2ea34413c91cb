"""Loads on a mesh's boundary faces add up as in one process."""

import pytest
from support.faces import check_faces

from relalg import Store


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", ["triangle", "tetra"])
def test_faces_of_a_box(comm, kind):
    check_faces(Store(comm=comm), kind)
