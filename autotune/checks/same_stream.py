"""Whether workers split a stream, or repeat or lose its samples. Judges reads; makes none."""

from collections import Counter
from itertools import combinations

from autotune.checks.clearance import Clearance
from autotune.checks.same_samples import repeated_augmentation, shared_generators
from autotune.checks.worker_reads import WorkerReads
from autotune.loaders.batches import Digest
from autotune.schema.records import Finding, Settings
from autotune.schema.units import plural

REPEATED = 0.5  # the overlap above which two workers count as giving the same samples
_SHARD = "Split it by torch.utils.data.get_worker_info() in __iter__"


def judge_stream_generators(reads: WorkerReads) -> Clearance:
    """Workers of a stream may draw alike on purpose, to split one shuffled order."""
    shared = next(shared_generators(reads, is_stream=True), None)
    outcome = " That is harmless for ordering, but not for augmentation."
    return repeated_augmentation(shared.kind, outcome) if shared else Clearance()


def _overlap_exceeds_chance(reads: WorkerReads) -> bool:
    """Workers that each shuffle the whole stream repeat each other, but never themselves."""
    streams = [[_whole(digest) for digest in t.digests] for t in reads.workers.values()]
    within = sum(len(stream) - len(set(stream)) for stream in streams)
    across = sum(len(set(stream)) for stream in streams) - len(set().union(*streams))
    return across > 4 * len(streams) * within + 3


def overlap(reads: WorkerReads) -> float | None:
    """The share of samples that two workers both gave. None where samples cannot be told apart."""
    shares = []
    streams = [[_whole(digest) for digest in t.digests] for t in reads.workers.values()]
    for first, second in combinations(streams[:8], 2):
        count = min(len(first), len(second))
        distinct = set(first[:count])
        if len(distinct) > 0.9 * count:
            shares.append(len(distinct & set(second)) / len(distinct))
        elif len(distinct) > 1 and count >= 16:  # few values, such as labels: go by their order
            shares.append(float(first[:count] == second[:count]))
    return max(shares, default=None if len(streams) > 1 else 0.0)


def judge_whole_stream(alone: list[WorkerReads], reads: WorkerReads, workers: int) -> Clearance:
    """`alone` are two whole epochs without a second worker, under different seeds."""
    (first, second), count = alone, len(reads.digests)
    expected = len(first.digests)
    slack = 0 if len(second.digests) == expected else 0.1 * expected + 3 * expected**0.5
    if count > expected + slack:
        message = (
            f"With {plural(workers, 'worker')} the stream gave {count:,} samples an epoch, not"
            f" {expected:,}: each worker repeats it. {_SHARD}, then tune again."
        )
        return Clearance(findings=[Finding("duplicated-samples", message)], max_workers=1)
    steady = [p for p in first.digests[0] if _tally(first, p) == _tally(second, p)]
    if count < expected - slack:
        change = f"{count:,} samples an epoch, not {expected:,}"
    elif any(_tally(first, part) != _tally(reads, part) for part in steady):
        change = "other samples than with one"
    else:
        return Clearance()
    message = (
        f"With {plural(workers, 'worker')} the stream gave {change}, so that count is not used."
        " Check how it splits its data; drop_last drops a partial batch in every worker."
    )
    return Clearance(findings=[Finding("changed-samples", message)], refused={workers})


def judge_stream_start(
    reads: WorkerReads, repeats_itself: bool, given: Settings, has_init: bool
) -> Clearance:
    """For a stream too long to finish. `repeats_itself`: it is the same under any seed."""
    shared = overlap(reads)
    if shared is not None and (
        repeats_itself if shared > REPEATED else _overlap_exceeds_chance(reads)
    ):
        message = (
            f"Two workers gave the same samples ({shared:.0%} of those compared): each repeats the"
            f" stream. {_SHARD}, then tune again."
        )
        return Clearance(findings=[Finding("duplicated-samples", message)], max_workers=1)
    splits = all(own.asked_worker_count for own in reads.workers.values())
    if len(reads.workers) == 1 or (splits and shared is not None and shared <= REPEATED):
        return Clearance()
    if shared is None:
        why = "its samples look alike"
    else:
        why = "workers with one seed gave the same samples" if splits or shared > REPEATED else ""
    return unverified_stream(why or "it never asks how many workers there are", given, has_init)


def judge_unfinished_stream(drop_last: bool, given: Settings) -> Clearance:
    """Only a whole epoch shows how many samples `drop_last` costs with each count."""
    if not drop_last:
        return Clearance()
    message = (
        "With drop_last, each worker of a stream drops a partial batch of its own, so the worker"
        " count can change the number of batches. It was not changed. Set drop_last=False; or, if"
        " the stream is endless or that is acceptable, pin num_workers in the space."
    )
    trusted = {0, 1} if given.num_workers <= 1 else {given.num_workers}
    return Clearance(findings=[Finding("changed-samples", message)], trusted=trusted)


def unverified_stream(why: str, given: Settings, doubt_one: bool) -> Clearance:
    """`doubt_one`: even a single worker may do harm, as by running a worker_init_fn."""
    message = (
        f"Cannot tell whether workers split this stream or repeat it: {why}. The worker count was"
        f" not raised. {_SHARD}; or, if you know that it is safe, pin num_workers in the space."
    )
    trusted = {0, 1} if given.num_workers <= 1 and not doubt_one else {given.num_workers}
    return Clearance(findings=[Finding("unverified-data", message)], trusted=trusted)


def same_start(first: WorkerReads, second: WorkerReads) -> bool:
    """Whether some part of the samples varies along the stream, but not with the seed."""
    count = min(len(first.digests), len(second.digests))
    for part in first.digests[0] if count else ():
        one, other = ([d.get(part) for d in h.digests[:count]] for h in (first, second))
        if one == other and (len(set(one)) > 1 or count == 1):
            return True
    return False


def _whole(digest: Digest) -> bytes:
    return b"".join(digest.values())


def _tally(reads: WorkerReads, part: str) -> Counter[bytes | None]:
    return Counter(digest.get(part) for digest in reads.digests)
