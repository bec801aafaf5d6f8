import pytest

from autotune.model.predictor import Predictor
from autotune.schema.records import Limits, Settings, Shortcuts, Timing, Trial, Workload

GIVEN = Settings(batch_size=10)
CACHED = GIVEN.change(sample_cache=True)


def predictor(room, blocked=0.0):
    """A sample takes 10 ms of CPU time and 1 MB, and a step 10 ms."""
    found = Shortcuts(
        0.01,
        blocked,
        1000,
        "whole",
        hit_cpu=1e-4,
        fill_cpu=0.011,
        sample_bytes=10**6,
        room=room,
        threads=10,
    )
    period = 0.11 + 10 * blocked
    timing = Timing(
        10 / period, 0.01, 10, 20, period, period - 0.01, 0.01, reads=((0.1, 10 * blocked),)
    )
    trials = [Trial(GIVEN, "probe", 1, timing=timing)]
    return Predictor(trials, [], GIVEN, Workload(1000, 100, shortcuts=found), Limits(2, 2**32))


def test_a_cache_saves_the_share_of_the_reads_that_it_holds():
    speeds = [predictor(room).modelled([CACHED])[0] for room in (2 * 10**9, 5 * 10**8)]
    assert speeds == pytest.approx([10 / 0.011, 10 / 0.0605], rel=0.01)


def test_workers_are_worth_something_for_the_first_epoch():
    known = predictor(2 * 10**9)
    assert known.after_filling(CACHED) < known.after_filling(CACHED.change(num_workers=2)) < 1
    assert known.after_filling(GIVEN) == 1


def test_threads_overlap_only_the_waits():
    speed = predictor(0, blocked=0.05).modelled([GIVEN.change(read_threads=10)])[0]
    assert speed == pytest.approx(10 / 0.16, rel=0.01)


def test_the_cache_counts_as_memory():
    forecast = predictor(5 * 10**8).forecast
    assert forecast.host_bytes(CACHED) - forecast.host_bytes(GIVEN) == 5 * 10**8
