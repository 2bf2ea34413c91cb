"""Parallel prefix sums and sorts over scratch arrays, written once in the IR for every device."""
