"""What a program reads and writes, on which rows, and whether its rows race."""
