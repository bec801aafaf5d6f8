"""What the checks conclude from reads, and which settings that leaves."""

import random

import pytest

from autotune.checks import crossing, same_stream
from autotune.checks.clearance import Clearance
from autotune.checks.dataset_profile import DatasetProfile
from autotune.checks.side_effects import SideEffects
from autotune.checks.worker_reads import OneWorkersReads, WorkerReads
from autotune.schema.records import Settings

COUNTS = range(6)


def with_workers(count):
    return Settings().change(num_workers=count)


def permitted(clearance, given):
    own = with_workers(given)
    return {count for count in COUNTS if clearance.permits(with_workers(count), own, own)}


@pytest.mark.parametrize("seed", range(50))
def test_another_check_never_permits_more(seed):
    draw = random.Random(seed)

    def clearance():
        trusted = draw.choice([None, set(draw.sample(COUNTS, 3))])
        return Clearance(draw.randint(1, 6), {draw.choice(COUNTS)}, trusted, draw.random() < 0.3)

    one, other, given = clearance(), clearance(), draw.choice(COUNTS)
    both = permitted(one, given) & permitted(other, given)
    one.add(other)
    assert permitted(one, given) == both


@pytest.mark.parametrize(
    ("effects", "given", "counts"),
    [
        (SideEffects(), 0, set(COUNTS)),
        (SideEffects(lasting_writes=["dataset.seen"]), 0, {0}),
        (SideEffects(lasting_writes=["dataset.seen"]), 2, set(COUNTS) - {0}),
        (SideEffects(inherited_handles=["dataset.file"]), 2, {0, 1, 2}),
        (SideEffects(batches_are_views=True), 0, {0}),
        (SideEffects(batches_are_views=True), 2, set(COUNTS) - {0}),
        (SideEffects(batches_are_swapped=True), 0, {0}),
        (SideEffects(batches_are_swapped=True), 2, set(COUNTS) - {0}),
        (SideEffects(repeated_draws="cv2.randu"), 0, {0}),
    ],
)
def test_side_effects_keep_reads_where_they_are(effects, given, counts):
    clearance = crossing.judge_profile(DatasetProfile(effects=effects), with_workers(given))
    assert permitted(clearance, given) == counts
    assert bool(clearance.findings) == (counts != set(COUNTS))


def stream(*parts):
    workers = [OneWorkersReads([{"": bytes([n])} for n in part]) for part in parts]
    return WorkerReads(dict(enumerate(workers)), True, False, 0, 0.0)


@pytest.mark.parametrize(
    ("parts", "codes", "counts"),
    [
        ((range(0, 40, 2), range(1, 40, 2)), [], set(COUNTS)),
        ((range(40), range(40)), ["duplicated-samples"], {0, 1}),
        ((range(18), range(20, 38)), ["changed-samples"], set(COUNTS) - {2}),
        ((range(20), range(20)), ["changed-samples"], set(COUNTS) - {2}),
    ],
    ids=["split", "repeated", "lost", "as many but others"],
)
def test_two_workers_must_give_a_streams_samples(parts, codes, counts):
    clearance = same_stream.judge_whole_stream([stream(range(40))] * 2, stream(*parts), 2)
    assert [finding.code for finding in clearance.findings] == codes
    assert permitted(clearance, 0) == counts
