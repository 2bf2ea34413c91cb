"""Runs staged programs on a store's data: the context, the executor and launch plans."""
