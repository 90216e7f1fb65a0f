"""Python's and NumPy's random numbers, which LayerDrop draws also when it drops nothing."""

import random
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from ...._core.patches import intercepted

DRAWS = "it draws random numbers from Python or NumPy"
_USES = """eq ne le gt ge bool float int index hash repr format neg abs round array
    add sub mul truediv floordiv mod pow radd rsub rmul rtruediv rfloordiv rmod rpow"""


class _Draw:
    """From `[0, 1)`. All that a graph can know of it is that it does not lie below 0."""

    def __init__(self, refuse: Callable[[str], Exception]) -> None:
        self._refuse = refuse

    def _use(self, *_: Any, **__: Any) -> Any:
        raise self._refuse(DRAWS)

    def __lt__(self, limit: Any) -> bool:
        return False if isinstance(limit, (int, float)) and limit <= 0 else self._use()


for _name in _USES.split():
    setattr(_Draw, f"__{_name}__", _Draw._use)


@contextmanager
def draws_held_back(refuse: Callable[[str], Exception]) -> Iterator[None]:
    def draw(stock: Any, *args: Any, **kwargs: Any) -> Any:
        is_plain = not kwargs and all(type(n) in (int, float) for n in args)
        return _Draw(refuse) if is_plain and args in ((), (0, 1)) else stock(*args, **kwargs)

    with ExitStack() as undo:
        for module in filter(None, (random, sys.modules.get("numpy.random"))):
            for name in ("random", "uniform"):
                undo.enter_context(intercepted(module, name, draw))
        yield
