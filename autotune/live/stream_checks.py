"""Whether a worker count gives a stream's samples. Children read it between two epochs."""

import math
import multiprocessing
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import NamedTuple

from torch.utils.data import DataLoader

from autotune.checks.clearance import Clearance
from autotune.checks.preflight import Check, Preflight
from autotune.checks.worker_reads import SEED, WorkerReads
from autotune.live.tuner import LiveTuner
from autotune.live.watch import Diverged
from autotune.loaders.describe import length_of
from autotune.loaders.rebuild import stock_copy
from autotune.loaders.source import Source
from autotune.loaders.torch_internals import set_worker_context
from autotune.platform import system
from autotune.process.supervisor import Supervisor
from autotune.schema.records import Finding
from autotune.schema.units import plural

COUNTING_SECONDS = 5.0  # a stream that workers can read in this time is counted before they train


class Epoch(NamedTuple):
    """A whole one, as the loop got it."""

    batches: int
    samples: int | None  # None where batches do not show how many they hold
    waited: float


def check_reads(loader: DataLoader, tuner: LiveTuner) -> None:
    """Once. Raises `Diverged` if the loader must keep its settings."""
    with _preflight(loader, tuner) as preflight:
        check = preflight.profile_without_workers()
    tuner.checks.profile = preflight.profile
    tuner.checks.known_writes = tuple(preflight.profile.effects.written)
    _adopt(check, tuner)


def check_count(
    loader: DataLoader, tuner: LiveTuner, workers: int, own: Epoch | None, alone: list[WorkerReads]
) -> set[str]:
    """After this, the tuner's clearance knows about that count. `own` is with the user's. `alone`
    carries what one process has read from one count's check to the next. Returns the files and
    folders that the stream used."""
    given = tuner.given.num_workers
    with _preflight(loader, tuner) as preflight:
        preflight.profile, preflight.alone = tuner.checks.profile, alone
        check = preflight.check_workers(workers)
        alone[:] = preflight.alone
        reads = preflight.stream_reads
        if reads and not check.failure and max(1, workers) != max(1, given):
            expected = own.waited * max(1, given) / len(reads.workers or [0]) if own else math.inf
            if not reads.ended and expected < COUNTING_SECONDS:
                [reads] = preflight.read_stream(workers, 2 * COUNTING_SECONDS, [SEED]) or [reads]
            check.clearance.add(_judge_counts(loader, reads, workers, given, own))
    if check.failure and workers > 1:  # webdataset raises in a worker that gets no shard
        message = f"With {plural(workers, 'worker')} the stream failed: {check.failure.reason}"
        fewer = Clearance(max_workers=max(given, min(workers - 1, workers // 2 + 1)))
        fewer.findings.append(Finding("trial-failed", message))
        check.clearance.add(fewer)
        tuner.checks.clearance.add(check.clearance)
        return set()
    found, known = check.workload, tuner.workload
    tuner.note_workload(
        shards=found.shards or known.shards,
        worker_bytes=found.worker_bytes,
        worker_start_cpu=found.worker_start_cpu,
        fork_cpu=found.fork_cpu,
    )
    if found.shards:
        check.clearance.add(Clearance(max_workers=max(given, found.shards)))
    _adopt(check, tuner)
    return {path for one in (reads.workers.values() if reads else ()) for path in one.inputs}


def samples_repeat(loader: DataLoader, tuner: LiveTuner) -> bool:
    """Whether a sample has the same content in every pass, whichever worker makes it."""
    profile = tuner.checks.profile
    is_steady = bool(profile.digests) and profile.steady_parts == set(profile.digests[0])
    if loader.batch_size is None:  # other workers would batch them in other ways
        return False
    if is_steady and not (profile.draws or profile.effects.may_draw):
        return True
    with _preflight(loader, tuner) as preflight:  # it may only be shuffled
        passes = preflight.read_stream(loader.num_workers, COUNTING_SECONDS / 2, (SEED, 1))
    if not (passes and all(reads.ended for reads in passes)):
        return False
    first, second = (Counter(tuple(d.values()) for d in reads.digests) for reads in passes)
    return first == second


@contextmanager
def _preflight(loader: DataLoader, tuner: LiveTuner) -> Iterator[Preflight]:
    loader, budget = stock_copy(loader), tuner.policy.live_preflight_seconds
    if system.FORKS and not loader.num_workers:  # as added workers will be
        set_worker_context(loader, multiprocessing.get_context("fork"))
    with closing(Supervisor(tuner.limits, tuner.clock.now() + budget / 2, tuner.clock)) as children:
        yield Preflight(Source(loader, {}), children, budget)


def _adopt(check: Check, tuner: LiveTuner) -> None:
    if check.failure:
        raise Diverged(f"a check failed ({check.failure.reason})", check.clearance)
    tuner.checks.clearance.add(check.clearance)


def _judge_counts(
    loader: DataLoader, reads: WorkerReads, workers: int, given: int, own: Epoch | None
) -> Clearance:
    """Each worker ends with a partial batch. A loop that knows its length would drop the surplus,
    or step past the end of its schedule."""
    length = length_of(loader)
    if not reads.ended:
        if length is None:
            return Clearance()
        message = (
            "This stream has a length, and is too long to count its batches with other workers,"
            " each of which ends with a partial one. Give the loader workers yourself."
        )
        trusted = {0, 1} if given <= 1 else {given}
        return Clearance(findings=[Finding("unverified-data", message)], trusted=trusted)
    size, samples = loader.batch_size, len(reads.digests)
    batches = sum(math.ceil(len(one.digests) / (size or 1)) for one in reads.workers.values())
    if own and size and own.samples not in (None, samples):
        return other_count(workers, f"{samples:,} samples an epoch, not {own.samples:,}")
    if own and not size and own.samples is None and own.batches != batches:
        return other_count(workers, f"{batches:,} items an epoch, not {own.batches:,}")
    if length is not None and batches != (expected := own.batches if own else length):
        return other_count(workers, f"{batches:,} batches an epoch, not {expected:,}")
    return Clearance()


def other_count(workers: int, change: str) -> Clearance:
    message = (
        f"With {plural(workers, 'worker')} the stream gave {change}, so that count is not used."
        " Check how it splits its data."
    )
    return Clearance(findings=[Finding("changed-samples", message)], refused={workers})
