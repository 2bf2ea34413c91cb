"""Lowers a row's loops over other rows: queries, and the candidates of a search."""
