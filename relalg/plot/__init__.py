"""Pictures, drawn with matplotlib: `pip install 'relalg-sim[plot]'`."""

from relalg.plot._fields import field
from relalg.plot._schema import schema

__all__ = ["field", "schema"]
