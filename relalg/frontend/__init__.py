"""Turns a user's function and its arguments into staged code, and caches that."""
