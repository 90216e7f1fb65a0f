"""What is raced: an operation at a size."""

from dataclasses import dataclass
from functools import partial
from typing import Literal

import torch
from torch import Tensor

from .contenders import CONTENDERS, Form, Masks
from .measure import Job
from .order_and_scans import ORDER_AND_SCANS

OPERATIONS = CONTENDERS | ORDER_AND_SCANS
LARGE, MEDIUM, SMALL, TINY = (64, 512, 768), (32, 128, 384), (8, 128, 64), (8, 32, 64)


@dataclass(frozen=True)
class Row:
    operation: str
    shape: tuple[int, ...]
    dtype: torch.dtype = torch.float32
    backward: bool = False
    share: float = 0.5

    def __str__(self) -> str:
        notes = [self.operation, f"`{list(self.shape)}`".replace(" ", "")]
        notes += [str(self.dtype).removeprefix("torch.")] * (self.dtype != torch.float32)
        notes += [f"{self.share:.0%} included"] * (self.share != 0.5)
        return ", ".join(notes + ["with backward"] * self.backward)

    def jobs(
        self, device: torch.device, peers: Literal["none", "by hand", "eager", "all"]
    ) -> dict[str, Job]:
        """One job for each contender, after checking that it computes what ours does."""
        torch.manual_seed(0)
        torch.set_grad_enabled(self.backward)  # here, so that no job pays for a context manager
        forms = OPERATIONS[self.operation]
        x = forms.prepare(torch.randn(self.shape, device=device)).to(self.dtype)
        x.requires_grad_(self.backward)
        mask_shape = tuple(self.shape[axis] for axis in forms.mask_axes) or self.shape
        masks = Masks(x, mask_shape, self.share)
        entrants = {"ours": forms.ours}
        if peers != "none":
            by_hand = [*forms.by_hand, forms.selecting, None if x.is_meta else forms.indexing]
            entrants |= {f"by hand {i}": form for i, form in enumerate(by_hand)}
        if peers == "eager":
            entrants |= {"by hand, bmm": forms.shortcut}
        if peers == "all":
            torch.compiler.reset()
            compiled = forms.selecting and torch.compile(forms.selecting, dynamic=False)
            entrants |= {"shortcut": forms.shortcut, "torch's own": forms.torch_own}
            entrants |= {"compiled": compiled, "unmasked": forms.unmasked}

        with torch.no_grad():
            wanted = forms.ours(x, masks)
        from_above = torch.ones_like(wanted) if self.backward else None
        jobs = {n: partial(_run, f, x, masks, from_above) for n, f in entrants.items() if f}
        for name, job in jobs.items():
            if name not in ("ours", "unmasked") and not x.is_meta:
                slack = 1e-3 if self.dtype == torch.float32 else 2e-2
                torch.testing.assert_close(
                    job(), wanted, rtol=slack, atol=slack, msg=f"{self}, {name}: {{}}".format
                )
        if peers == "all" and device.type == "cuda":
            jobs["copy"] = partial(torch.empty_like(x).copy_, x.detach())  # the card's bandwidth
        return jobs


def _run(form: Form, x: Tensor, masks: Masks, from_above: Tensor | None) -> Tensor:
    result = form(x, masks)
    if from_above is not None:
        torch.autograd.grad(result, [x, *masks.learned()], from_above, allow_unused=True)
    return result


TABLE = [
    Row("mean pool", LARGE),
    Row("mean pool", LARGE, torch.bfloat16),
    Row("mean pool", LARGE, torch.float16),
    Row("mean pool", LARGE, backward=True),
    Row("mean pool", LARGE, torch.bfloat16, backward=True),
    Row("mean pool", LARGE, share=1),
    Row("mean pool", MEDIUM),
    Row("mean pool", TINY),
    Row("mean pool", (37, 211, 100)),
    Row("mean pool", (64, 4001, 3)),
    Row("mean pool", (64, 10007, 1)),
    Row("mean pool", (1, 100003, 64)),
    Row("weighted mean pool", LARGE),
    Row("mean, per-entry mask", (4096, 4096)),
    Row("mean, per-entry float mask", (4096, 4096)),
    Row("mean, channels first", (64, 768, 512)),
    Row("mean, pair mask", (4, 256, 256, 128)),
    Row("max pool", LARGE),
    Row("max pool", (64, 4001, 3)),
    Row("variance", LARGE),
    Row("variance", (37, 211, 100)),
    Row("softmax", LARGE),
    Row("batch norm", (32, 256, 1024), backward=True),
    Row("linear cross-entropy", (4, 512, 256), backward=True, share=0.15),
]

# Everyday sizes and their odd neighbours, at which a call is mostly Python or fits a cache.
_EVERYDAY = ("mean pool", "max pool", "mean, per-entry mask", "mean, channels first")
CALLS = [
    *(Row(name, shape) for name in _EVERYDAY for shape in (TINY, (7, 33, 61))),
    *(Row(name, shape) for name in _EVERYDAY[::3] for shape in (MEDIUM, (31, 127, 387))),
    *(
        Row(name, shape, backward=True)
        for name in ("mean pool", "squared error")
        for shape in (TINY, (7, 33, 61), MEDIUM)
    ),
]

COUNTED = [
    Row("mean pool", LARGE),
    Row("mean pool", LARGE, torch.bfloat16),
    Row("mean pool", LARGE, torch.float16),
    Row("mean pool", LARGE, backward=True),
    *(Row(name, LARGE) for name in ("weighted mean pool", "max pool", "variance", "softmax")),
    *(Row(name, LARGE) for name in ("batch norm", "squared error")),
    Row("batch norm", LARGE, backward=True),
]

# Their work is torch's own matrix products, sorting or indexing, for the most part.
WITHOUT_KERNEL = (
    "attention pool",
    "median",
    "unpad",
    "repad",
    "cross-entropy",
    "top-k",
    "quantile",
)

# These need other shapes, and are in the table.
SWEPT = [name for name in OPERATIONS if name not in ("mean, pair mask", "linear cross-entropy")]
SWEEP_SHAPES = (SMALL, MEDIUM, (32, 512, 768))
