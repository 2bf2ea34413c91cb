"""Ahead-of-time export: a library and a C header that need neither Python nor LLVM."""

from relalg.export._loading import Library, LibraryStore, load
from relalg.export._module import Module

__all__ = ["Library", "LibraryStore", "Module", "load"]
