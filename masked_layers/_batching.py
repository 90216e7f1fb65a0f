"""Batches with little padding."""

import heapq
import inspect
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch import distributed as dist
from torch.utils.data import Sampler

from ._core.checks import as_int, as_size, check_flag, check_integers
from ._core.collectives import world_size

Lengths = Sequence[int] | Sequence[Sequence[int]] | Tensor

_SIMILAR = 0.94  # samples down to this share of a length may trade places with it
_FULL = 0.75  # the share of a batch that is included, below which it is better halved


class LengthBatchSampler(Sampler[list[int]]):
    """A DataLoader's `batch_sampler` that puts samples of similar length together.

    Each sample comes once in an epoch, over all ranks. Every rank gets `len()` batches in every
    epoch. Batches differ in size, so average their losses exactly.

    Call `set_epoch` before each epoch. Lightning and Accelerate do so themselves. On several
    ranks, Lightning and Fabric need `use_distributed_sampler=False`, and Accelerate and the
    transformers `Trainer` need `shard=False`.

    Args:
        lengths: The length of each sample in the dataset, or `[N, K]` for several, with `cost`.
        max_positions: The most that a batch's samples times its longest length may be.
        shuffle: Whether batches and their order are drawn anew for each epoch. If not, the
            longest samples come first.
        seed: It must be the same on all ranks.
        num_replicas, rank: By default, those of the process group when the sampler is used.
        multiple_of: The budget counts lengths rounded up, as `pad_sequences` pads them.
        cost: `cost(*longest)` is the positions of one padded sample, such as `operator.add` for a
            source and a target. It must not fall as a length grows.
        shard: Whether to yield this rank's batches only. If not, it yields those of all ranks, a
            multiple of their number, for a trainer that deals them out.

    Example:
        >>> list(LengthBatchSampler([2, 9, 3, 8, 2], max_positions=18, shuffle=False))
        [[1, 3], [2, 0, 4]]
    """

    # For a pickle that was made before these were.
    _shard = _has_epoch = True
    _is_started = False

    _chosen: int | None = None  # by the user, for the next pass
    _following = 0  # the epoch that a prepared loader would go on to

    def __init__(
        self,
        lengths: Lengths,
        max_positions: int,
        *,
        shuffle: bool = True,
        seed: int = 0,
        num_replicas: int | None = None,
        rank: int | None = None,
        multiple_of: int = 1,
        cost: Callable[..., int] | None = None,
        shard: bool = True,
    ) -> None:
        check_flag("shard", shard)
        self._shard, self._has_epoch = shard, False
        check_flag("shuffle", shuffle)
        self._shuffle, self._seed, self._epoch = shuffle, as_int("seed", seed), 0
        self._ranks = None if num_replicas is None else as_size("num_replicas", num_replicas)
        self._rank = None if rank is None else as_size("rank", rank, 0)
        max_positions = as_size("max_positions", max_positions)
        checked = _checked(lengths, as_size("multiple_of", multiple_of), cost)
        _check_room(checked, cost, max_positions)
        if cost is None:
            self._buckets, self._sizes = _plan(checked[:, 0], max_positions)
        else:
            self._buckets, self._sizes = _plan_by_cost(checked, cost, max_positions)
        if self._ranks is not None:
            self._sizes_for(self._ranks)

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch whose batches come next. Every rank must choose the same."""
        self._epoch = as_int("epoch", epoch)
        if not _is_accelerate_counting():
            self._chosen = self._epoch
        if self._epoch and self._is_started and self._shuffle and not self._has_epoch:
            warnings.warn(
                f"LengthBatchSampler was told of epoch {epoch} after it had begun the batches of "
                "epoch 0, as happens when Lightning resumes with workers. In train_dataloader, "
                "call sampler.set_epoch(self.trainer.current_epoch).",
                stacklevel=2,
            )
        self._has_epoch = True

    @property
    def sampler(self) -> "LengthBatchSampler":
        """Itself, since Lightning and Accelerate look for `set_epoch` here."""
        return self

    def __len__(self) -> int:
        ranks, own = self._share()
        return len(range(len(self._sizes_for(ranks)))[own])

    def __iter__(self) -> Iterator[list[int]]:
        if (loader := _prepared_loader_of(self)) is not None:
            if type(loader).__name__ == "DataLoaderDispatcher" and world_size(None) > 1:
                raise ValueError(
                    "With dispatch_batches=True, Accelerate cuts the batches anew and drops "
                    "samples. Set it to False, and pass shard=False to LengthBatchSampler."
                )
            self._agree_with(loader)
        self._chosen = None
        return self._batches(*self._share())

    def _agree_with(self, loader: Any) -> None:
        """Accelerate's loader counts the epochs itself, and a resumed one does not pass them on."""
        if self._chosen not in (None, loader.iteration):
            if loader.iteration not in (0, self._following):
                raise RuntimeError(
                    f"LengthBatchSampler was set to epoch {self._chosen}, but its prepared loader "
                    f"to {loader.iteration}. Call only loader.set_epoch(epoch)."
                )
            loader.iteration = self._chosen
        self._epoch, self._following = loader.iteration, loader.iteration + 1

    def _batches(self, ranks: int, own: slice) -> Iterator[list[int]]:
        ends = torch.tensor([0, *self._sizes_for(ranks)], device="cpu").cumsum(0).tolist()
        generator = torch.Generator().manual_seed(hash((self._seed, self._epoch)))

        def order(count: int) -> Tensor:
            if self._shuffle:
                return torch.randperm(count, generator=generator, device="cpu")
            return torch.arange(count, device="cpu")

        samples = order(len(self._buckets))
        listed = samples[self._buckets[samples].argsort(stable=True)].tolist()
        self._is_started = True
        try:
            for batch in order(len(ends) - 1)[own].tolist():
                yield listed[ends[batch] : ends[batch + 1]]
        finally:
            self._is_started = False

    def _share(self) -> tuple[int, slice]:
        """The ranks, and which of their batches to yield."""
        if not self._shard:
            return self._ranks or world_size(None), slice(None)
        if (ranks := _ranks_of_accelerate()) is not None:
            return ranks, slice(None)
        joined = world_size(None)
        ranks, rank = self._ranks or joined, self._rank
        if rank is None and ranks not in (1, joined):
            raise ValueError(
                f"num_replicas is {ranks}, but the process group has {joined}. Pass rank as well."
            )
        if rank is None:
            rank = dist.get_rank() if ranks > 1 else 0
        if rank >= ranks:
            raise ValueError(f"rank must be less than num_replicas, got {rank} and {ranks}.")
        return ranks, slice(rank, None, ranks)

    def _sizes_for(self, ranks: int) -> list[int]:
        """The batch sizes, with the largest split until the ranks have equally many."""
        missing = -len(self._sizes) % ranks
        if len(self._sizes) + missing > len(self._buckets):
            raise ValueError(
                f"{len(self._buckets)} samples are too few to give each of {ranks} ranks the same "
                f"number of batches, since they fill {len(self._sizes)}. Use fewer ranks, or a "
                "larger max_positions."
            )
        if not missing:
            return self._sizes
        pieces = [[size] for size in self._sizes]
        largest = [(-size, number) for number, size in enumerate(self._sizes)]
        heapq.heapify(largest)
        for _ in range(missing):
            number = heapq.heappop(largest)[1]
            size, count = self._sizes[number], len(pieces[number]) + 1
            pieces[number] = [(size + i) // count for i in range(count)]
            heapq.heappush(largest, (-max(pieces[number]), number))
        return [size for own in pieces for size in own]


def _checked(lengths: Lengths, multiple_of: int, cost: Any) -> Tensor:
    """`[N, K]`, as they will be padded."""
    given = torch.as_tensor(lengths, device="cpu")
    if given.ndim not in ((1,) if cost is None else (1, 2)) or not given.numel():
        raise ValueError(
            f"lengths must list one length for each sample, got shape {list(given.shape)}. For "
            "several, pass cost= as well."
        )
    check_integers("lengths", given)
    given = given.long().reshape(len(given), -1)
    for index in (given < 0).any(1).nonzero()[:1, 0].tolist():
        raise ValueError(
            f"lengths[{index}] is {given[index].squeeze().tolist()}, but must be from 0."
        )
    return (given.clamp_min(1) + multiple_of - 1) // multiple_of * multiple_of


def _check_room(lengths: Tensor, cost: Any, max_positions: int) -> None:
    if cost is not None and not callable(cost):
        raise TypeError(f"cost must be a function of the lengths, got {type(cost).__name__}.")
    if (cost or int)(*lengths.amax(0).tolist()) > max_positions:
        for index, own in enumerate(lengths.tolist()):
            if (needed := (cost or int)(*own)) > max_positions:
                raise ValueError(
                    f"lengths[{index}] is {needed} positions once padded, but must be from 0 to "
                    f"max_positions, {max_positions}. Truncate long samples, or raise it."
                )


def _plan_by_cost(lengths: Tensor, cost: Any, max_positions: int) -> tuple[Tensor, list[int]]:
    """As `_plan`. Samples are halved by their most wasteful length, until they are alike or few."""
    buckets, sizes = torch.zeros(len(lengths), dtype=torch.int32, device="cpu"), list[int]()
    waiting = [torch.arange(len(lengths), device="cpu")]
    while waiting:
        own = lengths[members := waiting.pop()]
        shortest, longest = own.amin(0).tolist(), own.amax(0).tolist()
        most, count = max(cost(*longest), 1), len(members)
        room, typical = int(max_positions // most), own.double().mean(0).round().long().tolist()
        is_alike = cost(*shortest) >= _SIMILAR**2 * most
        if room and (is_alike or (count <= room and cost(*typical) >= _FULL * most)):
            buckets[members], batches = len(sizes), -(-count // room)
            sizes += [(count + number) // batches for number in range(batches)]
            continue
        gains = [
            (cost(*longest[:k], typical[k], *longest[k + 1 :]), shortest[k] - longest[k])
            for k in range(len(longest))
        ]
        ordered = members[own[:, gains.index(min(gains))].argsort(descending=True, stable=True)]
        half = max(count // 2 // room * room, room) if 0 < room < count else count // 2
        waiting += [ordered[half:], ordered[:half]]
    return buckets, sizes


def _plan(lengths: Tensor, max_positions: int) -> tuple[Tensor, list[int]]:
    """Each sample's bucket of similar lengths, longest first, and the sizes of the batches.

    A batch has room for its bucket's longest, so the sizes hold for any order within the buckets.
    """
    distinct, places, counts = lengths.unique(return_inverse=True, return_counts=True)
    buckets: list[int] = []
    sizes: list[int] = []
    longest = room = bucket = 0
    for length, count in zip(distinct.tolist()[::-1], counts.tolist()[::-1], strict=True):
        if not longest or length < _SIMILAR * longest:
            longest, bucket = length, bucket + 1
        buckets.append(bucket)
        room -= count
        if room < 0:
            size = max_positions // longest
            sizes += [size] * -(room // size)
            room %= size
    sizes[-1] -= room
    return torch.tensor(buckets[::-1], dtype=torch.int32, device="cpu")[places], sizes


def _prepared_loader_of(sampler: LengthBatchSampler) -> Any:
    """The loader of Accelerate's that has begun to read this sampler, if there is one."""
    state = sys.modules.get("accelerate.state")
    inner = loader = state and state.GradientState().active_dataloader
    while inner is not None and inner is not sampler:
        inner = getattr(inner, "batch_sampler", None)
    return None if inner is None else loader


def _is_accelerate_counting() -> bool:
    """Whether the caller is a prepared loader that begins a pass, and so repeats its own count."""
    frame = inspect.currentframe() if "accelerate" in sys.modules else None
    while frame := frame and frame.f_back:
        if (
            frame.f_globals.get("__name__") == "accelerate.data_loader"
            and frame.f_code.co_name == "__iter__"
        ):
            return True
    return False


def _ranks_of_accelerate() -> int | None:
    """The ranks, if Accelerate is calling although `shard=False` has not been passed.

    It tells a sampler nothing, and dealing out one rank's share again would silently drop samples.
    """
    frame = inspect.currentframe() if "accelerate" in sys.modules else None
    while frame := frame and frame.f_back:
        if frame.f_globals.get("__name__") == "accelerate.data_loader":
            caller = frame.f_locals.get("self")
            if type(caller).__name__ in ("BatchSamplerShard", "DataLoaderShard"):
                return getattr(
                    caller, "num_processes", 1
                )  # without the first, all ranks read alike
    return None
