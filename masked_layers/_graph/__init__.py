"""masked_vmap: a function of one sample, captured as a graph and rewritten for a batch."""
