"""Programs that spend no arithmetic on the padding, and whether one pays."""
