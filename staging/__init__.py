"""From Python functions to a checked intermediate representation. Imports no other floor."""
