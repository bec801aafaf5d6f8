"""Keeping track of Ctrl-C, and of the errors that the program's signal handlers raise."""

import inspect
import signal
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType


def is_from_a_signal_handler(error: BaseException) -> bool:
    """Such an error is the program's, wherever it surfaces. A handler is called with a frame."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if not frame.f_globals.get("__name__", "").startswith(("torch.", "autotune.")):
            names, rest, _, values = inspect.getargvalues(frame)
            arguments = [*map(values.get, names), *(values.get(rest or "") or ())]
            if [type(argument) for argument in arguments[-2:]] == [int, FrameType]:
                return True
    return False


@contextmanager
def noting_interrupts(noted: list[int], defer: bool = False) -> Iterator[None]:
    """Each is noted, and passed to the usual handler: at once, or with `defer` after the block."""
    usual = signal.getsignal(signal.SIGINT)
    if not callable(usual) or threading.current_thread() is not threading.main_thread():
        yield
        return

    def note(number: int, frame: object) -> None:
        noted.append(number)
        if not defer:
            usual(number, None)

    signal.signal(signal.SIGINT, note)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, usual)
        if defer and noted:
            usual(signal.SIGINT, None)
