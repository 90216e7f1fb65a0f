"""Whether a model's own masking is enough. A step from a cache has no other."""

from collections.abc import Callable
from typing import Any

import torch

from ..calls.conventions import LAST_COLUMNS
from ..calls.declaration import FIRST_ROW
from ..calls.samples import Samples
from . import batches
from .check import MORE, checking
from .closeness import cropped
from .reach import Reach
from .rehearsal import ModelError


def witnesses_of(samples: Samples) -> Samples:
    """Returns a few of the samples, padded on their side, and apart from the call's tensors."""
    given = {name: value for name, value in samples.given.items() if not name.startswith(FIRST_ROW)}
    samples = Samples(given | ({LAST_COLUMNS: 0} if LAST_COLUMNS in given else {}), samples.terms)
    rows = batches.witnesses(samples, samples.alive())
    is_left = any(extent.starts for extent in samples.extents)
    return batches.made_of(samples, rows, [samples.lengths[row] for row in rows], 1, is_left)


def is_enough(model: Callable[..., Any], reach: Reach, few: Samples) -> bool:
    """Holds the model's results on a padded batch against its results on single samples."""
    rows, is_left = range(few.count), any(extent.starts for extent in few.extents)
    for more in (MORE, 0):  # the model may have a largest width
        batch = batches.made_of(few, rows, few.lengths, more, is_left)
        try:
            with torch.no_grad(), checking(reach, batch) as check:
                padded = batch.filled(batch.tensors, batch.given) | batch.others(rows)
                found = check.by_the_model(model, padded)
                pairs = []
                for row in rows:
                    check.rehearsal.reset()
                    wanted = check.by_the_model(model, batch.alone(row))
                    if len(wanted) != len(found):
                        return False
                    pairs += [
                        (cropped(y, x, batch, row), x)
                        for y, x in zip(found, wanted, strict=True)
                        if x.ndim
                    ]
                return check.difference({"an output": pairs}) is None
        except ModelError:
            if not more:
                raise
    return False
