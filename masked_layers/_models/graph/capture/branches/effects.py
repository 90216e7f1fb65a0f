"""What may run on a path that the model does not take: only what can be taken back."""

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from types import FunctionType, MethodType
from typing import Any

from torch import Tensor, nn

from ....._core import hooks
from ....._core.symbols import SYMBOLIC
from .statements import RETURNED, Statement, whole

_OPERATORS = """pad constant_pad_nd slice narrow select cat concat contiguous clone alias expand
    repeat unsqueeze transpose permute view reshape flip to type_as zeros ones full new_zeros
    new_ones new_full zeros_like ones_like full_like"""
OPERATORS = {*_OPERATORS.split()}
_FUNCTIONS = """interpolate size dim numel rearrange Size int float bool len abs min max sum divmod
    round ceil floor is_integer any all tuple list range zip reversed slice isinstance"""
_CALLABLE = {*OPERATORS, *_FUNCTIONS.split()}
_HOMES = {"builtins", "math", "torch", "einops", "masked_layers"}


class UnlikeError(Exception):
    """The paths differ in more than padding, or one does what cannot be taken back."""


class Checks:
    """A statement's code passes each function that it calls, and each target of a write, here."""

    def __init__(self, lists: list[list[Any]]) -> None:
        """It may write to these lists, which somebody puts back."""
        self._lists = lists

    def run(self, statement: Statement, given: Mapping[str, Any], namespace: Any) -> dict[str, Any]:
        """Returns the statement's variables, or what it returns."""
        if any(isinstance(value, Iterator) for value in given.values()):
            raise UnlikeError
        return FunctionType(statement.code_for(tuple(given)), namespace)(self, *given.values())

    def callee(self, function: Any) -> Any:
        kind = function if isinstance(function, type) else type(function)
        owner, name = getattr(function, "__self__", None), getattr(function, "__name__", "")
        home = (getattr(function, "__module__", None) or "").partition(".")[0]
        if kind.__module__ == nn.ZeroPad2d.__module__:
            if function is kind or not (hooks.hooks_of(function) or "forward" in vars(function)):
                return function
        elif type(owner) is list and name in ("append", "extend"):
            return getattr(self.container(owner), name)
        elif home in _HOMES or isinstance(owner, (Tensor, float, *SYMBOLIC)):
            if name.lstrip("_") in _CALLABLE and not name.endswith("_"):
                return function
        elif kind is MethodType:
            return functools.partial(self.callee(function.__func__), owner)
        elif kind is FunctionType and (body := whole(function.__code__)) is not None:
            return functools.partial(self._call, function, body)
        raise UnlikeError

    def _call(
        self, function: Callable[..., Any], body: Statement, /, *args: Any, **kwargs: Any
    ) -> Any:
        """A helper of the model's own runs under the same checks."""
        given = inspect.signature(function, follow_wrapped=False).bind(*args, **kwargs)
        given.apply_defaults()
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        variables = {name: cell.cell_contents for name, cell in cells} | given.arguments
        return self.run(body, variables, function.__globals__).get(RETURNED)

    def container(self, value: Any) -> Any:
        if not any(value is own for own in self._lists):
            raise UnlikeError
        return value

    @staticmethod
    def number(value: Any) -> Any:
        """For any other value, `+=` may be a write."""
        if not isinstance(value, (int, float, tuple, *SYMBOLIC)):
            raise UnlikeError
        return value
