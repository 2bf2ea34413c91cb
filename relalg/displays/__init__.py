"""Stores, sets and schemas as text and HTML."""
