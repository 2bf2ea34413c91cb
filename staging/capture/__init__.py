"""Captures Python's own control flow.

`convert` finds a function's source and has `rewrite` turn each construct into calls on `runtime`,
which does what Python does for plain values and emits IR for symbolic ones.
"""
