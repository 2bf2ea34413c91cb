"""The cases of this folder are those of ../wide, written with searches, sweeps and worklists."""

import importlib.util
import sys
from pathlib import Path

WIDE = Path(__file__).resolve().parents[1] / "wide"
sys.path.append(str(WIDE))


def case(name):
    """A case of ../wide, for its data and its peers. Replace its `with_relalg`, and call `make`."""
    spec = importlib.util.spec_from_file_location(f"wide_{name}", WIDE / f"{name}.py")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
