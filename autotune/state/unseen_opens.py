"""Finds out whether reads open files or connections in a way that no trace shows. For a child."""

from __future__ import annotations

import os
import signal
import sys
import threading
from collections.abc import Callable
from time import perf_counter
from types import FrameType

from autotune.loaders.patches import patched
from autotune.platform.system import allow_new_descriptors
from autotune.state import file_events
from autotune.state.trace import UNSEEN, Tracer

LASTING_THREADS = "reads work on threads that stay"
LEAST_PATIENCE, PATIENCE = 0.3, 5  # seconds, and times those of a read
_COPY_A_DESCRIPTOR = ("os:dup", "mmap:mmap")  # as NumPy does, of a file that is open already


def why_opens_go_unseen(tracer: Tracer, is_right: Callable[[], bool]) -> str:
    """Runs `is_right` in a fork, in which only the opens that a trace hears of can succeed."""
    patience, began = 0.0, perf_counter()
    if threading.active_count() > 1:  # which the fork lacks, and may wait for without end
        is_right()
        patience = LEAST_PATIENCE + PATIENCE * (perf_counter() - began)
    if pid := os.fork():
        code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        return LASTING_THREADS if code == -signal.SIGALRM else UNSEEN * bool(code)
    try:
        if patience:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.setitimer(signal.ITIMER_REAL, patience)
        copies = file_events.patches_for(_COPY_A_DESCRIPTOR, _copying, [])
        with tracer.opened(), file_events.listening(_allow), patched(copies):
            sys.setprofile(_forbid_after_the_call)
            allow_new_descriptors(False)
            os._exit(0 if is_right() else 1)
    finally:
        os._exit(1)


_opener: list[FrameType] = []  # the frame whose call may open


def _copying(usual: Callable[..., object], /, *given: object, **named: object) -> object:
    allow_new_descriptors(True)
    try:
        return usual(*given, **named)
    finally:
        allow_new_descriptors(bool(_opener))


def _allow(event: str, path: str) -> None:
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_name not in ("_audit", "_opening"):
        frame = frame.f_back
    if frame and (opener := frame if frame.f_code.co_name == "_opening" else frame.f_back):
        _opener[:] = _opener or [opener]
        allow_new_descriptors(True)


def _forbid_after_the_call(frame: FrameType, event: str, argument: object) -> None:
    if _opener and frame is _opener[0] and event == "return":
        _opener.clear()
        allow_new_descriptors(False)
    elif _opener and frame is _opener[0] and getattr(argument, "__name__", "") == "open":
        if event != "c_call":
            _opener.clear()
            allow_new_descriptors(False)
