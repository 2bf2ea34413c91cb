"""Passes over the IR: each takes a program and returns one that computes the same."""
