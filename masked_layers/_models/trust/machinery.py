"""Telling a model's code from that of Python and the tensor libraries."""

import functools
import sys
import types

# The parts of torch that belong to a model.
LAYERS = ("torch.nn.modules.", "torch.nn.utils.", "torch.distributions.")
_LIBRARIES = ("torch", "einops", "einx", "sympy", "masked_layers")


@functools.cache
def is_machinery(module: str) -> bool:
    """Python's code, ours and the tensor libraries' keep nothing that a result depends on."""
    package = module.partition(".")[0]
    is_library = package in _LIBRARIES and not module.startswith(LAYERS)
    return is_library or package in sys.stdlib_module_names


def is_machinerys_class(kind: type) -> bool:
    """`make_dataclass` and `types.new_class` put a user's class into the module `types`."""
    is_made = kind.__module__ == "types" and kind.__name__ not in vars(types)
    return is_machinery(str(kind.__module__)) and not is_made
