"""Defines `Row`, `field` and `query` twice: for checkers and for Python, and for Jedi's completion.

Jedi, which most editors and notebooks complete with, follows neither a generic alias nor a type
variable through a decorator. It does follow an object's subscript, and a property.
"""

from typing import Annotated, TypeAlias, TypeVar

from relalg.typed import fields, queries
from relalg.typed.relations import Relation

TYPE_CHECKING = False  # checkers take this name to be true; Jedi believes the assignment

# In a nested function, pyright confuses this with any variable of the same name.
_RowRelation = TypeVar("_RowRelation", bound=Relation)

if TYPE_CHECKING:
    Row: TypeAlias = Annotated[_RowRelation, "row"]
    field = fields.field
    query = queries.query
else:

    class _Row:
        def __getitem__(self, relation):
            return relation

    Row = _Row()
    field = property

    def query(key):
        return property

    globals().update(Row=Annotated[_RowRelation, "row"], field=fields.field, query=queries.query)
