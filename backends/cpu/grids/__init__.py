"""Lowers the loops over a grid, and the reads of its cells."""
