"""Does a worker count leave the data as it was? Judges what was read; reads nothing itself."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from itertools import combinations

from autotune.records import Finding, Settings
from autotune.trials.survey import Survey
from autotune.trials.witness import Digest, Hearing
from autotune.units import plural

RARE_AUGMENTATION = 0.15  # of samples: a few re-reads can miss an unseeded one this rare
_SHARD = "Split it by torch.utils.data.get_worker_info() in __iter__"


@dataclass
class Clearance:
    """The settings under which the data stays the same."""

    max_workers: float = float("inf")  # more are known to change it
    refused: set[int] = field(default_factory=set)  # so are these counts
    trusted: set[int] | None = None  # where that cannot be told, the only counts to use
    may_turn_on_persistence: bool = True
    findings: list[Finding] = field(default_factory=list)

    def add(self, other: Clearance) -> None:
        self.max_workers = min(self.max_workers, other.max_workers)
        self.refused |= other.refused
        if other.trusted is not None:
            self.trusted = other.trusted & (other.trusted if self.trusted is None else self.trusted)
        self.may_turn_on_persistence &= other.may_turn_on_persistence
        known = {finding.code for finding in self.findings}
        self.findings += [finding for finding in other.findings if finding.code not in known]

    def permits(self, settings: Settings, given: Settings, pinned: Settings) -> bool:
        """What the user has or has pinned is taken on trust, unless it is known to do harm."""
        workers = settings.num_workers
        if workers > self.max_workers or workers in self.refused:
            return False
        if self.trusted is not None and workers not in {*self.trusted, pinned.num_workers}:
            return False
        chosen = given.persistent_workers or pinned.persistent_workers
        return self.may_turn_on_persistence or chosen or not settings.persistent_workers


def _found(code: str, message: str, **limits: object) -> Clearance:
    return Clearance(findings=[Finding(code, message)], **limits)  # type: ignore[arg-type]


def judge_epoch_hook(survey: Survey, given: Settings) -> Clearance:
    clearance = Clearance(may_turn_on_persistence=survey.epoch_hook is None)
    if survey.epoch_hook_matters and given.persistent_workers:
        message = (
            f"Calling {survey.epoch_hook} changed the samples, but persistent workers keep the copy"
            " of the dataset that they started with, and never see the change. Set"
            " persistent_workers=False, or keep the epoch in a multiprocessing.Value."
        )
        clearance.findings.append(Finding("stale-workers", message))
    return clearance


def judge_handles(hearing: Hearing) -> Clearance:
    if not hearing.moved_a_file:
        return Clearance()
    return _fork_unsafe("Workers moved the position of a file that they share with each other")


def _fork_unsafe(evidence: str) -> Clearance:
    message = (
        f"{evidence}, so none are used. That happens when a file or connection is opened before the"
        " workers start, as in __init__: open it on the first read in each process instead. It also"
        " happens when reading or collating keeps state, which each worker would have its own of."
    )
    return _found("fork-unsafe", message, max_workers=0)


def judge_samples(
    survey: Survey, hearing: Hearing, asked: dict[int, list[int]], given: Settings
) -> Clearance:
    """`asked` says which of the survey's samples each worker read, in order."""
    clearance = judge_handles(hearing)
    pairs = [
        (survey.digests[number], digest)
        for worker, testimony in hearing.workers.items()
        for number, digest in list(zip(asked[worker], testimony.digests, strict=False))[1:]
        if number < len(survey.digests)
    ]
    readers = [survey.digests, *(testimony.digests[1:] for testimony in hearing.workers.values())]
    # A part that never varies within a reader, such as a worker's id, is not about the sample.
    parts = [p for p in survey.steady_parts if any(len({d.get(p) for d in r}) > 1 for r in readers)]
    wrong = sum(any(a.get(part) != b.get(part) for part in parts) for a, b in pairs)
    if wrong > RARE_AUGMENTATION * len(pairs):
        evidence = (
            f"With equal seeds, {wrong} of {len(pairs)} samples differed when workers read them"
        )
        clearance.add(_fork_unsafe(evidence))
    elif _ignore_their_indices(hearing, survey.steady_parts):
        clearance.add(_fork_unsafe("Workers that were asked for different samples gave the same"))
    elif not pairs or not survey.steady_parts:
        why = (
            "reading one that way is too slow, or fails"
            if not pairs
            else "no two reads of one agree"
        )
        message = f"Samples from workers were not compared with those read without them: {why}."
        clearance.add(_found("unverified-data", message))

    if kind := _shared_generator(hearing, is_stream=False):
        trusted = set(range(given.num_workers + 1))
        clearance.add(_repeated_augmentation(kind, " No workers were added.", trusted))
    return clearance


def _ignore_their_indices(hearing: Hearing, steady_parts: set[str]) -> bool:
    """Whether a part follows the number of reads so far, as with a cursor inside the dataset."""
    readers = [testimony.digests[1:] for testimony in hearing.workers.values()]
    if len(readers) < 2 or min(map(len, readers)) < 4:
        return False
    for part in readers[0][0].keys() - steady_parts:
        first, second = ([digest.get(part) for digest in reader] for reader in readers[:2])
        if first == second and len(set(first)) > 2:
            return True
    return False


