"""From a loop's timestamps to its speed, on a fake clock."""

import itertools

import pytest
import torch
from torch.utils.data import DataLoader

from autotune.loaders.batches import size_of
from autotune.measure.estimate import Observation, estimate, is_long_enough
from autotune.measure.meter import BatchTimes, Meter
from autotune.measure.read_log import Read
from autotune.measure.trial_loop import Consumer, TrialLoop
from autotune.schema.records import Effort, Settings, Workload
from autotune.search.policy import SearchPolicy
from kit import FakeTime


@pytest.mark.parametrize("length", [6, 100], ids=["whole epochs", "part of one"])
def test_a_trials_own_work_is_not_counted_but_freeing_a_batch_is(length, tmp_path):
    time = FakeTime()

    class Heavy(list):
        def __del__(self):
            time.sleep(0.01)

    loader = DataLoader(range(length), 1, collate_fn=Heavy)
    consumer = Consumer(on_progress=lambda _: time.sleep(0.05))
    effort = Effort(min_seconds=0.8, max_seconds=0.8, precision=0.0)
    trial = TrialLoop(
        lambda: (loader, None),
        Settings(1),
        Workload(length),
        effort,
        consumer,
        tmp_path,
        time.clock,
    )
    timing, _ = trial.run()
    assert 1 / timing.samples_per_second == pytest.approx(0.01)
    assert timing.step == pytest.approx(0.01)


def test_a_full_queue_is_not_mistaken_for_speed():
    """Four workers take a second a batch, and the first 16 batches were waiting."""
    meter = Meter(FakeTime().clock)
    meter.marks = [BatchTimes(i * 0.01, i * 0.01, i * 0.01 + 0.01, 0, 0) for i in range(16)]
    reads = [Read(i % 4, i // 4 - 5, i // 4 - 4, 0, 1, 0) for i in range(16)]
    settings = Settings(8, num_workers=4, prefetch_factor=4)
    timing = estimate(Observation(settings, Workload(stream=True), [meter], 2, reads, 8))
    assert timing.samples_per_second == pytest.approx(32)


@pytest.mark.parametrize("batch", [["a"] * 4, {"text": ["a"] * 4, "label": torch.zeros(4)}])
def test_a_ready_batch_of_strings_counts_each(batch):
    assert size_of(batch).samples == 4


@pytest.mark.parametrize(
    ("periods", "enough"),
    [
        ([0.05] * 4, False),  # too short
        ([0.05] * 8, True),
        ([0.5] * 4, False),  # too few batches
        ([0.1] * 7 + [1.0], False),  # uneven: watched for longer
        (([0.1] * 7 + [1.0]) * 4, True),
    ],
)
def test_when_a_live_trial_has_seen_enough(periods, enough):
    ends = [0.0, *itertools.accumulate(periods)]
    window = [BatchTimes(start, start, end, 0, 0) for start, end in itertools.pairwise(ends)]
    assert is_long_enough(window, 1, SearchPolicy().live) == enough


def timed(step_seconds, tmp_path):
    """A trial of a loader that costs nothing, with a step that takes `step_seconds(call)`."""
    time, calls = FakeTime(), itertools.count()
    consumer = Consumer(lambda batch: time.sleep(step_seconds(next(calls))))
    loader, effort = DataLoader(range(10**6), 1, collate_fn=len), SearchPolicy().careful
    loop = TrialLoop(
        lambda: (loader, None), Settings(1), Workload(), effort, consumer, tmp_path, time.clock
    )
    return loop.run()[0]


@pytest.mark.parametrize("every", [4, 32, 50])
@pytest.mark.parametrize("phase", [0, 1, 3])
def test_a_trial_covers_whole_periods_of_the_step(every, phase, tmp_path):
    timing = timed(lambda call: 0.25 if call % every == phase else 0.005, tmp_path)
    assert timing.period == pytest.approx((0.25 + (every - 1) * 0.005) / every)
    assert len(timing.step_pattern) == every


@pytest.mark.parametrize("when", [0, 2, 40])
def test_a_cost_that_is_paid_once_is_left_out(when, tmp_path):
    timing = timed(lambda call: 1.0 if call == when else 0.005, tmp_path)
    assert timing.period == pytest.approx(0.005) and not timing.step_pattern


@pytest.mark.parametrize(("batches", "speed"), [(16, 160), (64, 800)])
def test_a_short_trial_is_no_faster_than_its_cores_can_read(batches, speed):
    meter = Meter(FakeTime().clock)
    meter.marks = [BatchTimes(i * 0.01, i * 0.01, i * 0.01 + 0.01, 0, 0) for i in range(batches)]
    read = Read(0, 0.0, 0.04, 0, 0, 0)._replace(cpu=0.1)
    reads = [read._replace(worker=i % 4) for i in range(batches)]
    settings = Settings(8, num_workers=4, prefetch_factor=2)
    seen = Observation(settings, Workload(stream=True), [meter], 2, reads, 8, cores=2)
    assert estimate(seen).samples_per_second == pytest.approx(speed)
