"""What reads do besides giving samples. Runs in the child that profiles the dataset."""

import io
import itertools
import socket
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.synchronize import SemLock
from types import FunctionType
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, default_collate

from autotune.checks.worker_reads import SEED
from autotune.engine.seeding import can_seed_all
from autotune.engine.sending import bytes_of
from autotune.loaders import rng
from autotune.loaders.batches import (
    address_of,
    addresses_in,
    digest,
    exact_digest,
    identified_in,
    leaves,
    parts_of,
)
from autotune.loaders.describe import start_method
from autotune.loaders.index_plan import Entry, IndexPlan
from autotune.loaders.reachable import reachable
from autotune.loaders.torch_internals import is_plain_tensor, uncollated_reader
from autotune.platform.bytecode import ITEM
from autotune.process.messages import MessageFile
from autotune.state.probes import holder_of, outermost
from autotune.state.snapshot import SharedWrites
from autotune.state.walk import ReadWalk
from autotune.state.writes import WriteJudge

COLLATED = 8  # samples, to see whether the collate_fn writes to what the dataset holds
MOST_COMPARED = 64  # parts of a batch
_CAREFUL = frozenset({"getpid", "get_worker_info", "initial_seed"})  # code that knows of workers


@dataclass
class SideEffects:
    """Each list holds paths, such as `dataset.transform.size`."""

    lasting_writes: list[str] = field(default_factory=list)  # such as to a counter
    written: list[str] = field(default_factory=list)  # the harmless writes too
    inherited_handles: list[str] = field(default_factory=list)  # open files and connections
    used_attributes: list[str] = field(default_factory=list)  # the user's own, nearest first
    may_write_shared: list[str] = field(default_factory=list)  # in reads that were not tried
    repeated_draws: str = ""  # a generator that each worker would have in the same state
    may_draw: bool = False  # in a way that moves no generator which can be watched
    batches_are_views: bool = False  # of memory that outlives them, or that two parts share
    batches_are_swapped: bool = False  # in their byte order, which a worker's pickle would change
    batches_hold_originals: bool = False  # objects of the dataset's, which a copy does not equal


