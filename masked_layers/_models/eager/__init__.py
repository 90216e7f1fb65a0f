"""mask_model: running a padded batch so that each sample gets what it would get alone."""
