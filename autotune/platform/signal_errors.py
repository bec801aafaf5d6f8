"""The errors that the program's signal handlers raise, such as the timeout of a read.

They surface in whatever code runs at that moment, so ours must not take them for its own.
"""

import contextlib
import inspect
import sys
import traceback
from types import FrameType
from typing import Any, cast


def is_from_a_signal_handler(error: BaseException) -> bool:
    """Such an error is the program's, wherever it surfaces. A handler is called with a frame."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if not frame.f_globals.get("__name__", "").startswith(("torch.", "autotune.")):
            names, rest, _, values = inspect.getargvalues(frame)
            arguments = [*map(values.get, names), *(values.get(rest or "") or ())]
            if [type(argument) for argument in arguments[-2:]] == [int, FrameType]:
                return True
    return False


def raise_if_from_a_handler() -> None:
    """For the first line of an `except`."""
    if is_from_a_signal_handler(cast(BaseException, sys.exc_info()[1])):
        raise  # a name for the error would tie it and its frames into a cycle


class suppress(contextlib.suppress):
    def __exit__(self, kind: Any, error: Any, trace: Any) -> bool:
        return bool(super().__exit__(kind, error, trace)) and not is_from_a_signal_handler(error)
