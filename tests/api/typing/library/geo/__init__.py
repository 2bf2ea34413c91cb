"""A library that is generic in its tables, its dimension and its precision."""
