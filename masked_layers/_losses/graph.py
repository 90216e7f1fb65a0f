"""What was done to a loss before backward, read from its autograd graph."""

import math
import re
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.autograd.function import BackwardCFunction

_GATE = "masked_layers.gate"
_LINEAR = re.compile(
    r"(Add|Sub|Rsub|Neg|Sum|Mean|Stack|Cat|Where|MaskedFill|NanToNum|Alias|Clone|ToCopy|Copy|View"
    r"|UnsafeView|Reshape|ReshapeAlias|Squeeze|Unsqueeze|Expand|Select|Unbind|Slice|Index|T|Permute"
    r"|Transpose|Repeat)Backward"
)


def mark_gate(scaled: Tensor, owner: object) -> None:
    """Let `Route` stop at a tensor that `scale` returns."""
    if scaled.grad_fn is not None:
        scaled.grad_fn.metadata[_GATE] = owner  # type: ignore[index]


@dataclass
class Arrival:
    """A way from the loss to a scaled value."""

    owner: Any
    divisor: float = 1  # the product of the numbers that the value was divided by
    is_multiplied: bool = False
    is_opaque: bool = False  # it passes through compiled code or a custom function
    nonlinear: str = ""  # an operation on the way that rescaling does not commute with


@dataclass
class Route:
    """The graph between a loss and the scaled values in it, which is a few nodes as a rule."""

    arrivals: list[Arrival] = field(default_factory=list)
    other_leaves: list[Tensor] = field(default_factory=list)  # reached by added terms

    @classmethod
    def of(cls, loss: Tensor) -> "Route":
        route, leads = cls(), _nodes_that_lead_to_gates(loss.grad_fn)
        pending: list[tuple[Any, Arrival]] = [(loss.grad_fn, Arrival(None))]
        others, seen = [], set()
        while pending:
            node, way = pending.pop()
            if node not in leads:
                others.append(node)
            elif node not in seen:
                seen.add(node)
                if _GATE in node.metadata:
                    route.arrivals.append(Arrival(**vars(way) | {"owner": node.metadata[_GATE]}))
                else:
                    way, sources = _step(node, way, leads)
                    pending += [(source, way) for source in sources]
        route.other_leaves = [node.variable for node in _walk(others) if hasattr(node, "variable")]
        return route

    def check_linear(self) -> None:
        for name in [arrival.nonlinear for arrival in self.arrivals if arrival.nonlinear]:
            raise _nonlinear(f"went through {name}")

    def warn_if_divided(self, owner: Any, divided_by: float) -> bool:
        """Warn if the value was divided by another number than `divided_by`, and say if so."""
        for way in self.arrivals:
            is_unknown = way.is_opaque or (way.is_multiplied and way.divisor == 1)
            if way.owner is owner and not is_unknown and not math.isclose(way.divisor, divided_by):
                warnings.warn(
                    f"The scaled loss was divided by {way.divisor:g} before backward, but "
                    f"divided_by is {divided_by:g}, so the gradients are "
                    f"{divided_by / way.divisor:.3g} times the mean's. accelerator.backward "
                    f"divides by its accumulation steps: pass divided_by={way.divisor:g}. "
                    "To weigh the loss, multiply the tally. This warning is given once.",
                    stacklevel=2,
                )
                return True
        return False


def check_proportional(loss: Tensor, scaled: Tensor) -> None:
    """Where the graph is opaque, check during backward that `loss` is a multiple of `scaled`."""
    whole, part = loss.detach(), scaled.detach()

    def check(slope: Tensor) -> None:
        if ((slope * part - whole).abs() > 0.02 * whole.abs()).item():  # bfloat16 passes
            raise _nonlinear("is not proportional to the loss")

    scaled.register_hook(check)


def count_terms(loss: Tensor) -> int:
    """How many differentiable terms were added up to make this scalar, however small they are."""
    count, pending = 0, [(loss.grad_fn, loss.output_nr)]
    while pending:
        node: Any
        node, output = pending.pop()
        if node is None:
            continue
        name = node.name().rpartition("::")[2]
        if "DDPSink" in name:
            pending += node.next_functions[output : output + 1]
        elif not re.match("(Add|Sub|Mul|Div|ToCopy)Backward", name):
            count += 1
        elif not (name.startswith("Mul") and _is_zero(node._saved_other)):
            pending += node.next_functions
    return count


def _is_zero(factor: Tensor | float | None) -> bool:
    """A term times 0 is how models keep unused parameters in DDP's graph."""
    return factor is not None and getattr(factor, "is_cpu", True) and bool(factor == 0)


def _nonlinear(what: str) -> RuntimeError:
    return RuntimeError(
        f"What scale returned {what}. Its gradient is a part of the step's, so only constant "
        "factors may follow. Apply the function to each entry or sequence before the tally. For "
        "an RMSE, train on the mean square and log its root."
    )


def _sources(node: Any) -> list[Any]:
    return [] if _GATE in node.metadata else [s for s, _ in node.next_functions if s is not None]


def _walk(nodes: Iterable[Any]) -> dict[Any, list[Any]]:
    """Every node from these on, as far as the gates, with the nodes that it feeds."""
    feeds: dict[Any, list[Any]] = {node: [] for node in nodes if node is not None}
    pending = list(feeds)
    while pending:
        node = pending.pop()
        for source in _sources(node):
            if source not in feeds:
                pending.append(source)
            feeds.setdefault(source, []).append(node)
    return feeds


def _nodes_that_lead_to_gates(root: Any) -> set[Any]:
    if root is not None and _GATE in root.metadata:
        return {root}
    feeds = _walk([root])
    leads = {node for node in feeds if _GATE in node.metadata}
    pending = list(leads)
    while pending:
        fresh = set(feeds[pending.pop()]) - leads
        leads |= fresh
        pending += fresh
    return leads


def _step(node: Any, way: Arrival, leads: set[Any]) -> tuple[Arrival, list[Any]]:
    """The way after one more operation, and the inputs that are added into its result."""
    name, inputs = node.name().rpartition("::")[2], [source for source, _ in node.next_functions]
    scaled, way = [source for source in inputs if source in leads], Arrival(**vars(way))
    if "DDPSink" in name:  # DDP passes all of a step's outputs through it, unmixed
        return way, scaled
    if name.startswith("MulBackward") and len(scaled) == 1:
        way.is_multiplied = True
        return way, scaled
    if name.startswith("DivBackward") and scaled == inputs[:1]:
        divisor = getattr(node, "_saved_other", None)
        if isinstance(divisor, Tensor) and (divisor.numel() > 1 or not divisor.is_cpu):
            way.is_multiplied = True
        elif divisor is not None:
            way.divisor *= divisor.item() if isinstance(divisor, Tensor) else divisor
        return way, scaled
    if isinstance(node, BackwardCFunction):
        way.is_opaque = True
    elif not _LINEAR.match(name):
        way.nonlinear = name.partition("Backward")[0].lower()
    return way, _sources(node)
