"""Lowers reductions into other rows and into globals, with no atomics."""
