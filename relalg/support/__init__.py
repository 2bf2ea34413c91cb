"""Small utilities that know nothing of simulation."""
