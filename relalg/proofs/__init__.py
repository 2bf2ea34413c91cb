"""Proves that an operation cannot break its schema, or finds a smallest case in which it does."""

from relalg.proofs.verdicts import prove

__all__ = ["prove"]
