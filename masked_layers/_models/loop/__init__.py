"""The loop route: the model's own code on each sample, and where the samples meet."""
