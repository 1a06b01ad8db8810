"""`kingpost tune`: measures this machine, and writes a tuning table for it."""

from kingpost._tune.command import add_arguments, main

__all__ = ["add_arguments", "main"]
