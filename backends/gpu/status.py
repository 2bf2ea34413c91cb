"""The layout of a store's status: the buffer through which its shaders talk to the host.

The first numbers count 32-bit words. Word 0 is the driver's `CUT_SHORT`.
"""

from relalg.staging.ir.shaders import STATUS, Address

LOWEST = 1  # the lowest id of a row that has failed, less 2**31, so that zero stands for none
FAILED = 2  # the units of the log that failures have claimed
PRINTED = 3  # the same, for the log of printed lines
GOING = 4  # the predicate of the loop that is running
TURNS = 5  # how many it has made in this batch
ROOM = 6  # and how many it may
HOLDS = 7  # its condition, when last tested
HEAD = 8  # the words that the host reads at each check
PREDICATES = 8  # two for each depth of branches

UNIT = 8  # bytes
LOG_START = 4096  # bytes
LOG_UNITS = 8192
PRINT_UNITS = 4 << 20
SIZE = LOG_START + UNIT * LOG_UNITS

WORD = Address(STATUS, 0, (4,))


def word(index: int) -> Address:
    return Address(STATUS, 4 * index)
