"""The error that users catch."""

import traceback
from pathlib import Path

_PACKAGE = str(Path(__file__).parent / "_")[:-1]


class TuneError(Exception):
    """Tuning, or loading a saved result, cannot go on. The message names the cause and the fix."""

    __module__ = "autotune"


class UnguardedScriptError(TuneError):
    """A spawned worker imported the user's script, and so called `tune` again."""


def user_traceback(error: BaseException) -> str:
    """The traceback of an error in the user's code, without the frames of this package."""
    trace = traceback.TracebackException.from_exception(error)
    trace.stack[:] = [
        frame for frame in trace.stack if not frame.filename.startswith((_PACKAGE, "<frozen"))
    ]
    return "".join(trace.format()).rstrip()
