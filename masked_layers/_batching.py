"""Batches with little padding."""

import heapq
import inspect
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch import distributed as dist
from torch.utils.data import Sampler

from ._core.checks import as_int, as_size, check_flag, check_integers
from ._core.collectives import world_size

_SIMILAR = 0.94  # samples down to this share of a length may trade places with it


class LengthBatchSampler(Sampler[list[int]]):
    """A DataLoader's `batch_sampler` that puts samples of similar length together.

    Each sample comes once in an epoch, over all ranks. Every rank gets `len()` batches in every
    epoch. Batches differ in size, so average their losses exactly.

    Call `set_epoch` before each epoch. Lightning and Accelerate do so themselves. On several
    ranks, Lightning and Fabric need `use_distributed_sampler=False`.

    Args:
        lengths: The length of each sample in the dataset.
        max_positions: The most that a batch's samples times its longest length may be.
        shuffle: Whether batches and their order are drawn anew for each epoch. If not, the
            longest samples come first.
        seed: It must be the same on all ranks.
        num_replicas, rank: By default, those of the process group when the sampler is used.

    Example:
        >>> list(LengthBatchSampler([2, 9, 3, 8, 2], max_positions=18, shuffle=False))
        [[1, 3], [2, 0, 4]]
    """

    def __init__(
        self,
        lengths: Sequence[int] | Tensor,
        max_positions: int,
        *,
        shuffle: bool = True,
        seed: int = 0,
        num_replicas: int | None = None,
        rank: int | None = None,
    ) -> None:
        check_flag("shuffle", shuffle)
        self._shuffle, self._seed, self._epoch = shuffle, as_int("seed", seed), 0
        self._ranks = None if num_replicas is None else as_size("num_replicas", num_replicas)
        self._rank = None if rank is None else as_size("rank", rank, 0)
        max_positions = as_size("max_positions", max_positions)
        self._buckets, self._sizes = _plan(_checked(lengths, max_positions), max_positions)
        if self._ranks is not None:
            self._sizes_for(self._ranks)

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch whose batches come next. Every rank must choose the same."""
        self._epoch = as_int("epoch", epoch)

    @property
    def sampler(self) -> "LengthBatchSampler":
        """Itself, since Lightning and Accelerate look for `set_epoch` here."""
        return self

    def __len__(self) -> int:
        ranks, own = self._share()
        return len(range(len(self._sizes_for(ranks)))[own])

    def __iter__(self) -> Iterator[list[int]]:
        return self._batches(*self._share())

    def _batches(self, ranks: int, own: slice) -> Iterator[list[int]]:
        ends = torch.tensor([0, *self._sizes_for(ranks)], device="cpu").cumsum(0).tolist()
        generator = torch.Generator().manual_seed(hash((self._seed, self._epoch)))

        def order(count: int) -> Tensor:
            if self._shuffle:
                return torch.randperm(count, generator=generator, device="cpu")
            return torch.arange(count, device="cpu")

        samples = order(len(self._buckets))
        listed = samples[self._buckets[samples].argsort(stable=True)].tolist()
        for batch in order(len(ends) - 1)[own].tolist():
            yield listed[ends[batch] : ends[batch + 1]]

    def _share(self) -> tuple[int, slice]:
        """The ranks, and which of their batches to yield."""
        if (ranks := _ranks_of_accelerate(self)) is not None:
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


def _checked(lengths: Sequence[int] | Tensor, max_positions: int) -> Tensor:
    lengths = torch.as_tensor(lengths, device="cpu")
    if lengths.ndim != 1 or not len(lengths):
        raise ValueError(
            f"lengths must list one length for each sample, got shape {list(lengths.shape)}."
        )
    check_integers("lengths", lengths)
    lengths = lengths.long()
    for index in ((lengths < 0) | (lengths > max_positions)).nonzero()[:1, 0].tolist():
        raise ValueError(
            f"lengths[{index}] is {lengths[index].item()}, but must be from 0 to max_positions, "
            f"{max_positions}. Truncate long samples, or raise max_positions."
        )
    return lengths.clamp_min(1)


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


def _ranks_of_accelerate(sampler: LengthBatchSampler) -> int | None:
    """The ranks, if the caller is the wrapper with which Accelerate deals batches out to them.

    It tells a sampler nothing, and dealing out one rank's share again would silently drop samples.
    """
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        caller = frame.f_locals.get("self")
        if caller is not sampler:
            names = [kind.__name__ for kind in type(caller).__mro__]
            return (
                caller.num_processes
                if caller is not None and "BatchSamplerShard" in names
                else None
            )
    return None
