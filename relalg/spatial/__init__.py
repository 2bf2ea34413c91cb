"""Hash grids and bounding volume hierarchies: building, refitting and traversing them."""
