"""What reads do besides giving samples. Runs in the child that profiles the dataset."""

import io
import itertools
import socket
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.synchronize import SemLock
from types import FunctionType

import numpy as np
import torch
from torch.utils.data import DataLoader

from autotune.checks.worker_reads import SEED
from autotune.loaders import rng
from autotune.loaders.batches import digest, identified_in, leaves, parts_of
from autotune.loaders.index_plan import Entry, IndexPlan
from autotune.loaders.reachable import container_base, reachable
from autotune.loaders.read_state import THOROUGH, SharedWrites
from autotune.loaders.read_writes import WriteJudge, outermost
from autotune.loaders.sample_rows import SampleRows
from autotune.loaders.torch_internals import uncollated_reader
from autotune.process.messages import MessageFile


@dataclass
class SideEffects:
    """Each list holds paths, such as `dataset.transform.size`."""

    lasting_writes: list[str] = field(default_factory=list)  # such as to a counter
    written: list[str] = field(default_factory=list)  # the harmless writes too
    inherited_handles: list[str] = field(default_factory=list)  # open files and connections
    used_attributes: list[str] = field(default_factory=list)  # the user's own, nearest first
    batches_are_views: bool = False  # of memory that outlives them
    batches_hold_originals: bool = False  # objects of the dataset's, which a copy does not equal


class SideEffectCheck:
    """Collects what the profile's reads do to the dataset's state."""

    def __init__(self, loader: DataLoader, plan: IndexPlan | None, count: int) -> None:
        self._loader = loader
        self._far: list[Entry] = []
        rows: dict[int, list[int]] = {}
        if plan:
            far = [plan.entries[len(plan.entries) // 2], plan.entries[-1]]
            self._far = [list(entry)[-1:] if plan.batched else entry for entry in far]
            first = list(itertools.islice(plan.indices(), count))
            for entry in [*([first] if plan.batched else first), *self._far]:
                for length, positions in SampleRows(loader).positions(entry).items():
                    rows.setdefault(length, []).extend(positions)
        self.judge = WriteJudge(loader, rows, THOROUGH)
        self._shared = SharedWrites(loader)
        self._reuses_a_buffer = self._are_views = self._holds_originals = False

    def read_elsewhere(self, messages: MessageFile) -> None:
        """Two samples from further on, twice. State that grows with the samples grows again."""
        loader, batches = self._loader, list[object]()
        read = uncollated_reader(loader.dataset, loader.batch_sampler is not None)
        owned = rng.owned_generators(loader.dataset, loader.collate_fn)

        def read_all() -> None:
            for entry in self._far:
                rng.seed_globals(SEED, owned)
                earlier = digest(batches[-1:])
                with suppress(Exception):  # a damaged sample, or a collate_fn that wants more
                    batch = loader.collate_fn(read(entry))
                    self._reuses_a_buffer |= digest(batches[-1:]) != earlier
                    batches.append(batch)
                messages.expect("batch")

        read_all()
        self.judge.observe(read_all)
        if len(batches) == 4:
            self._are_views = bool(_addresses(batches[0]) & _addresses(batches[2]))
            first, other, again = (identified_in(batch) for batch in batches[:3])
            self._holds_originals = bool(first & again - other)

    def outcome(self, is_a_cache: bool, repeats: bool, in_training: bool) -> SideEffects:
        """Of a second read: whether it was much faster, and whether it gave the same."""
        judge, found = self.judge, SideEffects()
        lasting = [*judge.lasting(is_a_cache), *judge.used_by_the_script(in_training)]
        shared = self._shared.paths()
        lasting += [] if repeats else shared  # the samples may depend on the order of reads
        buffers = ["the buffer of an earlier batch"] if self._reuses_a_buffer else []
        found.lasting_writes, found.written = (
            outermost(lasting) or buffers,
            outermost([*judge.paths, *shared]),
        )
        found.inherited_handles, found.batches_are_views = self._inherited(), self._are_views
        found.batches_hold_originals = self._holds_originals
        found.used_attributes = [
            path
            for path, value in judge.first.summaries(only_users=True).items()
            if "." in path and "[" not in path and path not in judge.paths
            if value is not FunctionType
        ]
        return found

    def _inherited(self) -> list[str]:
        """Open before the first read, and still within reach. The few reads here prove nothing."""
        first, last = self.judge.first.walk, self.judge.last.walk
        is_careful = last.users_names & {"getpid", "get_worker_info", "pread", "preadv"}
        if is_careful or any(SemLock in type(v).__mro__ for v in reachable(self._loader.dataset)):
            return []
        inherited = set(map(id, first.handles.values()))
        return [p for p, h in last.handles.items() if id(h) in inherited and _is_shared_by_forks(h)]


def _is_shared_by_forks(handle: io.IOBase | socket.socket) -> bool:
    with suppress(Exception):  # closed, or in memory
        if isinstance(handle, socket.socket):
            return handle.fileno() >= 0 and handle.type != socket.SOCK_DGRAM
        # What a worker writes to a file stays in its copy of the buffer.
        return handle.fileno() > 2 or (handle.fileno() == 0 and handle.readable())
    return False


def _addresses(batch: object) -> set[int]:
    """Of its tensors, arrays and mutable containers."""
    addresses = {id(part) for part in parts_of(batch) if container_base(part) in (dict, list)}
    for _, leaf in leaves(batch):
        with suppress(Exception):
            if isinstance(leaf, torch.Tensor | np.ndarray):
                addresses.add(
                    leaf.data_ptr() if isinstance(leaf, torch.Tensor) else leaf.ctypes.data
                )
    return addresses - {0}
