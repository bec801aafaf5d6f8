"""What a read does that a few comparisons of its results would not show."""

from __future__ import annotations

import dis
import io
import itertools
import sys
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

from autotune.loaders.reachable import is_users, names_in

# Sources of randomness that move no generator.
_UNSEEDED = {
    "urandom",
    "time_ns",
    "now",
    "initial_seed",
    "fork_rng",
    "get_rng_state",
    "getstate",
    "get_state",
}
_UNSEEDED_TOGETHER = ({"Generator", "seed"}, {"get_worker_info", "seed"})


def why_not_skippable(read: Callable[[], object]) -> str:
    """Runs it, and looks at the user's code that ran. Empty if nothing speaks against it."""
    codes: set[CodeType] = set()
    writes: list[object] = []

    def note(frame: FrameType, event: str, function: Any) -> None:
        if event == "call":
            module = frame.f_globals.get("__name__", "")
            if not module.startswith("autotune.") and is_users(module):
                codes.add(frame.f_code)
        elif event == "c_call" and function.__name__ in ("print", "write"):
            if function is print or isinstance(
                function.__self__, io.TextIOWrapper | io.BufferedWriter
            ):
                writes.append(function)

    sys.setprofile(note)
    try:
        read()
    finally:
        sys.setprofile(None)
    if writes:
        return "reads print, or write to a file"
    return next((f"{code.co_name} may be random" for code in codes if _may_be_random(code)), "")


def _may_be_random(code: CodeType) -> bool:
    names = set(names_in(code))
    if names & _UNSEEDED or any(names >= some for some in _UNSEEDED_TOGETHER):
        return True
    pairs = itertools.pairwise(dis.get_instructions(code))
    return any(one.argval == other.argval == "time" for one, other in pairs)
