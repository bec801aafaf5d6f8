"""Finds the best PyTorch DataLoader settings by timing your real loader."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from autotune.api import tune
    from autotune.config import LoaderConfig, load
    from autotune.errors import TuneError
    from autotune.live.adaptive import adaptive
    from autotune.live.metrics import metrics
    from autotune.result import Result
    from search_spaces import SearchSpace

__all__ = [
    "LoaderConfig",
    "Result",
    "SearchSpace",
    "TuneError",
    "adaptive",
    "load",
    "metrics",
    "tune",
]

# Resolved on first use, so that `--help` and `load` wait for neither torch nor Optuna.
_HOMES = {
    "LoaderConfig": "autotune.config",
    "Result": "autotune.result",
    "SearchSpace": "search_spaces",
    "TuneError": "autotune.errors",
    "adaptive": "autotune.live.adaptive",
    "load": "autotune.config",
    "metrics": "autotune.live.metrics",
    "tune": "autotune.api",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'autotune' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
