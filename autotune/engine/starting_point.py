"""What a worker gets from the process which starts it, and the way back there."""

from __future__ import annotations

import atexit
import gc
import io
import logging
import os
import signal
import sys
import threading
import warnings
from typing import Any

import numpy as np
import psutil
import torch

from autotune.engine.seeding import generators_of
from autotune.loaders import rng
from autotune.loaders.native_rng import NATIVE_GENERATORS
from autotune.loaders.reachable import is_users
from autotune.platform import procfs
from autotune.platform.signal_errors import suppress
from autotune.state import libraries
from autotune.state.probes import Place
from autotune.state.snapshot import Snapshot, objection
from autotune.state.values import FEW, is_plain
from autotune.state.walk import Reads, ReadWalk

SAVED_SECONDS = 0.3  # by not starting workers, of which a look at the dataset may take its share


class StartingPoint:
    def __init__(self, reads: Reads, init: object, in_a_fork: bool = False) -> None:
        """`init` is the user's `worker_init_fn`."""
        walk = ReadWalk(reads, whole=True, more=[init], in_a_fork=in_a_fork)
        self.generators = [*walk.generators, *NATIVE_GENERATORS]
        is_blind = objection(walk, SAVED_SECONDS) or walk.native_draws or walk.unseedable
        runs_once = libraries.ONCE & walk.code.users_names
        self._modules = set(sys.modules)
        self.memory = None if is_blind or runs_once else Snapshot(walk)
        self._folder, self._environment = os.getcwd(), dict(os.environ)
        self._first_surroundings, self._first_outlets = self._surroundings(), _outlets()
        self._first_states = list(map(rng.raw_state_of, self.generators))

    def _surroundings(self) -> object:
        modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        raises = any(action == "error" for action, *_ in warnings.filters)
        errors = np.geterr(), list(warnings.filters) * raises
        return modes, errors, os.getcwd(), dict(os.environ), _outlets()

    def has_moved(self, batches_are_seeded: bool = False) -> bool:
        """In the training process."""
        seeded = set(map(id, generators_of(self.generators) if batches_are_seeded else ()))
        states = zip(self.generators, self._first_states, strict=True)
        return (
            not self.memory
            or any(id(one) not in seeded and rng.raw_state_of(one) != then for one, then in states)
            or bool(self.memory.changes())
            or self._first_surroundings != self._surroundings()
        )

    def go_back(self, were_tried: bool) -> bool:
        """In a worker: drops what libraries' objects have noted. False if reads have left anything
        else. The user's code that finds a file or a number gone may do what a process can do only
        once, so those are put back only for reads that were tried in that way."""
        if not self.memory or any(map(is_users, sys.modules.keys() - self._modules)):
            return False  # nobody has watched the state of such a module
        files: set[str] = set()

        def may_undo(place: Place, old: object, new: object) -> bool:
            files.update(map(os.path.realpath, held := _files_of(new)))
            if not place.is_users:
                return "." in place.path  # a global may guard what is done once
            is_pid = type(new) is int and new == os.getpid()
            is_a_note = "." in place.path and _is_numbers(old) and _is_numbers(new)
            # A flag guards what is done once, such as starting a thread, which would pile up.
            is_a_note = is_a_note and type(new) is not bool and _outlets() == self._first_outlets
            return were_tried and (is_pid or is_a_note or (old is None and bool(held)))

        self.memory.undo(may_undo)
        if os.getcwd() != self._folder:
            os.chdir(self._folder)
        if dict(os.environ) != self._environment:
            os.environ.clear()
            os.environ.update(self._environment)
        if files and files & _open_paths():
            gc.collect()
        return not ((files and files & _open_paths()) or self.memory.changes())


def _is_numbers(value: Any) -> bool:
    """As a transform's last parameters are."""
    is_short = type(value) in (tuple, list) and len(value) <= FEW
    return all(map(is_plain, value)) if is_short else is_plain(value)


def _outlets() -> object:
    """Where a worker's words go, and what a signal does to it."""
    loggers = logging.root, *logging.root.manager.loggerDict.values()
    logs = [
        (logger, logger.level, logger.disabled, logger.propagate, list(logger.filters), own)
        for logger in loggers
        if isinstance(logger, logging.Logger)
        if (own := _handlers_of(logger)) or logger.level or logger.filters
    ]
    # torch takes SIGCHLD as its first workers start.
    numbers = signal.valid_signals() - {getattr(signal, "SIGCHLD", 0)}
    handlers = list(map(signal.getsignal, sorted(numbers)))
    return logs, logging.root.manager.disable, handlers, _file_of(sys.stdout), _file_of(sys.stderr)


def _handlers_of(logger: logging.Logger) -> list[object]:
    return [
        (one, one.level, one.formatter, list(one.filters), _file_of(getattr(one, "stream", None)))
        for one in logger.handlers
        if type(one) is not logging.NullHandler
    ]


def _file_of(stream: Any) -> object:
    """A progress bar may wrap the same file anew in each epoch."""
    with suppress(Exception):
        return os.fstat(stream.fileno())[1:3]
    return type(stream)


def what_piles_up() -> object:
    """In a process that runs a `worker_init_fn` again and again."""
    loggers = logging.root, *logging.root.manager.loggerDict.values()
    handlers = sum(len(getattr(logger, "handlers", ())) for logger in loggers)
    return handlers, psutil.Process().nice(), threading.active_count(), atexit._ncallbacks()


def _files_of(handle: object) -> list[str]:
    with suppress(Exception):  # it is closed
        if type(handle) is io.BufferedReader:
            return [procfs.target_of(handle.fileno())]
        return libraries.files_of(handle)
    return []


def _open_paths() -> set[str]:
    return set(map(procfs.target_of, procfs.open_descriptors()))
