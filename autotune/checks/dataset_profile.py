"""Reading samples one by one, apart from the timed trials: what they cost and what they are.

Runs in a child, and changes that child's copy of the dataset.
"""

import functools
import inspect
import itertools
import math
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from statistics import median
from time import perf_counter

import psutil
import torch
from torch.utils.data import DataLoader, IterableDataset

from autotune.checks.epoch_changes import epoch_hook, other_change
from autotune.checks.side_effects import SideEffectCheck, SideEffects
from autotune.checks.worker_reads import SEED, digest_collated
from autotune.fast.calls.store import CallStore
from autotune.fast.library_stage import answered_from
from autotune.loaders import rng
from autotune.loaders.batches import Digest
from autotune.loaders.describe import reads_whole_batches
from autotune.loaders.index_plan import IndexPlan
from autotune.loaders.reachable import attributes_of, is_users, reachable
from autotune.loaders.torch_internals import uncollated_reader
from autotune.measure.memory_growth import measure_growth
from autotune.measure.read_profile import ReadProfile, profile_reads
from autotune.platform import system
from autotune.platform.procfs import run_queue_clock
from autotune.process import openmp
from autotune.process.failures import EmptyLoader
from autotune.process.forking import warning_at_fork
from autotune.process.messages import Importing, MessageFile, Note
from autotune.schema.records import Growth, Part
from autotune.state.snapshot import objection
from autotune.state.values import is_shared
from autotune.state.writes import Unloaded

COMPARED_SAMPLES = 12
SMALL_BATCH, BATCH_SHARE = 4, 0.7
CACHE_GAIN = 2  # a second read this many times faster was cached
CACHE_SECONDS = 2e-4  # if it also saved this much
GROWTH_READ_SECONDS = 0.25  # with slower samples, too few are read to see memory grow


@dataclass
class DatasetProfile:
    first_seconds: float = 0.0  # the very first read
    cold_seconds: float = 0.0  # a sample's first read
    warm_seconds: float | None = None  # its second
    stays_warm: bool = False  # after reading others too, and no cache shows a bound
    digests: list[Digest] = field(default_factory=list)  # of the plan's first samples
    steady_parts: set[str] = field(default_factory=set)  # those that a second read reproduces
    epoch_hook: str | None = None  # set_epoch, or another way in which the loop changes the data
    epoch_hook_matters: bool = False  # it changes samples, in memory that workers do not share
    reads: ReadProfile = field(default_factory=ReadProfile)
    growth: Growth = field(default_factory=Growth)
    indices_read: int = 0
    # Reads opened nothing, started no thread, and kept nothing but what `loaded_once` has.
    leaves_no_trace: bool = False
    loaded_once: Unloaded = field(default_factory=dict)  # which workers can inherit
    effects: SideEffects = field(default_factory=SideEffects)
    fork_warning: str = ""
    imported: tuple[str, ...] = ()  # the libraries' modules that the first reads brought in
    draws: bool = False  # random numbers
    rounds_by_threads: bool = False  # as a sum over a large tensor does: a worker has one thread

    @property
    def second_read_is_cached(self) -> bool:
        cold, warm = self.cold_seconds, self.warm_seconds
        return warm is not None and cold >= CACHE_GAIN * warm and cold - warm >= CACHE_SECONDS


