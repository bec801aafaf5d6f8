"""Whether workers give the samples that one process gives. Judges reads; makes none."""

import math
import os
from collections.abc import Iterator

from autotune.checks.clearance import Clearance
from autotune.checks.crossing import OVERRIDE, needs_workers
from autotune.checks.dataset_profile import DatasetProfile
from autotune.checks.worker_reads import Draw, WorkerReads
from autotune.platform import system
from autotune.schema.records import Finding, Settings

_BINDERS = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")
RARE_AUGMENTATION = 0.15  # of samples: a few re-reads can miss an unseeded one this rare


def judge_epoch_hook(profile: DatasetProfile, given: Settings) -> Clearance:
    clearance = Clearance(may_turn_on_persistence=profile.epoch_hook is None)
    if profile.epoch_hook_matters and given.persistent_workers:
        message = (
            f"Calling {profile.epoch_hook} changed the samples, but persistent workers keep the"
            " copy of the dataset that they started with, and never see the change. Set"
            " persistent_workers=False, or keep the epoch in a multiprocessing.Value."
        )
        clearance.findings.append(Finding("stale-workers", message))
    return clearance


def judge_workers(reads: WorkerReads, given: Settings) -> Clearance:
    """What they inherited: files, and the cores that they may use."""
    clearance = Clearance()
    if reads.moved_a_file:
        clearance = _fork_unsafe("Workers moved the position of a file that they share", given)
    cores = frozenset().union(*(own.cores for own in reads.workers.values()))
    binders = [name for name in _BINDERS if os.environ.get(name, "false").lower() != "false"]
    if len(cores) == 1 < len(reads.workers) and (binders or len(system.allowed_cores()) > 1):
        cause = f"{binders[0]} binds it" if binders else "an OpenMP library or worker_init_fn does"
        message = (
            f"All workers may run on core {min(cores)} alone, so more of them add no CPU time:"
            f" {cause}. Unset {binders[0] if binders else 'KMP_AFFINITY'}, or call"
            " os.sched_setaffinity with the job's cores in worker_init_fn."
        )
        clearance.findings.append(Finding("worker-affinity", message))
    return clearance


def _fork_unsafe(evidence: str, given: Settings) -> Clearance:
    whose = " The workers that you have do this too." if given.num_workers > 1 else ""
    message = (
        f"{evidence}.{whose} That happens when a file or connection is opened before the"
        " workers start, as in __init__: open it on the first read in each process instead. It also"
        " happens when reading or collating keeps state, which each worker would have its own of."
        " To use workers anyway, give the loader some and do not tune it."
    )
    return Clearance(findings=[Finding("fork-unsafe", message)], max_workers=0)


def judge_samples(
    profile: DatasetProfile,
    reads: WorkerReads,
    asked: dict[int, list[int]],
    given: Settings,
    has_init: bool,
    in_training: bool,
) -> Clearance:
    """`asked` says which of the profile's samples each worker read, in order."""
    clearance = judge_workers(reads, given)
    pairs = [
        (profile.digests[number], digest)
        for worker, own in reads.workers.items()
        for number, digest in list(zip(asked[worker], own.digests, strict=False))[1:]
        if number < len(profile.digests)
    ]
    readers = [
        profile.digests,
        *(own.digests[1:] for own in reads.workers.values()),
    ]
    # A part that never varies within a reader, such as a worker's id, is not about the sample.
    parts = [
        p for p in profile.steady_parts if any(len({d.get(p) for d in r}) > 1 for r in readers)
    ]
    wrong = sum(any(a.get(part) != b.get(part) for part in parts) for a, b in pairs)
    unlike = sum(any(a.get(p) != b.get(p) for p in profile.steady_parts) for a, b in pairs)
    is_set_up = (unlike if has_init else wrong) > RARE_AUGMENTATION * len(pairs)
    if given.num_workers and is_set_up and _agree(reads, asked, parts):
        clearance.add(needs_workers("The dataset gives other samples outside a worker"))
    elif wrong > RARE_AUGMENTATION * len(pairs):
        evidence = (
            f"With equal seeds, {wrong} of {len(pairs)} samples differed when workers read them"
        )
        clearance.add(_fork_unsafe(evidence, given))
    if _ignore_their_indices(reads, profile.steady_parts):
        evidence = "Workers that were asked for different samples gave the same"
        clearance.add(_fork_unsafe(evidence, given))
    elif not pairs or not profile.steady_parts:
        why = (
            "reading one that way is too slow, or fails"
            if not pairs
            else "no two reads of one agree"
        )
        message = f"Samples from workers were not compared with those read without them: {why}."
        clearance.add(Clearance(findings=[Finding("unverified-data", message)]))

    clearance.add(_judge_generators(reads, given, in_training))
    return clearance


