"""Whole models: the two fronts, and the choice of a route for each call."""
