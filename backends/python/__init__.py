"""The "python" device: the oracle that every other device is compared with."""
