"""From Python functions to a checked intermediate representation. Imports no other floor."""

import time

IMPORTED_NS = time.time_ns()  # before any other module here is read: see `code_version.py`
