"""A call that has entered a masked model: it is read into samples, given a route, and run."""

import functools
import logging
from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import nn

from .._core import hooks
from . import routes
from .caches import Caches
from .calls import columns, conventions, empty, holes, images
from .calls.declaration import Declaration, MaskMeans, call_with
from .calls.loss_only import with_losses_only
from .calls.reading import Reader, UnclearError
from .calls.samples import Samples
from .calls.trees import holders_in
from .loop.refusal import LoopError
from .loop.route import Loop
from .routes import Choice
from .settings import Settings, UnsureError
from .trust import ranks
from .trust.inputs import InputChecks
from .trust.reach import Reach
from .trust.rehearsal import ModelError, rehearsed

if TYPE_CHECKING:
    from .graph.learning import Graphs

_log = logging.getLogger("masked_layers")


class Compilable(NamedTuple):
    """In place of a result: the work that is left, which the compiler may take."""

    run: Callable[[], Any]


class Entry:
    """One way into a model. `masks` is a declaration, or one mask's name."""

    def __init__(
        self,
        model: nn.Module,
        forward: Callable[..., Any],
        masks: Declaration | str,
        means: MaskMeans,
        settings: Settings,
        alone: Collection[nn.Module] = (),
    ) -> None:
        """`alone` are the modules that run on one sample at a time, which may include `model`."""
        self.reader, self._stock = Reader(forward, masks, means), forward
        if settings.loss_only:
            forward = functools.partial(with_losses_only, model, forward)
        self._model, self._forward, self._settings, self._alone = model, forward, settings, alone
        self._loop = Loop(model, forward, alone)
        self._inputs = InputChecks(forward, self._reach, isinstance(masks, str))
        self.caches = Caches(model, forward, self._reach, self.reader, settings.ledger)
        self._is_set_up = False

    def _reach(self) -> Reach:
        return Reach(self._model, self._forward, entered=self._model)

    @functools.cached_property
    def _graphs(self) -> "Graphs":
        from .graph.building import Purpose  # with its tables, which most programs never need
        from .graph.learning import Graphs

        purpose = Purpose(owner=self._model, may_pack=self._settings.skip_padding)
        return Graphs(self._forward, purpose, self._settings.ledger)

    def without_masking(self, given: Mapping[str, Any], positional: int) -> Any:
        values = {name: value for name, value in given.items() if name not in self.reader.left_out}
        has_a_mask = self._settings.loss_only and self.reader.mask_in(given) is not None
        return call_with(self._forward if has_a_mask else self._stock, values, positional)

    def run(self, given: Mapping[str, Any], positional: int, is_compiled: bool = False) -> Any:
        if self.reader.means == "included":
            given = conventions.with_finite_padding(given)
        try:
            if self.reader.knows_packed_rows and isinstance(given.get(conventions.MASK), Mapping):
                raise UnsureError(conventions.PREPARED_MASK)
            samples = self.reader.read(images.by_prompt(self._model, given), positional)
            if samples is None and holders_in([*given.values()]):
                given = self.caches.for_a_step(given, positional)
                self._report(Choice("plain", "it continues from a cache"))
            elif samples is None:
                self._report(Choice("plain", self.caches.why_uncovered(given)))
            elif found := self._run_samples(samples, is_compiled and not samples.terms.documents):
                (result,) = found
                return columns.of_packed_rows(result, given) if samples.terms.documents else result
            else:
                given = self.caches.for_a_plain_call(given, samples)
        except UnclearError as error:
            self._settings.is_ambiguous = True
            self._go_on_unsure(f"mask_model cannot vouch for the inputs: {error}")
        except UnsureError as error:
            self._go_on_unsure(str(error))
        except ModelError as error:
            raise error.cause from None
        as_it_is = functools.partial(self.without_masking, given, positional)
        return Compilable(as_it_is) if is_compiled else as_it_is()

    def _go_on_unsure(self, message: str) -> None:
        self._settings.unsure(message)
        self._report(Choice("plain", "no route is right for it"))

    def _run_samples(self, samples: Samples, is_compiled: bool) -> tuple[Any] | None:
        """Returns None if the model is to run as it is."""
        syncs_norms = ranks.is_distributed() and self._check_ranks()
        has_more_to_do = syncs_norms or (self._settings.loss_only and self._model.training)
        choice = routes.without_a_graph(samples, self._model in self._alone, has_more_to_do)
        if choice is not None and choice.route == "plain":
            if samples.terms.documents:
                raise UnsureError(
                    f"mask_model cannot keep packed documents apart, since {choice.reason}."
                )
            self._report(choice)
            return None
        if not samples.alive():
            run = functools.partial(self._run_samples, is_compiled=False)
            return (empty.results_for(samples, lambda filled: run(filled)[0], self._model),)  # type: ignore[index]
        try:
            self._set_up(samples)
            samples = self._inputs.settled(samples)
            result = (
                self._run_with_holes(samples)
                if samples.holed()
                else self._run_routed(samples, is_compiled)
            )
        except ModelError as error:
            self._inputs.explain(samples, error)
            raise
        return (result if isinstance(result, Compilable) else self.caches.note(samples, result),)

    def _check_ranks(self) -> bool:
        """Refuses on every rank what would hang. Returns whether a norm calls other ranks."""
        modules = list(self._model.modules())
        if kind := ranks.bar_to_masking(modules[1:]):
            raise RuntimeError(
                f"mask_model cannot keep the ranks in step with {kind} on inner layers. Shard them "
                "with torch.distributed.fsdp.fully_shard, or wrap only the whole model."
            )
        # A module that is sharded as a whole gathers once, before its forward begins.
        if any(ranks.is_sharded(part) for own in self._alone for part in list(own.modules())[1:]):
            raise RuntimeError(ranks.NO_LOOP)
        return any(isinstance(module, nn.SyncBatchNorm) and module.training for module in modules)

    def _set_up(self, samples: Samples) -> None:
        """Lazy modules get their parameters in a rehearsal, which leaves nothing else behind."""
        if not self._is_set_up and any(map(hooks.is_lazy, self._model.modules())):
            given = (
                self._forward,
                samples.alone(samples.by_size(samples.alive())[0]),
                samples.positional,
            )
            rehearsed(self._reach(), lambda own: own.run_model(call_with, *given))
        self._is_set_up = True

    def _run_with_holes(self, samples: Samples) -> Any:
        """A graph follows the holes. Without one, they reach a model that takes the mask."""
        choice = self._choose(followed := holes.with_masks_as_inputs(samples, follows=True), False)
        if choice.route == "graph":
            choice, result = self._run_graphs(followed, choice, False)
            if choice.route == "graph":
                return result
        if (name := holes.unpassed_hole(samples)) is not None:
            raise UnsureError(
                f"mask_model cannot vouch for the hole in sample {samples.holed()[0]} of {name}, "
                f"since the model has no graph for it: {choice.reason}. Close the hole with repad, "
                "or let the model take the mask."
            )
        return self._run_routed(holes.with_masks_as_inputs(samples), False)

    def _choose(self, samples: Samples, is_compiled: bool) -> Choice:
        from .graph.running import take_hooks_into_the_model

        if choice := routes.without_a_graph(samples, self._model in self._alone, True):
            return choice
        while True:
            try:
                return routes.by_the_plan(self._graphs.plan(samples, is_compiled))
            except ModelError:  # it may need a hook that the rehearsal has left out
                if not take_hooks_into_the_model(self._graphs, samples, None):
                    raise

    def _run_routed(self, samples: Samples, is_compiled: bool) -> Any:
        choice = self._choose(samples, is_compiled)
        if choice.route == "graph":
            choice, result = self._run_graphs(samples, choice, is_compiled)
        return result if choice.route == "graph" else self._run_loop(samples, choice)

    def _run_graphs(
        self, samples: Samples, choice: Choice, is_compiled: bool
    ) -> tuple[Choice, Any]:
        """A run may show that the graph does not serve. The choice that is returned says so."""
        from .graph import running
        from .graph.reads import UnservedError

        done: list[Any] = []
        while (plan := choice.plan) is not None:
            if not all(part.graph.takes_batches for part in plan.parts):
                self._inputs.check_who_shares(samples)
            self._report(choice, samples)
            note = functools.partial(self.caches.note, samples)
            if is_compiled and (run := running.prepare_for_a_compiler(plan, samples, note)):
                return choice, Compilable(run)
            try:
                return choice, running.run_as_the_model(self._graphs, plan, samples, done)
            except UnservedError as error:
                choice = Choice("loop", str(error))
            except running.HookActsError as error:
                if not running.take_hooks_into_the_model(self._graphs, samples, error.hook):
                    raise RuntimeError("A hook has changed a value that no graph takes.") from None
                done, choice = error.made, self._choose(samples, False)
        return choice, None

    def _run_loop(self, samples: Samples, choice: Choice) -> Any:
        name = type(self._model).__name__
        try:
            if getattr(choice.reason, "is_final", False) and len(samples.alive()) > 1:
                raise LoopError("its samples meet")
            if not self._loop.habits(samples).takes_batches:
                self._inputs.check_who_shares(samples)
            result = self._loop.run(samples)
        except LoopError as error:
            advice = conventions.advice_for(samples.given) or (
                "To give each sample what it gets as a batch of its own, pass alone=True, or the "
                "submodule's name in alone=, to mask_model."
            )
            raise UnsureError(
                f"mask_model cannot vouch for this call of {name}, which has no graph: "
                f"{choice.reason}. It cannot take the samples one by one instead, since {error}. "
                f"{advice}"
            ) from None
        self._report(choice, samples)
        if samples.device.type != "cpu" and self._model not in self._alone:
            message = f"mask_model runs {name} on each sample in turn, which is right but slower"
            self._settings.tell("loop", f"{message}: {choice.reason}.")
        return result

    def _report(self, choice: Choice, samples: Samples | None = None) -> None:
        _log.info("%s takes the %s route (%s)", type(self._model).__name__, *choice[:2])
        records = self._graphs.records if "_graphs" in vars(self) else None
        self._settings.ledger.report(choice.route, choice.reason, samples, choice.plan, records)
