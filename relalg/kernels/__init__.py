"""Kernels, and the reports on how they are run."""
