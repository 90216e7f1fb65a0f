"""What a model reads and writes, runs of it that leave no trace, and the check."""