def _shared_generator(hearing: Hearing, is_stream: bool) -> str | None:
    """The kind of one that is drawn from, and that all workers have in the same state."""
    by_worker = [list(zip(*t.draws, strict=True)) for _, t in sorted(hearing.workers.items())]
    for same in zip(*by_worker, strict=False) if len(by_worker) > 1 else ():
        first, *later = same[0]
        alike = len({draws[0] for draws in same}) == 1
        # A stream may shuffle its shards alike in all workers, once.
        counted = later if is_stream else [draw for draws in same for draw in draws]
        # The first worker reads one sample twice, from different states.
        seeded_by_sample = bool(later) and first.before != first.after == later[0].after
        if alike and any(d.before != d.after for d in counted) and not seeded_by_sample:
            return first.kind
    return None


def _repeated_augmentation(kind: str, outcome: str, trusted: set[int] | None) -> Clearance:
    message = (
        f"Loading draws from {kind}, and every worker starts with it in the same state,"
        f" so all repeat the same random numbers, every epoch.{outcome} Seed it in worker_init_fn"
        " from get_worker_info().seed, then tune again."
    )
    return _found("repeated-augmentation", message, trusted=trusted)


def judge_stream_generators(hearing: Hearing) -> Clearance:
    """Workers of a stream may draw alike on purpose, to split one shuffled order."""
    kind = _shared_generator(hearing, is_stream=True)
    outcome = " That is harmless for ordering, but not for augmentation."
    return _repeated_augmentation(kind, outcome, None) if kind else Clearance()


def _meet_too_often(hearing: Hearing) -> bool:
    """Workers that each shuffle the whole stream repeat each other, but never themselves."""
    streams = [[_whole(digest) for digest in t.digests] for t in hearing.workers.values()]
    within = sum(len(stream) - len(set(stream)) for stream in streams)
    across = sum(len(set(stream)) for stream in streams) - len(set().union(*streams))
    return across > 4 * len(streams) * within + 3


def overlap(hearing: Hearing) -> float | None:
    """The share of samples that two workers both gave. None where samples cannot be told apart."""
    shares = []
    streams = [[_whole(digest) for digest in t.digests] for t in hearing.workers.values()]
    for first, second in combinations(streams[:8], 2):
        count = min(len(first), len(second))
        distinct = set(first[:count])
        if len(distinct) > 0.9 * count:
            shares.append(len(distinct & set(second)) / len(distinct))
        elif len(distinct) > 1 and count >= 16:  # few values, such as labels: go by their order
            shares.append(float(first[:count] == second[:count]))
    return max(shares, default=None if len(streams) > 1 else 0.0)


def judge_whole_stream(alone: list[Hearing], hearing: Hearing, workers: int) -> Clearance:
    """`alone` are two whole epochs without a second worker, under different seeds."""
    (first, second), count = alone, len(hearing.digests)
    expected = len(first.digests)
    slack = 0 if len(second.digests) == expected else 0.1 * expected + 3 * expected**0.5
    if count > expected + slack:
        message = (
            f"With {plural(workers, 'worker')} the stream gave {count:,} samples an epoch, not"
            f" {expected:,}: each worker repeats it. {_SHARD}, then tune again."
        )
        return _found("duplicated-samples", message, max_workers=1)
    steady = [p for p in first.digests[0] if _tally(first, p) == _tally(second, p)]
    if count < expected - slack:
        change = f"{count:,} samples an epoch, not {expected:,}"
    elif any(_tally(first, part) != _tally(hearing, part) for part in steady):
        change = "other samples than with one"
    else:
        return Clearance()
    message = (
        f"With {plural(workers, 'worker')} the stream gave {change}, so that count is not used."
        " Check how it splits its data; drop_last drops a partial batch in every worker."
    )
    return _found("changed-samples", message, refused={workers})


def judge_stream_start(
    hearing: Hearing, repeats_itself: bool, given: Settings, has_init: bool
) -> Clearance:
    """For a stream too long to finish. `repeats_itself`: it is the same under any seed."""
    shared = overlap(hearing)
    if shared is not None and (repeats_itself if shared > 0.5 else _meet_too_often(hearing)):
        message = (
            f"Two workers gave the same samples ({shared:.0%} of those compared): each repeats the"
            f" stream. {_SHARD}, then tune again."
        )
        return _found("duplicated-samples", message, max_workers=1)
    splits = all(testimony.asked_worker_count for testimony in hearing.workers.values())
    if len(hearing.workers) == 1 or (splits and shared is not None and shared <= 0.5):
        return Clearance()
    if shared is None:
        why = "its samples look alike"
    else:
        why = "workers with one seed gave the same samples" if splits or shared > 0.5 else ""
    return unverified_stream(why or "it never asks how many workers there are", given, has_init)


def unverified_stream(why: str, given: Settings, doubt_one: bool) -> Clearance:
    """`doubt_one`: even a single worker may do harm, as by running a worker_init_fn."""
    message = (
        f"Cannot tell whether workers split this stream or repeat it: {why}. The worker count was"
        f" not raised. {_SHARD}; or, if you know that it is safe, pin num_workers in the space."
    )
    trusted = {0, 1} if given.num_workers <= 1 and not doubt_one else {given.num_workers}
    return _found("unverified-data", message, trusted=trusted)


def same_start(first: Hearing, second: Hearing) -> bool:
    """Whether some part of the samples varies along the stream, but not with the seed."""
    count = min(len(first.digests), len(second.digests))
    for part in first.digests[0] if count else ():
        one, other = ([d.get(part) for d in h.digests[:count]] for h in (first, second))
        if one == other and (len(set(one)) > 1 or count == 1):
            return True
    return False


def _whole(digest: Digest) -> bytes:
    return b"".join(digest.values())


def _tally(hearing: Hearing, part: str) -> Counter[bytes | None]:
    return Counter(digest.get(part) for digest in hearing.digests)
