"""Operations, views and invariants: edits of topology, as transactions."""
