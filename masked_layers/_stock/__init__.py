"""torch's own layers on padded input: each sample gets what it would get without its padding."""
