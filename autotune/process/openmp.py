"""A fork of a thread that has a GNU OpenMP pool hangs in its first parallel operation."""

import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager, ExitStack
from functools import lru_cache
from typing import TypeVar

import threadpoolctl
import torch

from autotune.platform import procfs

Outcome = TypeVar("Outcome")
_PAUSE_SOFT = 1
_threads_given_up: list[int] = []  # in a fork whose pool is broken
_released_for: set[int] = set()  # the forks of ours that have inherited no pool


def release_pool() -> bool:
    """Before a fork. It comes back when next needed. False where the library is too old, and in a
    fork of the program's, which would wait for its parent's threads."""
    if os.getpid() not in _released_for and procfs.is_a_fork():
        return False
    return all(pause and pause(_PAUSE_SOFT) == 0 for pause in _pauses(len(sys.modules)))


@lru_cache(maxsize=1)
def _pauses(modules_loaded: int) -> list[Callable[[int], int] | None]:
    libraries = threadpoolctl.ThreadpoolController().select(prefix="libgomp").lib_controllers
    return [getattr(library.dynlib, "omp_pause_resource_all", None) for library in libraries]


def enter_fork(is_released: bool) -> None:
    """With what `release_pool` said before it."""
    if is_released:
        return _released_for.add(os.getpid())
    _threads_given_up.append(torch.get_num_threads())
    torch.set_num_threads(1)


def threads_before_the_fork() -> int:
    return next(iter(_threads_given_up), torch.get_num_threads())


def with_threads(count: int | None, work: Callable[[], Outcome]) -> Outcome:
    """By default as many as before the fork. A new thread gets a pool of its own, and is used only
    where that is needed: it has neither the script's stack nor its thread-local values."""
    threads = count or threads_before_the_fork()
    if not _threads_given_up or threads == 1:
        if count:
            torch.set_num_threads(count)
        return work()
    outcome: Future[Outcome] = Future()
    modes = _thread_modes()

    def run() -> None:
        try:
            torch.set_num_threads(threads)
            with ExitStack() as stack:
                for mode in modes:
                    stack.enter_context(mode())
                outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    while not wait([outcome], timeout=0.25).done:  # wakes up for signals
        pass
    return outcome.result()


def _thread_modes() -> list[Callable[[], AbstractContextManager[object]]]:
    """torch keeps these per thread."""
    grad, dtype = torch.is_grad_enabled(), torch.get_autocast_dtype("cpu")
    modes: list[Callable[[], AbstractContextManager[object]]] = [
        lambda: torch.set_grad_enabled(grad)
    ]
    if torch.is_inference_mode_enabled():
        modes.append(torch.inference_mode)
    if torch.is_autocast_enabled("cpu"):
        modes.append(lambda: torch.autocast("cpu", dtype))
    return modes
