import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent))  # misuse.py imports `programs` by that name
