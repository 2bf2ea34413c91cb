"""The seeds that property tests run."""

import os


def seeds(usual):
    """RELALG_TEST_SEEDS=100:400 runs those seeds instead of the usual few."""
    chosen = os.environ.get("RELALG_TEST_SEEDS")
    return range(*map(int, chosen.split(":"))) if chosen else range(usual)
