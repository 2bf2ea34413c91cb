"""Worklists: sets that kernels fill, round by round."""