class SideEffectCheck:
    """Collects what the profile's reads do to the dataset's state."""

    def __init__(self, loader: DataLoader, plan: IndexPlan | None) -> None:
        self._loader = loader
        self._far: list[Entry] = []
        indices = plan.indices() if plan and plan.batched else ()
        self._some = list(itertools.islice(indices, COLLATED))
        if plan:
            far = [plan.entries[len(plan.entries) // 2], plan.entries[-1]]
            self._far = [list(entry)[-1:] if plan.batched else entry for entry in far]
        self.judge = WriteJudge(loader)
        self._shared = SharedWrites(loader)
        self._are_swapped = self._collate_writes = False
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
            self._are_views = bool(addresses_in(batches[0]) & addresses_in(batches[2]))
            self._are_views |= _overlap_only_here(batches[0])
            arrays = (leaf for _, leaf in leaves(batches[0]) if isinstance(leaf, np.ndarray))
            self._are_swapped = not all(array.dtype.isnative for array in arrays)
            first, other, again = (identified_in(batch) for batch in batches[:3])
            self._holds_originals = bool(first & again - other)

        if self._loader.collate_fn is not default_collate and self._some:
            with suppress(Exception):
                self._collate_writes = self._is_written_by_the_collate(read, messages)

    def _is_written_by_the_collate(self, read: Callable[[Any], Any], messages: MessageFile) -> bool:
        """As by padding in place. Reading the same batch again would not show that it lasts."""

        def kept_by_the_dataset(index: object) -> tuple[Any, list[object]]:
            [sample], [again] = read([index]), read([index])
            messages.expect("batch")
            known = addresses_in(again)
            return sample, [part for part in parts_of(sample) if address_of(part) in known]

        if not kept_by_the_dataset(self._some[0])[1]:
            return False
        samples, kept = zip(*map(kept_by_the_dataset, self._some), strict=True)
        before = exact_digest(kept)
        self._loader.collate_fn(list(samples))
        return exact_digest(kept) != before

    def outcome(
        self, is_a_cache: bool, repeats: bool, in_training: bool, keeps_draws: bool = False
    ) -> SideEffects:
        """Of a second read: whether it was much faster, whether it gave the same, and whether it
        did without a draw of the first."""
        judge, found = self.judge, SideEffects()
        lasting = [*judge.lasting(is_a_cache), *judge.used_by_the_script(in_training)]
        lasting += judge.filled_for_the_script()
        shared = self._shared.paths()
        if not repeats:  # the samples may depend on the order of reads
            lasting += [*shared, *judge.history]
        lasting += map(holder_of, judge.paths.difference(judge.scratch) if keeps_draws else ())
        lasting += ["the dataset's samples, in the collate_fn"] * self._collate_writes
        buffers = ["the buffer of an earlier batch"] if self._reuses_a_buffer else []
        found.lasting_writes, found.written = (
            outermost(lasting) or buffers,
            outermost([*judge.paths, *shared]),
        )
        found.inherited_handles, found.batches_are_views = self._inherited(), self._are_views
        found.batches_hold_originals = self._holds_originals
        found.batches_are_swapped = self._are_swapped
        walk = judge.last.walk
        found.may_draw = bool(walk.native_draws or walk.unseedable) or (
            walk.code.asks_for_a_workers_seed or judge.made_a_generator
        )
        found.repeated_draws = self._repeated_draws(in_training)
        if in_training:
            found.may_write_shared = [path for path in self._stored_to() if path not in shared]
        found.used_attributes = [
            path
            for path, value in judge.first.summaries(only_users=True).items()
            if "." in path and "[" not in path and path not in judge.paths
            if value is not FunctionType
        ]
        return found

    def _repeated_draws(self, in_training: bool) -> str:
        """During training, added workers seed whatever can be seeded."""
        walk = self.judge.last.walk
        if self.judge.made_a_generator and not walk.code.users_names & _CAREFUL:
            return "a generator that the first read makes"
        if in_training and not can_seed_all(walk.generators):
            return f"some of {len(walk.generators)} generators, too many to seed for each batch"
        is_seeded = in_training or self._loader.worker_init_fn
        return walk.unseedable or ("" if is_seeded else walk.native_draws)

    def _stored_to(self) -> list[str]:
        """Shared memory of a kind that the reading code has a statement to write to."""
        walk = ReadWalk(self._loader)
        shared = (probe for probe in walk.probes if probe.is_shared)
        return [
            probe.place.path
            for probe in shared
            if (ITEM if hasattr(type(probe.source), "__setitem__") else "value") in walk.code.stored
            if probe.place.is_users and probe.place.path not in walk.only_indexed
        ]

    def _inherited(self) -> list[str]:
        """Open before the first read, and still within reach. The few reads here prove nothing."""
        first, last = self.judge.first.walk, self.judge.last.walk
        is_careful = last.code.users_names & {*_CAREFUL, "pread", "preadv"}
        if self._loader.num_workers and start_method(self._loader) != "fork":
            return []  # its workers get a pickle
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


def _overlap_only_here(batch: object) -> bool:
    """Arrays, and tensors with storages of their own, come from a worker as separate copies."""
    owners: dict[int, tuple[object, np.ndarray]] = {}
    for _, leaf in itertools.islice(leaves(batch), MOST_COMPARED):
        if is_plain_tensor(leaf):
            storage = leaf.untyped_storage()  # type: ignore[attr-defined]
            owners[id(storage)] = storage, np.frombuffer(bytes_of(storage), np.uint8)
        elif type(leaf) is np.ndarray:
            owners[id(leaf)] = leaf, leaf
    pairs = itertools.combinations((memory for _, memory in owners.values()), 2)
    return any(np.may_share_memory(*pair) for pair in pairs)
