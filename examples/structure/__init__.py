"""Refining noisy protein backbones, on three loss terms with their own denominators."""
