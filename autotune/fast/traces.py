"""What a read does that a few comparisons of its results would not show."""

from __future__ import annotations

import io
import logging
import os
import sys
import time
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

from autotune.loaders.reachable import is_users, names_in
from autotune.platform.bytecode import words_in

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


_UNSEEDED_FUNCTIONS = (time.time, time.time_ns, os.urandom)
_RECORDING = {"append", "add", "extend", "update"}


def why_not_skippable(read: Callable[[], object], side_by_side: bool = False) -> str:
    """Runs it, and looks at the user's code that ran. Empty if nothing speaks against it."""
    codes: dict[CodeType, dict[str, object]] = {}  # with their globals
    writes: list[object] = []

    def note(frame: FrameType, event: str, function: Any) -> None:
        if event == "call":
            module = frame.f_globals.get("__name__", "")
            if is_users(module):
                codes[frame.f_code] = frame.f_globals
            elif frame.f_code is logging.Logger.callHandlers.__code__:
                writes.append(frame.f_locals["record"])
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
        return "reads print, log or write to a file"
    for code, known in codes.items():
        if _may_be_random(code, known):
            return f"{code.co_name} may be random"
        if side_by_side and words_in(code).keeps_count:
            return f"{code.co_name} keeps count in an attribute"
    return ""


def _may_be_random(code: CodeType, known: dict[str, object]) -> bool:
    names = set(names_in(code))
    if any(known.get(name) is one for name in names for one in _UNSEEDED_FUNCTIONS):
        return True
    if names & _UNSEEDED or any(names >= some for some in _UNSEEDED_TOGETHER):
        return True
    return ("time", "time") in words_in(code).dotted
