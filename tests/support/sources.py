"""Generated source as real modules, since capturing control flow needs a file to read."""

import importlib.util
import sys
from unittest import mock


def import_source(path, text):
    path.write_text(text, encoding="utf-8")
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    # Annotations resolve lazily, so the module must stay where its classes say that it is.
    sys.modules[spec.name] = module
    with mock.patch.object(sys, "dont_write_bytecode", True):
        spec.loader.exec_module(module)
    return module
