"""The layers: thin shells that hold options and state."""