def profile_dataset(
    messages: MessageFile,
    loader: DataLoader,
    plan: IndexPlan | None,
    slow: float,
    phase: float = 0.08,
    in_training: bool = False,
    store: CallStore | None = None,
) -> DatasetProfile:
    """Each phase lasts about `phase` seconds. Most are left out where a sample takes `slow`.
    `store` answers the calls of all reads but those that say what a read costs."""
    threads = openmp.threads_before_the_fork()
    torch.set_num_threads(1)
    reader, found = _Reader(messages, loader, plan), DatasetProfile()
    held = reachable(loader.dataset, loader.collate_fn, width=16)
    modules = (str(type(value).__module__) for value in held if "tokenizers" in sys.modules)
    found.fork_warning = warning_at_fork(any(name.startswith("tokenizers") for name in modules))
    with answered_from(store, loader):
        _look_for_effects(reader, found, slow, phase, in_training)
    hook, digests = epoch_hook(loader), found.digests
    found.epoch_hook = hook.__qualname__ if hook else other_change(loader)
    if found.warm_seconds is None:
        return found
    messages.send(Note(found))
    samples = reader.from_start(skip=len(digests) if plan else 0)
    whole = ReadProfile((Part("reading", "read", found.cold_seconds),))
    size = round(plan.indices_per_entry) if plan and reader.gains_by_batches(found) else 1
    chunks = reader.from_start(reader.furthest, size) if size > 1 else samples
    found.reads = profile_reads(loader, chunks, phase) or whole
    if plan and found.cold_seconds < GROWTH_READ_SECONDS:
        with answered_from(store, loader):
            # Not `samples`, which an error under the profile's stand-ins would have ended.
            unread = reader.from_start(skip=reader.furthest)
            found.growth = measure_growth(loader, plan, unread, phase / 2)
    found.indices_read = reader.furthest
    if in_training and threads > 1 and not found.draws:
        found.rounds_by_threads = True
        # This may take another thread, which a handle such as SQLite's refuses.
        with answered_from(store, loader), suppress(Exception):
            threaded, _ = openmp.with_threads(threads, lambda: reader.seeded(len(digests)))
            pairs = itertools.product(zip(digests, threaded, strict=False), found.steady_parts)
            found.rounds_by_threads = any(a.get(part) != b.get(part) for (a, b), part in pairs)
        torch.set_num_threads(1)
    if plan and found.warm_seconds < found.cold_seconds / 2 and not _bounds_a_cache(loader, plan):
        found.stays_warm = median(reader.seeded(len(digests))[1]) < found.cold_seconds / 2
    # Only a setter is called: another hook may rotate files.
    is_setter = hook and hook.__name__.startswith("set") and loader.persistent_workers
    if hook and is_setter and not _holds_shared_memory(hook.__self__):
        with suppress(Exception):
            hook(*[3][: len(inspect.signature(hook).parameters)])
            later, _ = reader.seeded(len(digests))
            changed = (
                a.get(p) != b.get(p)
                for a, b in zip(digests, later, strict=False)
                for p in found.steady_parts
            )
            found.epoch_hook_matters = any(changed)
    return found


def _look_for_effects(
    reader: "_Reader", found: DatasetProfile, slow: float, phase: float, in_training: bool
) -> None:
    """Fills `found` in, but for a second read where reads are too slow."""
    loader, plan, messages = reader.loader, reader.plan, reader.messages
    writes, handles = SideEffectCheck(loader, plan), _handles()
    modules, folders = set(sys.modules), list(sys.path)
    sys.meta_path.insert(0, listener := _TellingOfImports(messages))
    digests, seconds = reader.seeded(COMPARED_SAMPLES, slow, phase)
    sys.meta_path.remove(listener)
    prepares_them = sys.path != folders or "environ" in writes.judge.first.walk.code.users_names
    found.imported = () if prepares_them else _libraries_beyond(modules)
    if not digests:
        raise EmptyLoader
    found.digests, found.indices_read, found.draws = digests, len(digests), reader.has_drawn
    found.first_seconds, found.cold_seconds = seconds[0], median(seconds[1:] or seconds)
    if found.cold_seconds > slow:
        writes.judge.observe(lambda: None)
        found.effects = writes.outcome(is_a_cache=False, repeats=True, in_training=in_training)
        return

    again, first_states = list[Digest](), reader.states_after

    def read_again() -> None:
        again[:], seconds[:] = reader.seeded(len(digests))

    writes.judge.observe(read_again)
    found.warm_seconds = median(seconds[1:] or seconds or [found.cold_seconds])
    pairs = list(zip(digests, again, strict=False))
    # The very first read may draw to set something up, and a stream may give other samples.
    keeps_draws = bool(plan) and first_states[1:] != reader.states_after[1:]
    writes.read_elsewhere(messages)
    found.effects = writes.outcome(
        found.second_read_is_cached, digests == again, in_training, keeps_draws
    )
    if _handles() == handles:
        saved = found.warm_seconds * (plan.indices_per_entry if plan else 1)
        walk = writes.judge.last.walk
        can_be_inherited = not (walk.services or objection(walk, saved))
        found.loaded_once = writes.judge.loaded_once if can_be_inherited else {}
        found.leaves_no_trace = writes.judge.only_overwrites or bool(found.loaded_once)
    found.steady_parts = {p for p in digests[0] if all(a.get(p) == b.get(p) for a, b in pairs)}


