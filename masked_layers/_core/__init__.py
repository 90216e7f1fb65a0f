"""What every operation shares: checks, alignment, axes, dtypes, transfers and collectives."""
