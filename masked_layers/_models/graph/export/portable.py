"""One graph as a module of plain torch calls, which compiles and exports."""

import functools
import math
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from itertools import repeat, takewhile
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...._core import runtime
from ...calls.containers import Shell, closed, opened
from ...calls.declaration import Arguments, Declaration, MaskMeans, names_in
from ...calls.extents import included, is_numbers
from ...calls.inputs import Role
from ...calls.moves import kept, moved, shifted
from ...calls.samples import SHARED, Lengths, Samples, Terms, batch_first, flattened
from ...calls.with_masks import Form
from ...sliding.spans import find_spans
from ...trust.rehearsal import ModelError
from .. import sizes
from ..building import Purpose, capture, outputs_at, reach_of
from ..checking import UncheckedError, fault_of
from ..graph import Graph
from ..lowering import Variant
from ..program import Program
from ..trace import RefusalError
from .lengths import in_the_way, is_threshold, lengths_served

_WITH_MODES = (*nn.Dropout.__bases__, runtime.BatchNorm)


def _condition(graph: Graph, ranges: list[tuple[int, int | None]]) -> Callable[..., Any]:
    """A program that says which samples the graph serves."""
    program = Program()
    given = program.argument("lengths")
    lengths = {symbol: given[number] for number, symbol in enumerate(graph.trace.lengths)}
    served = program.argument("is_whole")
    for own, (shortest, longest) in zip(lengths.values(), ranges, strict=True):
        served = served & (own >= shortest) & (own <= longest if longest else True)
    for guard in graph.trace.guards:
        if not is_threshold(guard):
            served = served & sizes.evaluate(guard, lengths, program.on_tensors)
    return program.finish([served])


def _reader(root: nn.Module, tensors: list[Any]) -> Callable[..., Any]:
    """A program that looks the model's tensors up, so that `to` and export may exchange them."""
    paths = {id(x): path for path, x in (*root.named_parameters(), *root.named_buffers())}
    program, found = Program(), []
    start = program.argument("root")
    for number, x in enumerate(tensors):
        if id(x) not in paths:
            paths[id(x)] = name = f"constant_{number}"
            if isinstance(x, nn.Parameter):
                root.register_parameter(name, x)
            else:
                root.register_buffer(name, x, persistent=False)
        found.append(
            functools.reduce(
                functools.partial(program.call, getattr), paths[id(x)].split("."), start
            )
        )
    return program.finish(found)


