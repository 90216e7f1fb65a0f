"""Keeping the model's checkpointed functions checkpointed in the program for a batch."""

import operator
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from torch import fx
from torch.utils import checkpoint


def _checkpointed(function: Callable[..., Any], *args: Any) -> Any:
    """Only this form takes packed rows, and follows tensors that are no arguments."""
    return checkpoint.checkpoint(function, *args, use_reentrant=False)


def _function_of(nodes: list[fx.Node], inputs: list[fx.Node], outputs: list[fx.Node]) -> Any:
    graph = fx.Graph()
    copies = {node: graph.placeholder(f"input_{number}") for number, node in enumerate(inputs)}
    for node in nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(tuple(copies[node] for node in outputs))
    return fx.GraphModule({}, graph).forward


def checkpoint_regions(graph: fx.Graph, constants: list[Any]) -> None:
    """Replace each run of calls that lie in one region by a single call."""
    runs: defaultdict[int, list[fx.Node]] = defaultdict(list)
    number, region = 0, None
    for node in graph.nodes:
        if node.op.startswith("call"):
            number += node.meta["region"] != region
            if (region := node.meta["region"]) is not None:
                runs[number].append(node)
    for nodes in runs.values():
        inside = set(nodes)
        used = dict.fromkeys(own for node in nodes for own in node.all_input_nodes)
        inputs = [node for node in used if node not in inside]
        outputs = [node for node in nodes if not inside.issuperset(node.users)]
        constants.append(_function_of(nodes, inputs, outputs))
        with graph.inserting_before(nodes[-1].next):
            table = graph.create_node("get_attr", "constants")
            function = graph.call_function(operator.getitem, (table, len(constants) - 1))
            results = graph.call_function(_checkpointed, (function, *inputs))
            for place, node in enumerate(outputs):
                own = graph.call_function(operator.getitem, (results, place))
                node.replace_all_uses_with(own, lambda user, inside=inside: user not in inside)  # type: ignore[misc]
        for node in reversed(nodes):
            graph.erase_node(node)
