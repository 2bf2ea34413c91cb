"""Typed sets of rows, maps between them, and their algebra."""
