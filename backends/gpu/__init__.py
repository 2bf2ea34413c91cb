"""What every GPU shares: the lowering, lazy transfers and graphs. A `Driver` does the rest."""
