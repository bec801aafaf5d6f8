"""SciPy's resampling of a whole decoded sound."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from autotune.fast.calls.answers import Answers, content, is_numeric


def _resampling(
    name: str, answers: Answers, usual: Callable[..., Any], /, *given: Any, **named: Any
) -> Any:
    is_whole = given and is_numeric(given[0]) and not answers.decoded.isdisjoint(given[0].shape)
    return answers.answer(
        name,
        content(given[0]) if is_whole else None,
        sys.modules["scipy"].__version__,
        partial(usual, *given, **named),
        variant=(given[1:], list(named.items())),
    )


CALLS = {
    f"scipy.signal:{name}": partial(_resampling, name) for name in ("resample", "resample_poly")
}
