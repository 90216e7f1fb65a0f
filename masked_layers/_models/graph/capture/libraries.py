"""einx compiles each call for one shape, so its entry-by-entry calls are said in einops here."""

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import einops
import torch
from torch import Tensor

from ...._core.patches import intercepted
from ..traced import Traced

# These are told that they are being compiled, and then read no values. Other code is not, since
# what it does for a compiler need not be what it does by itself.
EXPORTING = ("torch", "transformers", "diffusers", "peft", "timm", "einops", "masked_layers")
_ENTRY_BY_ENTRY = """add subtract multiply divide true_divide where maximum minimum less less_equal
    greater greater_equal not_equal logical_and logical_or"""


def _aligned(x: Any, own: list[str], axes: list[str]) -> Any:
    if not (isinstance(x, Tensor) and own):
        return x
    return einops.rearrange(
        x,
        f"{' '.join(own)} -> "
        + " ".join(a if a in own else "1" for a in axes if a in own or a != "..."),
    )


def _by_einops(
    name: str, stock: Callable[..., Any], pattern: str, *operands: Any, **options: Any
) -> Any:
    left, arrow, right = pattern.partition("->")
    terms = [term.split() for term in left.split(",")]
    is_plain = not options and re.fullmatch(r"[\w\s,.]*", left) and "..." not in right.strip()[3:]
    if not (is_plain and any(isinstance(x, Traced) for x in operands)):
        return stock(pattern, *operands, **options)
    longest = max(terms, key=len)
    right = right if arrow else " ".join(longest)
    axes = [axis for axis in re.findall(r"[\w.]+", right) if axis != "1"]
    y = getattr(torch, name)(*[_aligned(*pair, axes) for pair in zip(operands, terms, strict=True)])
    return einops.rearrange(y, f"{' '.join(axes)} -> {right}")


@contextmanager
def symbolic_einx() -> Iterator[None]:
    with ExitStack() as undo:
        for name in _ENTRY_BY_ENTRY.split() if (einx := sys.modules.get("einx")) else ():
            if hasattr(einx, name):
                undo.enter_context(intercepted(einx, name, partial(_by_einops, name)))
        yield
