"""Proves that an operation cannot break its schema, or finds a smallest case in which it does.

`runs` executes the IR symbolically, on `terms`. `claims` makes verification conditions of the
result. `decide` gives those to z3: through `attempts` for tables of any size, and through `search`
for small ones. `verdicts` caches the answer.
"""

from relalg.proofs.verdicts import prove

__all__ = ["prove"]
