"""Recording how one sample's run makes its scalars of sums, so that the batch's can be made alike.

A term is a sum, a mean or a loss function that gives a scalar. A formula is a later call on terms.
"""

import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..._core import tracing
from ..._core.runtime import pytree
from ..calls.alone import is_alone
from .sites import Site

_SUMS = {Tensor.sum, torch.sum, Tensor.nansum, torch.nansum, Tensor.dot, torch.dot}
_MEANS = {Tensor.mean, torch.mean}
_LOSSES = {
    function
    for name, function in vars(F).items()
    if name.endswith(("_loss", "cross_entropy", "_with_logits", "kl_div"))
    and inspect.isfunction(function)
    and "reduction" in inspect.signature(function).parameters
}


@dataclass(eq=False)
class Term:
    site: Site
    total: Tensor
    weight: Any  # by which a mean divides. None for a sum.
    entries: int  # that were reduced
    dtype: torch.dtype
    is_alone: bool = False  # whether it is the mean of the samples' own, as the user has asked


@dataclass(eq=False)
class Formula:
    site: Site
    function: Callable[..., Any]
    leaves: list[Any]  # of its arguments, with a node for each tensor that has one
    spec: Any
    has_grad: bool


Node = Term | Formula


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _loss_in_parts(function: Any, given: dict[str, Any]) -> tuple[Tensor, Any]:
    """Returns the losses before their reduction, and by what their sum is divided."""
    each, reduction = function(**given | {"reduction": "none"}), given["reduction"]
    if reduction != "mean":
        return each, len(given["input"]) if reduction == "batchmean" else None
    if function is F.ctc_loss:
        lengths = torch.as_tensor(given["target_lengths"], device=each.device)
        return each / lengths.clamp_min(1), each.numel()
    if "ignore_index" not in given or given["target"].is_floating_point():
        return each, each.numel()
    is_counted = given["target"] != given["ignore_index"]
    if given["weight"] is None:
        return each, is_counted.sum()
    return each, given["weight"][given["target"].long()[is_counted]].sum()


class Tape:
    def __init__(self) -> None:
        self._nodes: dict[int, tuple[Tensor, Node]] = {}  # the tensors must stay alive
        self._alone: set[int] = set()  # those that were made in a module that runs alone
        self.sites: set[Any] = set()  # of all calls, and whether a factor was 0

    def node_of(self, x: Any) -> Node | None:
        """A scalar that leaves a module that runs alone becomes a term of its own."""
        if (found := self._nodes.get(id(x))) is None:
            return None
        if id(x) in self._alone and not is_alone():
            self._alone.discard(id(x))
            weight = 1 if x.is_floating_point() else None
            self._nodes[id(x)] = x, Term(found[1].site, x.clone(), weight, 1, x.dtype, True)
        return self._nodes[id(x)][1]

    def _note(self, y: Any, node: Node) -> Any:
        if isinstance(y, Tensor):
            self._nodes[id(y)] = y, node
            self._alone |= {id(y)} if is_alone() else set()
        return y

    def call(self, site: Site, function: Any, args: Any, kwargs: Any) -> Any:
        """Makes the call, and notes it if it gives a term or a formula."""
        self.sites.add((site, *[own == 0 for own in args if type(own) is float]))
        given = _flat([*args, *kwargs.values()]) if self._nodes else ()
        has_nodes = any(id(x) in self._nodes for x in given)
        if tracing.is_in_autograd_function():  # whose backward a formula would lose
            return function(*args, **kwargs)
        if has_nodes and all(map(self._may_be_in_a_formula, given)):
            leaves, spec = pytree.tree_flatten((args, kwargs))
            leaves = [self.node_of(x) or _as_it_is_now(x) for x in leaves]
            formula = Formula(site, function, leaves, spec, torch.is_grad_enabled())
            return self._note(function(*args, **kwargs), formula)
        if function in _LOSSES:
            return self._loss(site, function, args, kwargs)
        y = function(*args, **kwargs)
        if (function in _SUMS or function in _MEANS) and not y.ndim:
            count = next(iter((*args, *kwargs.values()))).numel()
            is_mean = function in _MEANS
            total = (
                _wide(y) * count
                if is_mean and count
                else y.clone()
                if not is_mean
                else y.nan_to_num()
            )
            self._note(y, Term(site, total, count if is_mean else None, count, y.dtype))
        return y

    def _may_be_in_a_formula(self, x: Any) -> bool:
        is_small = not isinstance(x, Tensor) or x.numel() <= 1
        return is_small or id(x) in self._nodes or isinstance(x, nn.Parameter)

    def _loss(self, site: Site, function: Any, args: Any, kwargs: Any) -> Tensor:
        bound = inspect.signature(function).bind(*args, **kwargs)
        bound.apply_defaults()
        given = bound.arguments
        is_old = any(given.get(name) is not None for name in ("size_average", "reduce"))
        if is_old or given["reduction"] == "none":
            return function(*args, **kwargs)
        each, weight = _loss_in_parts(function, given)
        term = Term(site, _wide(each).sum(), weight, each.numel(), each.dtype)
        return self._note(value_of([term]), term)


def _flat(values: Iterable[Any]) -> list[Any]:
    return [x for value in values for x in (value if type(value) in (list, tuple) else [value])]


def _as_it_is_now(x: Any) -> Any:
    return x.clone() if type(x) is Tensor else x


def value_of(parts: list[Term]) -> Tensor:
    """Returns a term for the samples together."""
    total = torch.stack([part.total for part in parts]).sum(0)
    if parts[0].weight is not None:
        total = total / sum(part.weight for part in parts)
    return total.to(parts[0].dtype)
