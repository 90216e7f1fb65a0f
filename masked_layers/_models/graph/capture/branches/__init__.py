"""One graph for a model that pads only if it has to, as in `if n % 4: x = pad(x, 4 - n % 4)`.

A capture notes the lines that branch on a length. The next one records each way through such a
statement by itself (`paths.py`). If the ways differ only in how much they pad or crop, it records
one call that does the work of all (`merging.py`), and the model goes on from there. `statements.py`
finds the statement, and makes its function ask for that.
"""
