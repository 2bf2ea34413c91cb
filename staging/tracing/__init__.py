"""Symbolic values, and the trace that records as IR what Python does with them."""
