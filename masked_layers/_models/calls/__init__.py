"""A call: its arguments read into samples, and the results placed back in a batch."""