def _judge_generators(reads: WorkerReads, given: Settings, in_training: bool) -> Clearance:
    shared = list(shared_generators(reads, is_stream=False))
    if unseeded := [one for one in shared if not (in_training and one.follows_the_batch)]:
        return repeated_augmentation(unseeded[0].kind, " No workers were added.", given.num_workers)
    if not shared:
        return Clearance()
    message = (
        f"Loading draws from {shared[0].kind}, which every worker of a stock loader starts with in"
        " the same state, so that all repeat the same random numbers. Tuning during training seeds"
        " it for each batch, unless it is exact. For workers of your own, seed it in worker_init_fn"
        " from get_worker_info().seed."
    )
    return Clearance(findings=[Finding("shared-generator", message)])


def _agree(reads: WorkerReads, asked: dict[int, list[int]], parts: list[str]) -> bool:
    """Whether all workers gave the same for each sample."""
    given: dict[int, set[tuple[bytes | None, ...]]] = {}
    for worker, own in reads.workers.items():
        for number, digest in list(zip(asked[worker], own.digests, strict=False))[1:]:
            given.setdefault(number, set()).add(tuple(map(digest.get, parts)))
    return sum(len(seen) > 1 for seen in given.values()) <= RARE_AUGMENTATION * len(given)


def _ignore_their_indices(reads: WorkerReads, steady_parts: set[str]) -> bool:
    """Whether a part follows the number of reads so far, as with a cursor inside the dataset."""
    readers = [own.digests[1:] for own in reads.workers.values()]
    if len(readers) < 2 or min(map(len, readers)) < 4:
        return False
    for part in readers[0][0].keys() - steady_parts:
        first, second = ([digest.get(part) for digest in reader] for reader in readers[:2])
        if first == second and len(set(first)) > 2:
            return True
    return False


def shared_generators(reads: WorkerReads, is_stream: bool) -> Iterator[Draw]:
    """Those that are drawn from, and that all workers have in the same state."""
    by_worker = [list(zip(*t.draws, strict=True)) for _, t in sorted(reads.workers.items())]
    for same in zip(*by_worker, strict=False) if len(by_worker) > 1 else ():
        first, *later = same[0]
        alike = len({draws[0] for draws in same}) == 1
        # A stream may shuffle its shards alike in all workers, once.
        counted = later if is_stream else [draw for draws in same for draw in draws]
        # The first worker reads one sample twice, from different states.
        seeded_by_sample = bool(later) and first.before != first.after == later[0].after
        if alike and any(d.before != d.after for d in counted) and not seeded_by_sample:
            yield first


def repeated_augmentation(kind: str, outcome: str, most: float = math.inf) -> Clearance:
    message = (
        f"Loading draws from {kind}, and every worker starts with it in the same state,"
        f" so all repeat the same random numbers, every epoch.{outcome} Seed it in worker_init_fn"
        f" from get_worker_info().seed, then tune again. {'' if most else OVERRIDE}"
    )
    finding = Finding("repeated-augmentation", message.strip())
    return Clearance(findings=[finding], most_by_draws=most)
