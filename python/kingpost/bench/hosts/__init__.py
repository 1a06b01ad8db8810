"""Measures what only jobs on several hosts have. Run it with `python -m`."""
