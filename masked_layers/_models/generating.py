"""What stands in for the `generate` of a masked model, so that each prompt gets its own tokens."""

import functools
import inspect
import math
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from .._core import runtime, tracing
from .._core.interpreter import with_room
from . import repeats
from .calls import generated
from .calls.conventions import advice_for
from .calls.prompts import FIRST_ARGUMENTS, Prompts, first_input_of
from .calls.reading import UnclearError
from .calls.samples import Samples
from .settings import UnsureError, passing_through
from .trust import coverage, prompting, ranks
from .trust.coverage import Verdict
from .trust.rehearsal import ModelError

_AHEAD = 64  # new tokens that a first probe covers. Another follows if the texts grow beyond it.


class _OutgrownError(Exception):
    """The texts have reached a length at which the model's own masking is not enough."""


def _has_repeats(prompts: Prompts) -> bool:
    """Whether it may pay to look for the padding's rows in the first step."""
    samples, config = prompts.samples, prompts.model.config.get_text_config()
    rows, size = samples.count * samples.widths[0], getattr(config, "hidden_size", None)
    if samples.device.type != "cpu" or prompts.has_an_encoder or not isinstance(size, int):
        return False
    return repeats.pays(rows, rows - sum(prompts.lengths), size**2 // 4)


def _form_of(samples: Samples) -> Any:
    """A list with an item for each prompt counts by its name only."""
    entries, *others = samples.form
    return *[own.name if own.name in samples.lists else own for own in entries], *others


class MaskedGenerate:
    """`forward` is the model's `MaskedForward`. Pickles name this class."""

    def __init__(self, forward: Any, inner: Callable[..., Any] | None) -> None:
        self.forward, self.inner = forward, inner
        self._verdicts: dict[Any, list[Verdict]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_verdicts": {}}

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        model = self.forward.model
        return self.inner or type(model).generate.__get__(model)

    def _stock(self, given: dict[str, Any]) -> Any:
        with passing_through(self.forward.model):
            return self.__wrapped__(**given)

    def _named(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        parameters = inspect.signature(self.__wrapped__).parameters.values()
        names = [own.name for own in parameters if own.kind is own.POSITIONAL_OR_KEYWORD]
        given = dict(zip(names or FIRST_ARGUMENTS, args, strict=False)) | kwargs
        if (first := given.pop(FIRST_ARGUMENTS[0], None)) is not None:
            given[first_input_of(self.forward.model)] = first
        return given

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model, settings = self.forward.model, self.forward.settings
        with settings.ledger.call():
            try:
                prompts = Prompts(model, self.forward.reader, self._named(args, kwargs))
                if prompts.is_unread:
                    return self.__wrapped__(*args, **kwargs)
                settings.has_seen_a_mask = True
                if prompts.is_padded:
                    return self._run(prompts)
                if prompts.is_a_batch and not self._takes_batches(prompts):
                    return self._run_apart(prompts, f"{type(model).__name__} mixes its prompts")
                reason = "no prompt is padded"
            except (UnsureError, UnclearError) as error:
                settings.unsure(str(error))
                reason = "no route is right for it"
            with passing_through(model):
                result = self.__wrapped__(*args, **kwargs)
            settings.ledger.report("plain", reason)
            return result

    def _run(self, prompts: Prompts) -> Any:
        why = prompts.why_apart()
        # Prompts that cannot run apart go together for as long as that is right. Beams look ahead.
        if generated.bar_to_groups(prompts) is None or (prompts.option("num_beams") or 1) > 1:
            why = prompts.why_apart_if_long() or why
        if why is None and not self.forward.caches.takes_joined_cache(prompts.given):
            why = f"{type(prompts.model).__name__} would lay a padded batch's cache out otherwise"
        if why is None:
            width = max(prompts.lengths)
            why = f"{type(prompts.model).__name__} needs more than its attention mask"
            if covered := self._covered(prompts, width + min(prompts.most_new_tokens(), _AHEAD)):
                try:
                    return self._run_together(prompts, covered)
                except _OutgrownError as error:
                    why += f" beyond {error} tokens"
                    # To draw again for the texts that grew long would favour short ones.
                    if prompts.given.get("streamer") is not None or prompts.option("do_sample"):
                        raise RuntimeError(
                            f"mask_model cannot go on sampling or streaming, since {why}. Generate "
                            "for one prompt at a time."
                        ) from None
        return self._run_apart(prompts, why)

    def _covered(self, prompts: Prompts, length: int) -> int:
        """Returns a length of at least this one at which the model's masking is enough, or 0."""
        limit = None if prompts.has_an_encoder else prompts.position_limit()
        if limit is not None:  # beyond it, a probe could end in a device's assertion
            length = min(length, max(limit, max(prompts.lengths) + 1))
            if length > limit:
                return 0
        probe = functools.partial(self._probe, prompts)
        return coverage.covered(self._known(prompts), probe, length, limit or math.inf)

    def _takes_batches(self, prompts: Prompts) -> bool:
        """Whether prompts of one length may run together. A probe can only veto that."""
        known = self._known(prompts)
        verdict = next((own for own in known if not own.length), None)
        if verdict is None and (verdict := self._probe(prompts, 0)) is not None:
            known.append(verdict)
        return verdict is None or verdict.is_enough

    def _known(self, prompts: Prompts) -> list[Verdict]:
        """Returns the verdicts that still hold for this form of call."""
        samples = prompts.samples
        sides = bool(samples.holed()), *[any(extent.starts) for extent in samples.extents]
        modes = prompts.model.training, tracing.autocast_state(samples.device)
        form = _form_of(samples), sides, modes, *prompts.padding_ids, repr(prompts.settings())
        return coverage.still_known(self._verdicts, form)

    def _probe(self, prompts: Prompts, length: int) -> Verdict | None:
        """Returns None if the model refuses it."""
        try:
            with self.forward.settings.ledger.timing("checks"):
                return with_room(prompting.probe, self._unmasked, prompts, length)
        except ModelError:
            return None

    def _unmasked(self, given: dict[str, Any]) -> Any:
        with passing_through(*self.forward.model.modules()):
            return self.__wrapped__(**given)

    def _run_together(self, prompts: Prompts, covered: int) -> Any:
        longest, new = max(prompts.lengths), prompts.most_new_tokens()
        first_width, made, limit = None, 0, prompts.greatest_width()
        first_step, skipping = ExitStack(), repeats.WithoutRepeats()

        def on_step(width: int) -> None:
            nonlocal covered, first_width, made
            if first_width is None and skipping.is_innermost():
                first_step.close()
            first_width = first_width or width
            made = width - first_width + 1
            if limit is not None and prompts.samples.widths[0] + made >= limit:
                raise RuntimeError(
                    "The texts have reached max_length, which counts the padding, and the prompts "
                    f"cannot run apart, since {generated.bar_to_groups(prompts)}. Pass "
                    "max_new_tokens instead."
                )
            if longest + made >= covered and made < new and not prompts.has_an_encoder:
                if (more := self._covered(prompts, longest + made + 1)) <= covered:
                    raise _OutgrownError(covered)
                covered = more

        with first_step:
            if self.forward.settings.skip_padding and _has_repeats(prompts):
                first_step.enter_context(skipping)
            result = self._stock(prompts.as_one_batch(on_step))
        reason = f"the model's own masking is enough for these {prompts.samples.count} prompts"
        width = prompts.samples.widths[0]
        skipped = skipping.share_skipped() * width / (width + max(made - 1, 0))
        self.forward.settings.ledger.report("plain", reason, skipped=skipped)
        return result

    def _run_apart(self, prompts: Prompts, why: str) -> Any:
        groups, bar = prompts.groups(), generated.bar_to_groups(prompts)
        if prompts.is_a_batch and any(map(ranks.is_sharded, prompts.model.modules())):
            bar = "the ranks that hold the shards would not stay in step"
        if bar is not None:
            raise UnsureError(
                f"mask_model must generate for the prompts apart, since {why}. "
                f"It cannot, since {bar}. Call generate for each prompt."
            )
        if len(groups) < prompts.samples.count and not self._takes_batches(prompts):
            groups = [[row] for row in range(prompts.samples.count)]
        streamer = prompts.given.get("streamer") if prompts.samples.count > 1 else None
        silent = {} if streamer is None else {"streamer": None}
        try:
            results = [self._stock(prompts.without_padding(rows) | silent) for rows in groups]
        except Exception as error:
            if (advice := advice_for(prompts.given)) is None or runtime.is_out_of_memory(error):
                raise
            raise UnsureError(f"A prompt without its padding raises {error!r}. {advice}") from error
        result = generated.laid_out(prompts, groups, results)
        if streamer is not None:
            generated.stream(prompts, streamer, result)
        reason = f"{why}, so the prompts ran without padding, in {len(groups)} groups"
        self.forward.settings.ledger.report("loop", reason, prompts.samples)
        return result
