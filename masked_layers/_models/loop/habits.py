"""What a model does besides computing, and what its outputs are, as rehearsals of it show."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._core import tracing
from ..calls.samples import Samples
from ..calls.trees import leaves_of, tensors_in
from ..trust import norms
from ..trust.places import Place, Values
from ..trust.reach import Reach
from ..trust.rehearsal import ModelError, Rehearsal, rehearsed
from .meetings import Taping
from .origins import Origin, Origins
from .sites import Site
from .tape import Tape

Run = Callable[[Mapping[str, Any]], Any]  # the model, on its arguments


class Seen(NamedTuple):
    """One of the tensors that the model returns or keeps."""

    shape: torch.Size
    twice: torch.Size | None  # its shape for two copies of the sample
    origin: Origin | None  # None unless it depends on the samples


@dataclass(frozen=True)
class Habits:
    reach: Reach
    effects: Sequence[Place]  # what a call changes, apart from a batch norm's statistics
    outputs: Sequence[Seen]
    sites: Collection[Any]  # the calls that it is known to make
    takes_batches: bool
    has_statistics: bool  # of the batch
    own_norms: Collection[Site]  # batch norms that treat each sample apart, as an instance norm
    bar: str | None  # to running its samples one by one
    changes: Collection[str] = ()  # the names of the places that were seen to change in a call
    # The terms of each loss that count only once, by its outline.
    shared_terms: Mapping[Any, Collection[int]] = field(default_factory=dict)


def newly_kept(effects: Sequence[Place], before: Collection[int]) -> list[Tensor]:
    """Returns the tensors that a run has left in these places. `before` has the ids of the old."""
    places = [place for place in effects if not isinstance(place, Values)]
    return [x for place in places for x in tensors_in(place.read()) if id(x) not in before]


def tensors_held(effects: Sequence[Place]) -> dict[int, Tensor]:
    return {id(x): x for x in newly_kept(effects, ())}


class _Watching(Taping):
    """It also notes the batch norms."""

    def __init__(self, origins: Origins) -> None:
        super().__init__(Tape())
        self._origins = origins
        self.norms: list[tuple[Site, torch.Size]] = []
        self.statistics: set[int] = set()  # the ids of the buffers that they move

    def normalise(
        self, site: Site, func: Any, args: Any, kwargs: Any, takes_statistics: bool
    ) -> Any:
        is_torchs = func in norms.NORMS
        x, *moved = (
            norms.NORMS[func](*args, **kwargs)[:3] if is_torchs else (args[1], *args[0].buffers())
        )
        self.statistics.update(map(id, moved))
        self.norms += [(site, x.shape)] if takes_statistics else []
        self._origins.is_in_a_norm = True
        y = func(*args, **kwargs)
        self._origins.is_in_a_norm = False
        return y


class _Observation(NamedTuple):
    tensors: list[tuple[torch.Size, Origin | None]]
    effects: list[Place]
    watching: _Watching
    origins: Origins
    bar: str | None


def _may_be_a_loss(x: Tensor) -> bool:
    return not x.ndim and x.is_floating_point()


def _observe(run: Run, arguments: Any, like: _Observation | None, own: Rehearsal) -> _Observation:
    objects = leaves_of(arguments)
    origins = Origins(tensors_in(arguments), like.origins.reductions if like else ())
    watching = _Watching(origins)
    with origins if own.reach.takes_modes else nullcontext(), watching:
        result = own.run_model(run, arguments)
    with tracing.unwatched():
        changes = [pair for pair in own.changes_since(own.state) if not own.is_incidental(pair[0])]
        effects = [place for place, _ in changes]
        before = {id(x) for _, old in changes for x in tensors_in(old)}
        found = [*tensors_in(result), *newly_kept(effects, before)]
        tensors = [
            (x.shape, origins.of(x) if own.reach.takes_modes else Origin(_may_be_a_loss(x)))
            for x in found
        ]
        written = [place for place in own.written() if id(place.tensor) not in watching.statistics]
        bars = [
            f"it writes values of the batch into {p.name}" for p in written if origins.of(p.tensor)
        ]
    if own.has_collectives:
        bars.append("it talks to other ranks")
    if [*map(id, objects)] != [*map(id, leaves_of(arguments))]:
        bars.append("it changes an object that it is given")
    return _Observation(tensors, [*effects, *written], watching, origins, next(iter(bars), None))


def survey(run: Run, samples: Samples, row: int, reach: Reach) -> Habits:
    """Rehearses one sample, and two copies of it. Raises a `ModelError` if the sample fails."""
    one = rehearsed(reach, lambda own: _observe(run, samples.alone(row), None, own))
    two = None
    with suppress(ModelError):
        two = rehearsed(reach, lambda own: _observe(run, samples.alone(row, 2), one, own))
    is_paired = two is not None and len(two.tensors) == len(one.tensors)
    outputs = [
        Seen(shape, twice, later if later and later.meeting else origin)
        for (shape, origin), (twice, later) in zip(
            one.tensors,
            two.tensors if two and is_paired else [(None, None)] * len(one.tensors),
            strict=True,
        )
    ]
    pairs = zip(one.watching.norms, two.watching.norms if two else (), strict=False)
    own_norms = {site for (site, a), (_, b) in pairs if a[1] != b[1] or a == b}
    has_statistics = any(site not in own_norms for site, _ in one.watching.norms)
    return Habits(
        reach,
        one.effects,
        outputs,
        one.watching.tape.sites,
        two is not None,
        has_statistics,
        own_norms,
        one.bar,
    )
