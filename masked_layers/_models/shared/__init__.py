"""What every way of running a whole model shares: its masks, its samples, and its state."""
