"""A store whose rows are shared among MPI ranks. docs/architecture.md gives the plan."""
