"""The command line: `relalg demo`, `relalg check` and `relalg info`."""

from relalg.cli.commands import main

__all__ = ["main"]
