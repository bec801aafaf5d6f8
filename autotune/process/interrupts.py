"""Keeping track of Ctrl-C."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager

from autotune.platform.threads import on_the_main_thread


@contextmanager
def noting_interrupts(noted: list[int], defer: bool = False) -> Iterator[None]:
    """Each is noted, and passed to the usual handler: at once, or with `defer` after the block."""
    usual = signal.getsignal(signal.SIGINT)
    if not callable(usual) or not on_the_main_thread():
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
