"""Graphs: steps that are recorded once, and run many times in one native call."""
