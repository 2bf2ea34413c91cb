"""Geometric domains, written with the public API alone, and the tools for writing more."""

from relalg.domains._domain import Domain, Group, numeric_fields
from relalg.domains._tables import add_tables, check_schema

__all__ = ["Domain", "Group", "add_tables", "check_schema", "numeric_fields"]
