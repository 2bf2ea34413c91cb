"""Storage: the only layer that knows layouts, the hidden order of rows, and indices."""
