"""The executor of a store in one process, and what it spares such a store."""

import subprocess
import sys

import numpy as np
from support.items import Items, Ties, add, fill

from relalg import Store
from relalg.runtime.context import context_of
from relalg.typed.fields import column_of

ALONE = """
import sys, relalg
relalg.Store("python").check()
late = ("mpi4py", "relalg.distributed", "relalg.checkpoints")
print([name for name in sys.modules if name.startswith(late)])
"""


def test_a_store_with_no_communicator_imports_nothing_for_ranks():
    result = subprocess.run([sys.executable, "-c", ALONE], capture_output=True, text=True)
    assert (result.stdout, result.stderr) == ("[]\n", "")


def test_a_backup_restores_a_field():
    store = Store("python")
    items, _ = fill(store)
    before = store[Items.x]
    restore = context_of(store).executor.backup([column_of(Items.x)], [])
    add(items, 1)
    np.testing.assert_array_equal(store[Items.x], before + 1)
    restore()
    np.testing.assert_array_equal(store[Items.x], before)


def test_a_table_from_a_checkpoint_has_one_set(tmp_path):
    first, second = Store("python"), Store("python")
    items, _ = fill(first)
    first.save(tmp_path / "state")
    second.load(tmp_path / "state", Items, Ties)
    assert second.all(Items) is second.all(Items)
    assert (len(second.all(Items)), repr(second)) == (len(items), repr(first))
