"""Automatic differentiation, as passes from IR to IR."""
