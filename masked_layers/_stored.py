"""Where the names in the pickles of earlier releases lead today."""

import sys
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

_MOVED = {
    "_graph.portable": {"captured_again": "_models.graph.export.portable"},
    "_graph.vmap": {"MaskedVmap": "_models.vmap"},
    "_models.shared.settings": {"Settings": "_models.settings"},
    "_stock.model": {"MaskedForward": "_models.forwards"},
    "_stock.sequential": {"MaskedSequential": "_models.sequential.container"},
    "_tracking.model": {"AloneForward": "_models.forwards", "MaskedForward": "_models.forwards"},
    "_tracking.settings": {"Settings": "_models.settings"},
    "_tracking.tracker": {"Settings": "_models.settings"},
}


def _find(homes: dict[str, str], name: str) -> Any:
    if name not in homes:
        raise AttributeError(name)
    return getattr(import_module(f"{__package__}.{homes[name]}"), name)


def register_old_paths() -> None:
    """pickle looks a module up in `sys.modules` first, so none of these needs a file."""
    for path, homes in _MOVED.items():
        module = ModuleType(f"{__package__}.{path}")
        vars(module)["__getattr__"] = partial(_find, homes)
        sys.modules[module.__name__] = module
