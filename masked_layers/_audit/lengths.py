"""Whether the masks and lengths that a model returns claim more than the unpadded run has."""

from collections.abc import Mapping

from torch import Tensor

from .region import Reading
from .trace import Key


def find_overclaims(
    unpadded: Mapping[Key, Tensor],
    padded: Mapping[Key, Tensor],
    readings: Mapping[Key, Reading],
    given_length: int,
) -> dict[Key, float]:
    """The relative error of each output that looks like a mask or a length, and is wrong."""
    pairs = {key: (unpadded[key], padded[key]) for key in readings if key in padded}
    errors = {key: readings[key].surplus(*pair) for key, pair in pairs.items()}
    extents = [
        (own, size)
        for old, new in pairs.values()
        for own, size in zip(old.shape, new.shape, strict=True)
        if own != size
    ]
    for key, (_, new) in pairs.items():
        if extents and new.shape == (1,) and not (new.is_floating_point() or new.is_complex()):
            length = int(new)
            own, size = min(extents, key=lambda extent: abs(extent[0] - length))
            is_handed_on = length == given_length and 2 * length > 3 * own  # at another resolution
            if own < length <= size and not is_handed_on:
                errors[key] = (length - own) / own
    return {key: error for key, error in errors.items() if error}
