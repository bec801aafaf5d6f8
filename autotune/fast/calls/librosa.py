"""librosa's decoding and resampling of a file, and the filter bank of each spectrum."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from autotune.fast.calls.answers import Answers, Source, packed_array
from autotune.loaders.patches import original_of

_MAKERS = (
    ("librosa", "__version__"),
    ("soundfile", "__libsndfile_version__"),
    ("soxr", "__version__"),
)


def load(answers: Answers, usual: Callable[..., Any], /, *given: Any, **named: Any) -> Any:
    """Another `res_type` is the work of yet another library."""
    is_file = len(given) == 1 and isinstance(given[0], str | os.PathLike)
    return answers.answer(
        "librosa.load",
        answers.file(given[0]) if is_file and "res_type" not in named else None,
        [getattr(sys.modules.get(module), name, None) for module, name in _MAKERS],
        partial(original_of(usual), *given, **named),
        lambda sound: (sound[0], sound[1]) if _can_be_kept(*sound) else None,
        lambda wave, rate: (wave, rate),
        variant=sorted(named.items()),
    )


def mel(answers: Answers, usual: Callable[..., Any], /, *given: Any, **named: Any) -> Any:
    return answers.answer(
        "librosa.filters.mel",
        Source(None, 0),
        (sys.modules["librosa"].__version__, np.__version__, given, sorted(named.items())),
        partial(usual, *given, **named),
        lambda bank: packed_array(bank) if bank.any(axis=1).all() else None,  # else it has warned
    )


def _can_be_kept(wave: object, rate: object) -> bool:
    return packed_array(wave) is not None and type(rate) in (int, float)


# The outer two keep what they find at their first use.
CALLS = {f"{module}:load": load for module in ("librosa", "librosa.core", "librosa.core.audio")}
CALLS["librosa.filters:mel"] = mel
