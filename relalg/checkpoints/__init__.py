"""Checkpoints, behind `Store.save` and `Store.load`. docs/checkpoints.md gives the format."""

from relalg.checkpoints.loading import load
from relalg.checkpoints.saving import save

__all__ = ["load", "save"]
