"""`python -m relalg`."""

import sys

from relalg.cli import main

if __name__ == "__main__":
    sys.exit(main())
