"""Operations, views and invariants, staged and held as data for the prover and for edits."""
