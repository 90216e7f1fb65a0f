"""A padded-sequence tagger, and a study of how its loss is averaged."""
