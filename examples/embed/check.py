"""Compares the C program's bar with Python's, on a mesh of another size than was exported.

Usage: python check.py PROGRAM
"""

import subprocess
import sys

import numpy as np
from export import bar

from relalg import Store
from relalg.demos.fem_solid import Vertices

CELLS, STEPS, DT = 6, 3, 0.005

program = sys.argv[1]
printed = subprocess.run([program, str(CELLS), str(STEPS)], stdout=subprocess.PIPE, check=True)
found = np.loadtxt(printed.stdout.splitlines())

store = Store()
solid = bar(store, CELLS)
for _ in range(STEPS):
    solid.step(DT)
expected = store[Vertices.shift]

error = np.abs(found - expected).max() / np.abs(expected).max()
print(f"C and Python differ by {error:.1e} of the largest shift, {np.abs(expected).max():.4e} m")
sys.exit(0 if error < 1e-9 else "That is too much.")
