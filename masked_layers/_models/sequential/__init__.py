"""MaskedSequential. Released pickles name this package."""
