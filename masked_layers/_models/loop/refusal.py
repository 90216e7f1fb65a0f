"""The loop's one error."""


class LoopError(Exception):
    """Why running the samples one by one would not give what the model means."""
