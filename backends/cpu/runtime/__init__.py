"""Runs compiled code: loading it, dividing launches into parts, and the thread pool."""
