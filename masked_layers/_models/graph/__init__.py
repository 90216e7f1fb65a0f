"""The graph route: a function of one sample, captured and rewritten for a batch."""