class _TellingOfImports:
    def __init__(self, messages: MessageFile) -> None:
        self._messages = messages

    def find_spec(self, name: str, *where: object) -> None:
        self._messages.send(Importing(name))


def _libraries_beyond(known: set[str]) -> tuple[str, ...]:
    """None beside a module of the user's, which may have to come first."""
    new = {name: module for name, module in list(sys.modules.items()) if name not in known}
    with_files = tuple(name for name in new if attributes_of(new[name]).get("__file__"))
    return () if any(map(is_users, with_files)) else with_files


class _Reader:
    def __init__(self, messages: MessageFile, loader: DataLoader, plan: IndexPlan | None) -> None:
        self.messages, self.loader, self.plan = messages, loader, plan
        self.furthest, self.has_drawn = 0, False
        self.states_after: list[object] = []  # the generators', for each of the last seeded reads
        self._queued = run_queue_clock()  # its file must be open before handles are counted

    def _now(self) -> float:
        """A wait for a core would make one reading look cached beside another."""
        return perf_counter() - self._queued()

    def from_start(self, skip: int = 0, size: int = 1) -> Iterator[object]:
        """What the collate_fn would get, for batches of that size."""
        dataset, batched = self.loader.dataset, self.loader.batch_sampler is not None
        if self.plan is None:
            assert isinstance(dataset, IterableDataset)
            items: Iterator[object] = ([sample] if batched else sample for sample in dataset)
        else:
            read = uncollated_reader(dataset, batched)
            indices = itertools.islice(self.plan.indices(), skip, None)
            items = (
                read([i, *itertools.islice(indices, size - 1)] if batched else i) for i in indices
            )
        for count, item in enumerate(items, 1):
            self.furthest = max(self.furthest, skip + count * size)
            self.messages.expect("batch")
            yield item

    def gains_by_batches(self, found: DatasetProfile) -> bool:
        """Whether one read of several samples costs clearly less than a read of each."""
        if not reads_whole_batches(self.loader.dataset):
            return False
        began = perf_counter()
        next(self.from_start(size=SMALL_BATCH))
        return perf_counter() - began < BATCH_SHARE * SMALL_BATCH * (found.warm_seconds or 0.0)

    def seeded(
        self, count: int, slow: float = math.inf, phase: float = math.inf
    ) -> tuple[list[Digest], list[float]]:
        """The first samples, each read under the same seed, and how long each took."""
        digests: list[Digest] = []
        seconds: list[float] = []
        collate, self.states_after = self.loader.collate_fn, []
        owned = rng.owned_generators(self.loader.dataset, collate)
        generators = [*rng.global_generators(), *owned]
        rng.seed_globals(SEED, owned)
        seeded, began = list(map(rng.raw_state_of, generators)), self._now()
        for sample in itertools.islice(self.from_start(), count):
            seconds.append(max(1e-7, self._now() - began))
            digests.append(digest_collated(sample, collate))
            self.states_after.append(list(map(rng.raw_state_of, generators)))
            self.has_drawn |= self.states_after[-1] != seeded
            spent = sum(seconds[1:])
            if spent > slow or (len(digests) >= 4 and spent > phase):
                break
            rng.seed_globals(SEED, owned)
            seeded, began = list(map(rng.raw_state_of, generators)), self._now()
        return digests, seconds


def _handles() -> tuple[int, int]:
    return system.open_handles(), psutil.Process().num_threads()


def _bounds_a_cache(loader: DataLoader, plan: IndexPlan) -> bool:
    """Whether the dataset has an `lru_cache` with room for less than an epoch."""
    caches = (v for v in reachable(loader.dataset) if type(v) is functools._lru_cache_wrapper)
    return any((cache.cache_info().maxsize or math.inf) < (plan.samples or 0) for cache in caches)


def _holds_shared_memory(holder: object) -> bool:
    """Then workers see its changes."""
    return any(
        is_shared(value) or "multiprocessing" in str(type(value))
        for value in reachable(holder, depth=3)
    )
