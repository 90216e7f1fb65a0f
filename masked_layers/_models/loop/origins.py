"""What the tensors of a rehearsed run come from, as its ATen calls show."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ..._core import tracing
from ..._core.runtime import pytree
from ..calls.alone import is_alone
from ..trust.stand_ins import is_plain
from .sites import Site, current_site

_TOTALS = ("sum", "mean", "nansum", "dot", "var", "std", "trace", "mm", "linalg_vector_norm")
_REDUCTIONS = ("sum", "mean", "nansum", "var", "std", "var_mean", "std_mean", "amax", "amin")
_REDUCTIONS += ("max", "min", "prod", "logsumexp", "linalg_vector_norm")  # type: ignore[assignment]


class Origin(NamedTuple):
    is_total: bool = False  # whether it is one number that a sum, a mean or a loss has made
    meeting: Site | None = None  # the reduction that has named the batch axis, if it comes of one


class Origins(tracing.DispatchMode):
    """It knows the origin of each tensor that depends on the samples."""

    def __init__(self, inputs: Iterable[Tensor], for_one: Sequence[tuple[int, int]] = ()) -> None:
        """`for_one` are the `reductions` of a run on one sample, if this is a run on two."""
        super().__init__()
        self._known, self._for_one = WeakIdKeyDictionary(), iter(for_one)
        self.is_in_a_norm = False  # whose statistics the samples will take together
        self.reductions: list[tuple[int, int]] = []  # the entries before and after each
        for x in filter(is_plain, inputs):
            self._known[x.untyped_storage()] = Origin()

    def of(self, x: Any) -> Origin | None:
        return self._known.get(x.untyped_storage()) if is_plain(x) else None

    def _meeting(self, op: Any, args: Any, kwargs: Any, y: Tensor) -> Site | None:
        is_named = tracing.bound(op, args, kwargs).get("dim") not in (None, [])
        if not (is_named and y.is_floating_point()) or is_alone() or self.is_in_a_norm:
            return None
        self.reductions.append(sizes := (args[0].numel(), y.numel()))
        before, after = next(self._for_one, sizes)
        return current_site() if (2 * before, after) == sizes and before else None

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs := kwargs or {}))
        given = [own for x in pytree.tree_leaves((args, kwargs)) if (own := self.of(x)) is not None]
        made = [y for y in pytree.tree_leaves(result) if is_plain(y)]
        if not (given and made and isinstance(op, tracing.Operator)) or op.is_view:
            return result
        name = tracing.name_of(op)
        meeting = self._meeting(op, args, kwargs, made[0]) if name in _REDUCTIONS else None
        meeting = next((own.meeting for own in given if own.meeting), meeting)
        is_total = name in _TOTALS or "loss" in name or "cross_entropy" in name
        for y in made:
            is_passed_on = y.numel() == 1 and any(own.is_total for own in given)
            self._known[y.untyped_storage()] = Origin(
                is_passed_on or (is_total and not y.ndim), meeting
            )
        return result