class Captured(nn.Module):
    """A subclass for each form of call gives `forward` the names that export asks for."""

    skip_padding: bool | None = None  # on the CPU only, since it makes an accelerator wait

    def __init__(self, model: Any, call: "Call", samples: Samples) -> None:
        super().__init__()
        purpose, rows = Purpose(is_portable=True), samples.by_size(samples.alive())
        reach = reach_of(model, samples, purpose)
        if not rows or not samples.extents:
            raise ValueError("capture needs a batch with a mask, and a sample that is not empty.")
        try:
            graph = capture(model, samples, rows[0], reach, purpose)
            if graph.pinned is not None:
                reason = f"its graph would hold only where {graph.pinned}"
                raise RefusalError(reason, graph.trace.guards[graph.pinned])
            if graph.trace.branch is not None:
                raise graph.trace.branch
            if len(samples.extents) == 1 and graph.serves((2,)) and not graph.serves((1,)):
                with suppress(RefusalError, ModelError):
                    short = samples.with_values(_sample_at(samples, rows[0], (1,)))
                    graph = graph.absorbing(capture(model, short, 0, reach, purpose)) or graph
            ranges = lengths_served(
                graph, lambda n: outputs_at(model, samples, rows[0], n, reach) is not None
            )
            for row in rows:
                if not graph.serves(samples.lengths[row]):
                    raise in_the_way(graph, samples.lengths[row])
                pairs = zip(samples.lengths[row], ranges, strict=True)
                if not all(low <= length <= (high or length) for length, (low, high) in pairs):
                    raise RefusalError(f"its graph serves only some lengths beyond {ranges}")
            if fault := fault_of(model, graph, Variant(), samples, rows, reach):
                raise fault
            self._program = self._packed_program = graph.program(Variant(is_portable=True))
            packed = Variant(packs="rows", is_compiled=True)
            if graph.pays_to_pack_when_traced() and not fault_of(
                model, graph, packed, samples, rows, reach
            ):
                self._packed_program = graph.program(Variant(is_portable=True, packs="rows"))
        except ModelError as error:
            raise error.cause from None
        except (RefusalError, UncheckedError) as refusal:
            raise RuntimeError(
                f"masked_vmap has no single graph for the model: {refusal}. Call the batched "
                "model itself, which then takes several graphs or runs on each sample in turn."
            ) from refusal
        modules = _outermost(reach.called)
        shadows = [runtime.with_the_same_tensors(module) for module in modules]
        self.model = shadows.pop(0) if isinstance(model, nn.Module) else None
        self.called, self._source = nn.ModuleList(shadows), (model,)
        self.training = modules[0].training if modules else True
        self._call, self._example = call, _without_values(samples, rows[0])
        self._entries, self._roles, self._has_grad = (
            samples.entries,
            samples.roles,
            graph.trace.has_grad,
        )
        self._masks = [(m.name, m.axes, len(m.extents)) for m in samples.masks.values()]
        self._on_values = "".join(f", {guard}" for guard in graph.trace.value_guards)
        self._ranges, self._serves = ranges, _condition(graph, ranges)
        self._held, self._axes = _reader(self, graph.held), graph.axes
        self.output_names = _names_of(graph.form)
        self._form, self._names = graph.form, names_in(call.masks)
        has_modes = any(isinstance(module, _WITH_MODES) for module in modules.modules())
        self._modes = [self.training] if has_modes else [True, False]
        self.shortest, self.longest = (
            {
                m.name: _one_or_all([ranges[n][side] for n in m.extents])
                for m in samples.masks.values()
            }
            for side in (0, 1)
        )

    def extra_repr(self) -> str:
        return f"shortest={self.shortest}, longest={self.longest}{self._on_values}"

    def __reduce_ex__(self, _: Any) -> Any:
        given = (*self._source, tuple(self._call), self._example, self._has_grad)
        return captured_again, given, {"skip_padding": self.skip_padding}

    def _tensors(self, given: Mapping[str, Any]) -> list[Tensor]:
        tensors = []
        for name, _, leaves, mask in self._entries:
            found = flattened(given[name])[0] if mask is None else []
            for leaf, known in zip(found, leaves, strict=False):
                if isinstance(known, Role):
                    tensors.append(leaf)
                elif not isinstance(leaf, Shell) and leaf != known[1]:
                    raise ValueError(
                        f"The graph was captured with {name}={known[1]!r}, got {leaf!r}."
                    )
        return tensors

    def _read(self, given: Mapping[str, Any], widths: list[Any]) -> tuple[Any, Any, Any]:
        """Each extent's starts and lengths, and which samples have no hole."""
        starts: list[Any] = []
        lengths: list[Any] = []
        is_whole: list[Any] = []
        for name, axes, count in self._masks:
            mask, own = given[name], widths[len(lengths) : len(lengths) + count]
            if is_numbers(self._call.means):
                mask = (mask * own[0]).round() if self._call.means == "fractions" else mask
                starts.append(None)
                lengths.append(mask.long())
                is_whole.append(lengths[-1] <= own[0])
                continue
            if any(mask.shape[axis] != width for axis, width in zip(axes, own, strict=True)):
                raise ValueError(f"{name} of shape {list(mask.shape)} must have the width {own}.")
            mask = included(name, mask, self._call.means).reshape(mask.shape[0], *own)
            spans = find_spans(mask, mask.shape, range(1, mask.ndim)).values()
            starts += [span.start.flatten() for span in spans]
            lengths += [span.length.flatten() for span in spans]
            is_whole.append(mask.flatten(1).sum(1) == math.prod(lengths[-count:]))
        return starts, lengths, torch.stack(is_whole).all(0)

    def _skips(self, like: Tensor) -> bool:
        if self.skip_padding is not None:
            return self.skip_padding
        return like.is_cpu and runtime.may_take_sizes_from_values()

    def _check_served(self, is_lost: Tensor) -> None:
        if runtime.is_free_to_read(is_lost) and is_lost.any():
            raise ValueError(
                f"Sample {int(is_lost.byte().argmax())} has a hole, or a length that the graph "
                f"does not serve: {self.extra_repr()}."
            )

    def _run(self, given: Mapping[str, Any]) -> tuple[Any, Any]:
        if self.training not in self._modes:
            raise RuntimeError(
                "The graph was captured in the other of train() and eval(). Capture it again."
            )
        given = opened(given, self._names) if any("." in name for name in self._names) else given
        tensors, widths = self._tensors(given), [0] * len(self._ranges)
        for x, role in zip(tensors, self._roles, strict=True):
            for axis, number in role.padded:
                widths[number] = x.shape[axis]
        starts, lengths, is_whole = self._read(given, widths)
        (served,), count = self._serves(lengths, is_whole), is_whole.shape[0]
        is_filled = torch.stack(lengths).amax(0) > 0
        self._check_served(~served & is_filled)
        # A sample that is served stands in for each other one, whose results are dropped.
        rows = torch.arange(count, device=served.device).where(served, served.long().argmax())
        inputs = []
        for x, role in zip(tensors, self._roles, strict=True):
            if role is not SHARED:
                x = batch_first(x, role, count)
                for axis, number in role.padded:
                    x = (
                        x
                        if starts[number] is None
                        else moved(x, axis + 1, starts[number], widths[number])[0]
                    )
                x = kept(x.index_select(0, rows), served.any())
            inputs.append(x)
        each = [own[rows].clamp(*ends) for own, ends in zip(lengths, self._ranges, strict=True)]
        program = self._packed_program if self._skips(served) else self._program
        ys, masks, _, served, _ = program(
            self._held(self), inputs, each, widths, count, served, None, None, None
        )
        self._check_served(is_lost := ~served & is_filled)
        results: tuple[list[Any], list[Any]] = [], []
        for y, mask, axes in zip(ys, masks, self._axes, strict=True):
            for axis, _, number in axes:  # type: ignore[assignment]
                if number is not None:
                    offsets = rows * 0 if starts[number] is None else -starts[number]
                    y = moved(y, axis, offsets, widths[number])[0]
                    mask = shifted(mask, axis, offsets, widths[number])
            column = [-1, *[1] * (y.ndim - 1)]
            mask = mask & served.reshape(column)
            if y.is_floating_point():
                y = y.where(mask, y.new_zeros(count).masked_fill(is_lost, math.nan).reshape(column))
            else:
                y = kept(y, mask)
            results[0].append(y if self._has_grad else y.detach())
            results[1].append(mask)
        return self._form.filled(results[0]), self._form.of_masks().filled(results[1])


