"""accelerate builds a plain loader from the parts of the one that it is given."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from autotune.errors import TuneError
from autotune.loaders.patches import library_slot, wrap_for_good
from autotune.loaders.rebuild import inner_loader

PASS_ON = "_autotune_pass_on"  # of a loader's class: gives its knobs to another loader
_BUILDERS = ("prepare_data_loader", "skip_first_batches")
_HOMES = (
    "accelerate.data_loader",
    "accelerate",
    "accelerate.accelerator",
    "transformers.trainer",
    "__main__",
)


def pass_knobs_through_accelerate() -> None:
    """Where the program has imported it. Loaders that have no knobs are not affected."""
    if "accelerate" in sys.modules:
        slots = (library_slot(f"{home}:{name}") for home in _HOMES for name in _BUILDERS)
        wrap_for_good(
            (s for s in slots if s and getattr(s.get(), "__module__", "") == _HOMES[0]), _building
        )


def _building(usual: Callable[..., Any], /, *given: Any, **named: Any) -> Any:
    built = usual(*given, **named)
    try:
        old, new = inner_loader(given[0] if given else named["dataloader"]), inner_loader(built)
    except TuneError:  # it is of a kind that never had any
        return built
    if new is not old and (pass_on := getattr(type(old), PASS_ON, None)):
        pass_on(new)
    return built
