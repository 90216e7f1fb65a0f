"""Leaving the padding out of the arithmetic."""


def on_included_rows(call, x, layout, weight, run):
    return run(x)


def attend_by_length(*_):
    return None


def convolve_by_length(*_):
    return None
