"""What a worker gets from the process which starts it, and the way back there."""

from __future__ import annotations

import gc
import io
import os
from contextlib import suppress

import torch

from autotune.loaders import rng
from autotune.loaders.native_rng import NATIVE_GENERATORS
from autotune.platform import procfs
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
        self._rest = self._the_rest()

    def _the_rest(self) -> object:
        modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        return modes, os.getcwd(), dict(os.environ), list(map(rng.raw_state_of, self.generators))

    def has_moved(self) -> bool:
        """In the training process."""
        return not self.memory or bool(self.memory.changes()) or self._rest != self._the_rest()

    def go_back(self) -> bool:
        """In a worker: drops the files that reads have opened, and what libraries' objects have
        noted. False if reads have left anything else."""
        if not self.memory:
            return False
        files: set[str] = set()

        def may_undo(place: Place, old: object, new: object) -> bool:
            """Not a flag of the user's, nor a global: it may guard what a process does once."""
            held = _files_of(new)
            files.update(map(os.path.realpath, held))
            if not place.is_users:
                return "." in place.path
            return (old is None and bool(held)) or (type(new) is int and new == os.getpid())

        self.memory.undo(may_undo)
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
