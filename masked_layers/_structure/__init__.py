"""Geometry of points with missing ones. masked_layers.structure is its public face."""
