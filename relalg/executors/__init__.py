"""The executor of a store in one process, and the choice of a new store's executor."""
