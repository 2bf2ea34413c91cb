"""Runs edits of topology as transactions, and keeps views and invariants current.

`operation` is the entry point. It has `programs` generate one native loop of transactions, which
`edit_phase` runs. `view_maintenance` deals with changes that were not made by an operation, and
`batches` with `store.append` and `store.delete`.
"""
