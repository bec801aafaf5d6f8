"""All of a TIFF file's first series."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from typing import Any

from autotune.fast.calls.answers import Answers, packed_array
from autotune.state import file_events


def imread(answers: Answers, usual: Callable[..., Any], /, *given: Any, **named: Any) -> Any:
    """A series may go on in other files, which its key would not cover."""
    if named or len(given) != 1 or not isinstance(given[0], str | os.PathLike):
        return usual(*given, **named)
    opened: set[str] = set()

    def note(event: file_events.Event, path: str) -> None:
        opened.update([path] * (event == "read"))

    def call() -> Any:
        with file_events.listening(note):
            return usual(*given)

    return answers.answer(
        "tifffile.imread",
        answers.file(given[0]),
        sys.modules["tifffile"].__version__,
        call,
        lambda array: packed_array(array) if len(opened) == 1 else None,
    )


CALLS = {"tifffile:imread": imread}
