import pytest

from autotune.live.stopwatch import at_one_batch_size
from autotune.schema.records import Settings, Timing, Trial


def trial(samples_per_batch, period):
    timing = Timing(samples_per_batch / period, 0.0, samples_per_batch, 10, period, 0.0, period)
    return Trial(Settings(), "live", 1.0, "real", timing)


@pytest.mark.parametrize(("of_an_epoch", "size"), [(None, 22), (8, 8)])
def test_a_trial_is_not_the_faster_for_having_had_the_large_batches(of_an_epoch, size):
    probe = Trial(Settings(), "probe", 1.0, "none")
    *timed, last = at_one_batch_size([trial(40, 0.2), trial(4, 0.1), probe], of_an_epoch)
    assert [one.timing.samples_per_second for one in timed] == pytest.approx([5 * size, 10 * size])
    assert last == probe
