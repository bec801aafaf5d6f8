"""What a worker gets from the process which starts it, and the way back there."""

from __future__ import annotations

import gc
import io
import os

import torch

from autotune.loaders import rng
from autotune.loaders.native_rng import NATIVE_GENERATORS
from autotune.platform import procfs
from autotune.platform.signal_errors import suppress
from autotune.state import libraries
from autotune.state.probes import Place
from autotune.state.snapshot import Snapshot, objection
from autotune.state.walk import Reads, ReadWalk

SAVED_SECONDS = 0.3  # by not starting workers, of which a look at the dataset may take its share


class StartingPoint:
    def __init__(self, reads: Reads, init: object, in_a_fork: bool = False) -> None:
        """`init` is the user's `worker_init_fn`."""
        walk = ReadWalk(reads, whole=True, more=[init], in_a_fork=in_a_fork)
        self.generators = [*walk.generators, *NATIVE_GENERATORS]
        is_blind = objection(walk, SAVED_SECONDS) or walk.native_draws or walk.unseedable
        self.memory = None if is_blind else Snapshot(walk)
        self._folder, self._environment = os.getcwd(), dict(os.environ)
        self._first_surroundings = self._surroundings()

    def _surroundings(self) -> object:
        modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        return modes, os.getcwd(), dict(os.environ), list(map(rng.raw_state_of, self.generators))

    def has_moved(self) -> bool:
        """In the training process."""
        return (
            not self.memory
            or bool(self.memory.changes())
            or self._first_surroundings != self._surroundings()
        )

    def go_back(self, drops_files: bool) -> bool:
        """In a worker: drops what libraries' objects have noted. False if reads have left anything
        else. The code that opens a file anew may also do what a process can do only once, so
        `drops_files` is for reads that were tried in that way."""
        if not self.memory:
            return False
        files: set[str] = set()

        def may_undo(place: Place, old: object, new: object) -> bool:
            files.update(map(os.path.realpath, held := _files_of(new)))
            if not place.is_users:
                return "." in place.path  # a global may guard what is done once
            is_pid = type(new) is int and new == os.getpid()
            return drops_files and (is_pid or (old is None and bool(held)))

        self.memory.undo(may_undo)
        if os.getcwd() != self._folder:
            os.chdir(self._folder)
        if dict(os.environ) != self._environment:
            os.environ.clear()
            os.environ.update(self._environment)
        if files and files & _open_paths():
            gc.collect()
        return not ((files and files & _open_paths()) or self.memory.changes())


def _files_of(handle: object) -> list[str]:
    with suppress(Exception):  # it is closed
        if type(handle) is io.BufferedReader:
            return [procfs.target_of(handle.fileno())]
        return libraries.files_of(handle)
    return []


def _open_paths() -> set[str]:
    return set(map(procfs.target_of, procfs.open_descriptors()))
