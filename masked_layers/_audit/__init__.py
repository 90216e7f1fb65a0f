"""Finding where padding leaks in any model."""
