"""Saying what is padded: `masks` maps each mask's name to the inputs and axes that it covers."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, get_args

from ..._core.checks import check_choice
from . import images
from .containers import closed

MaskMeans = Literal["included", "padding", "lengths", "fractions", "documents"]
Masks = Mapping[str, Mapping[str, int | Sequence[int]]]
Declaration = dict[str, dict[str, tuple[int, ...]]]

HOLES = "holes in "  # before a mask's name, for an input that the model is not given
FIRST_ROW = "first row of "  # before the name of an input that takes no batch axis
_FORM = 'such as {"mask": {"x": 1}} for a mask over axis 1 of the argument x'


def parse(masks: Masks, means: MaskMeans, forward: Callable[..., Any] | None) -> Declaration:
    """Check the form of `masks`, and its names against the arguments of `forward`."""
    check_choice("mask_means", means, get_args(MaskMeans))
    if not isinstance(masks, Mapping) or not masks:
        raise TypeError(
            f"masks must map each mask's name to the inputs that it covers, {_FORM}, got "
            f"{type(masks).__name__} {masks!r:.40}. The mask itself goes to the call."
        )
    if means == "documents" and len(masks) > 1:
        raise ValueError(f'mask_means="documents" takes one mask, got {list(masks)}.')
    declared: Declaration = {}
    for mask, covered in masks.items():
        if not (is_name(mask) and isinstance(covered, Mapping) and covered):
            raise TypeError(
                f"masks must map a mask's name to inputs and their padded axes, {_FORM}, got "
                f"{mask!r}: {covered!r:.60}."
            )
        declared[mask] = {name: _axes(mask, name, axes) for name, axes in covered.items()}
    known = None if forward is None else Arguments(forward, declared).known
    for mask, covered in declared.items():
        for name in covered:
            if name in declared:
                raise ValueError(f"masks names {name!r} as a mask, so {mask!r} cannot cover it.")
            if known is not None and name.partition(".")[0] not in known:
                raise ValueError(
                    f"masks says that {mask!r} covers {name!r}, which is no argument of the "
                    f"model. Its arguments are {known}."
                )
    return declared


def is_name(name: object) -> bool:
    """After a dot may stand any key of a dict."""
    return isinstance(name, str) and name.partition(".")[0].isidentifier()


def names_in(masks: Declaration) -> list[str]:
    return [*masks, *(name for covered in masks.values() for name in covered)]


def spelled(covered: Mapping[str, Mapping[str, Sequence[int]]]) -> str:
    """A declaration to paste."""
    return repr(
        {
            mask: {
                name: axes[0] if len(axes) == 1 else tuple(axes)
                for name, axes in own.items()
                if axes
            }
            for mask, own in covered.items()
        }
    )


def _axes(mask: str, name: str, given: int | Sequence[int]) -> tuple[int, ...]:
    axes = tuple(given) if isinstance(given, (list, tuple)) else (given,)
    if not (is_name(name) and axes and all(type(axis) is int for axis in axes)):
        raise TypeError(
            f"masks[{mask!r}] must map an argument's name to an axis or a tuple of axes, got "
            f"{name!r}: {given!r:.40}."
        )
    return axes


class Arguments:
    """Names the values of a call, and makes the call again with other values."""

    def __init__(self, forward: Callable[..., Any], masks: Sequence[str] | Declaration) -> None:
        parameters = list(inspect.signature(forward).parameters.values())
        kinds = {parameter.kind for parameter in parameters}
        self.positional = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
        self.named = self.positional + [p.name for p in parameters if p.kind == p.KEYWORD_ONLY]
        self.added = [mask for mask in masks if mask not in self.named and "." not in mask]
        self.has_keywords = inspect.Parameter.VAR_KEYWORD in kinds
        self.known = None if self.has_keywords else self.named
        self._takes_more = inspect.Parameter.VAR_POSITIONAL in kinds

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """The positional values come first. Added masks may follow the model's own."""
        names = self.positional
        if len(args) > len(names):
            more = [f"argument_{number}" for number in range(len(names), len(args))]
            names = names + (more if self._takes_more else self.added)
        given = dict(zip(names, args, strict=False))
        if len(given) < len(args):
            raise TypeError(f"The model takes {names} by position, got {len(args)} values.")
        if twice := given.keys() & kwargs:
            raise TypeError(f"The model got several values for {sorted(twice)}.")
        return given | dict(kwargs)


def call_with(forward: Callable[..., Any], values: Mapping[str, Any], positional: int) -> Any:
    """Calls the model. The values may hold containers that were opened, and inputs of our own."""
    given = {name: x for name, x in closed(values).items() if not name.startswith(HOLES)}
    for name in [name for name in given if name.startswith(FIRST_ROW)]:
        given[name.removeprefix(FIRST_ROW)] = given.pop(name)[0]
    has_images = any(isinstance(own, images.ByPrompt) for own in given.values())
    given = dict.fromkeys(given) | images.joined(given) if has_images else given
    args = [given.pop(name) for name in list(given)[:positional]]
    result = forward(*args, **given)
    return images.without_features(result) if has_images else result
