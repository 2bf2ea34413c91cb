"""The errors that both Python and an exported library raise, as templates for `str.format`.

Each becomes a function of the C runtime. A field with a format spec is a number there, and any
other is text.
"""

FAILURE = "in {name}: {message}"
FAILURE_ON_ROW = "in {name}, on row {row:d} of {table}: {message}"

# Tables and keys
TOO_MANY_ROWS = "{table} is limited to {most:,} rows"
INVERSE_TOO_LARGE = "an inverse is limited to {most:,} pairs"
UNSET_KEY = "{field} was never loaded or written on row {row:d}"
BAD_KEY = (
    "row {row:d} of {field} would be {key:d}, but {table} has {count:d} rows. Keys count from 0"
)
BAD_NULLABLE_KEY = BAD_KEY + ", and -1 for None"

# Joins
ROW_COVERS_TOO_MUCH = (
    "{index} gives {table}[{row:d}] over {most:,} cells. Make the cells larger, or have such rows "
    "tested against all others: SpatialHash(cells, huge=lambda row: ...)"
)
TOO_MANY_CELLS = (
    "the rows of {index} cover {count:.3g} cells in all, which is more than memory holds. Make the "
    "cells larger, or use a BVH"
)
TOO_MANY_PAIRS = (
    "{join} acts on more than the {most:,} pairs that memory holds. Check its test, and whether "
    "many rows lie at one place; or reduce into a field, with no emit"
)
TOO_MANY_EMITS = (
    "{join} emits more than the {most:,} rows of {table} that memory holds. Emit fewer, or reduce "
    "into a field instead"
)
REPEATED_PRIMARY_KEY = "row {row:d} of {table} repeats an earlier row's primary key"

# Edits
TOO_MANY_EDITED_ROWS = TOO_MANY_ROWS + " while it is edited"
TOO_MANY_CHANGES = "{name} makes too many changes for one transaction"
BROKEN_INVARIANT = "an invariant does not hold: {message}"
