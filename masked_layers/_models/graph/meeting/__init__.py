"""Where samples meet: from a trace with a symbolic batch size to one for each sample."""
