"""Sums and sorts over scratch arrays, written once in the IR and run on any device."""
