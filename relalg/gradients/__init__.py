"""Reverse-mode derivatives of a graph's steps. Only `gradient` is imported with relalg."""