def _outermost(called: Iterable[nn.Module]) -> nn.ModuleList:
    """A function may call modules that nobody has named."""
    found, inside = nn.ModuleList(), set[nn.Module]()
    for module in called:
        if module not in inside:
            found.append(module)
            inside.update(module.modules())
    return found


def _names_of(form: Form) -> list[str]:
    """Of the outputs and then of their masks, in the order that export gives them."""
    names = []
    for path, leaf in runtime.pytree.tree_leaves_with_path(form.filled(repeat(Tensor))):
        if leaf is Tensor:
            name = "_".join(re.findall(r"\w+", runtime.pytree.keystr(path)))
            names.append(name if name[:1].isalpha() else f"output_{name}".rstrip("_"))
    return [*names, *[f"{name}_mask" for name in names]]


def _one_or_all(values: list[Any]) -> Any:
    return values[0] if len(values) == 1 else tuple(values)


def _sample_at(
    samples: Samples, row: int, lengths: Lengths, change: Any = Tensor.detach
) -> dict[str, Any]:
    values = samples.arguments(list(map(change, samples.cut(row, lengths))), lengths)
    masks = {name: samples.full_mask(name, lengths) for name in samples.masks}
    return {name: values.get(name) for name in samples.given} | masks


def _without_values(samples: Samples, row: int) -> dict[str, Any]:
    """A call to capture the graph again. A pickle should not hold anybody's data."""
    return dict(closed(_sample_at(samples, row, samples.lengths[row], torch.zeros_like)))


class Call(NamedTuple):
    masks: Declaration
    means: MaskMeans
    positional: int


def capture_portable(model: Any, call: Call, given: dict[str, Any]) -> Captured:
    arguments = Arguments(model.forward if isinstance(model, nn.Module) else model, call.masks)
    samples = Samples(opened(given, names_in(call.masks)), Terms(*call, arguments.added))
    leading = list(given)[: call.positional]
    leading += takewhile(given.__contains__, arguments.positional[call.positional :])
    leading += [name for name in arguments.added if name in given and name not in leading]
    names = [*leading, *[name for name in given if name not in leading]]
    source = f"def forward(self, {', '.join(names)}):\n"
    source += f"    return self._run({{{', '.join(f'{name!r}: {name}' for name in names)}}})"
    exec(source, members := {"__name__": __name__})
    return type("Captured", (Captured,), {"forward": members["forward"]})(model, call, samples)


def captured_again(model: Any, call: Any, given: dict[str, Any], has_grad: bool) -> Captured:
    """Pickles name this function."""
    owner = getattr(model, "__self__", model)
    held = next(owner.parameters(), None) if isinstance(owner, nn.Module) else None
    if held is not None:
        given = runtime.pytree.tree_map_only(Tensor, lambda x: x.to(held.device), given)
    with torch.set_grad_enabled(has_grad):
        return capture_portable(model, Call(*call), given)
