"""Argument checks, alignment, dtypes, collectives, and all use of torch's private names."""
