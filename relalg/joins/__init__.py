"""Joins: a function of two rows, run for the pairs that a traversal finds."""
