"""Typed relation algebra."""
