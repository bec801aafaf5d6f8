from dataclasses import replace

import pytest

from autotune.live.program_time import Stretch
from autotune.live.stopwatch import KEPT_EPOCHS, Stopwatch, TimedEpoch, timed_by, with_steps_of
from autotune.schema.records import PooledResult, Settings, Timing, Trial

TWO = Settings(num_workers=2)
TRIAL = Timing(400, 0.1, samples_per_batch=40, batches=8, period=0.1, wait=0.05, step=0.05)
RESULT = PooledResult(TWO, 400, 0.1, 0.5, 0, 1)


def stopwatch_of(*epochs):
    stopwatch = Stopwatch()
    for number, (seconds, settings) in enumerate(epochs, 1):
        stopwatch.note(number, TimedEpoch(Stretch(seconds, seconds / 4, 10), 100, settings, 0))
    return stopwatch


def test_only_later_epochs_that_ran_whole_with_the_settings_count():
    stopwatch = stopwatch_of((10, TWO), (5, None), (1, TWO), (7, Settings()), (1, TWO), (4, TWO))
    timed = timed_by(stopwatch.later_epochs(TWO, 0), RESULT, TRIAL)
    assert (timed.samples_per_second, timed.waiting) == (100, 0.25)
    assert not stopwatch.later_epochs(TWO, 1) and stopwatch.samples_per_batch() == 10


def test_a_wait_in_which_the_device_works_is_no_waiting():
    epochs = stopwatch_of((1, TWO), (1, TWO)).later_epochs(TWO, 0)
    assert timed_by(epochs, RESULT, replace(TRIAL, device=0.08)).waiting == RESULT.waiting


def test_a_long_training_keeps_its_first_epoch_and_its_latest():
    stopwatch = stopwatch_of((10, TWO), *[(1, TWO)] * 100)
    assert stopwatch.first_speed(0) == pytest.approx(10)
    assert len(stopwatch.later_epochs(TWO, 0)) == KEPT_EPOCHS


def test_whole_epochs_give_the_step_unless_a_device_works_beside_it():
    epochs = stopwatch_of((9, TWO), (0.4, TWO)).later_epochs(TWO, 0)
    trial = Trial(TWO, "live", 1.0, "real", replace(TRIAL, step_cpu=0.05))
    timing = with_steps_of(epochs, trial).timing
    assert timing.step == timing.step_cpu == pytest.approx(0.03)
    on_a_device = replace(trial, timing=replace(TRIAL, device=0.08))
    assert with_steps_of(epochs, on_a_device) == on_a_device and with_steps_of([], trial) == trial


def test_whole_epochs_tell_the_wait_for_another_loader_from_the_step():
    epoch = TimedEpoch(Stretch(1.0, 0.1, 10), 100, TWO, 0, other_loaders=0.7)
    timing = with_steps_of([epoch], Trial(TWO, "live", 1.0, "real", TRIAL)).timing
    assert (timing.step, timing.other_loaders) == pytest.approx((0.02, 0.07))


@pytest.mark.parametrize(("settings", "seconds"), [(Settings(), 0.01), (TWO, 0.05)])
def test_with_no_workers_whole_epochs_say_what_loading_takes(settings, seconds):
    epoch = TimedEpoch(Stretch(1.0, 0.1, 10), 100, settings, 0)
    trial = Trial(settings, "live", 1.0, "real", replace(TRIAL, reads=((0.04, 0.01),)))
    [read] = with_steps_of([epoch], trial).timing.reads
    assert read == pytest.approx((0.8 * seconds, 0.2 * seconds))
