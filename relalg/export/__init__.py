"""Ahead-of-time export: a library and a C header that need neither Python nor LLVM.

`_module` collects the user's entries, and `_contents` numbers all that they use. `_description`
writes that as constant C data, which the fixed C code in runtime/ interprets, and `_interface`
writes the public functions. `_building` compiles and links them. "The example" is the store that
the module was made from.
"""

from relalg.export._loading import Library, LibraryStore, load
from relalg.export._module import Module

__all__ = ["Library", "LibraryStore", "Module", "load"]
