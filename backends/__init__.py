"""Devices that run staged programs, behind the interface in `device`."""
