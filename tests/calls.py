"""Writes docs/calls.md from the rules of mask_model."""

from pathlib import Path

from masked_layers._models.eager.registry import RULES

from .models.eager.test_tracking_rules import WHOLLY_APART

PAGE = Path(__file__).parents[1] / "docs" / "calls.md"
HEAD = """# The calls that `mask_model` covers

A name stands for the function in `torch` or `torch.nn.functional`, the tensor method, and their
in-place forms. A rule masks the batched call, or for some arguments runs it on each sample apart.
For any other call on padded data, [`mask_model`](layers.md#what-it-vouches-for) runs the model
apart, or warns. This page is generated from the rules.

| Family | Calls |
|---|---|
"""


def page():
    families = {}
    for rule in RULES.values():
        space, name = rule.name.split(".", 1)
        if name[0] != "_" and not name.endswith(WHOLLY_APART):
            name = name.removesuffix("_") if space in ("torch", "Tensor", "F") else rule.name
            families.setdefault(rule.follow.__module__.rpartition(".")[2], set()).add(f"`{name}`")
    rows = [
        f"| {family} | {', '.join(sorted(own))} |\n" for family, own in sorted(families.items())
    ]
    return HEAD + "".join(rows)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
