"""Host time and device time of a live loop, on a fake clock."""

import pytest

from autotune.live.device_probe import DeviceProbe
from autotune.machine.device import Device
from autotune.schema.records import Timing
from kit import FakeTime


class Queue(Device):
    asynchronous = True

    def __init__(self, time, backlog):
        self.time, self.free_at = time, time.seconds + backlog

    def synchronize_stream(self):
        self.time.seconds = max(self.time.seconds, self.free_at)


def probed(period, backlog, host, queued, steps=3):
    time = FakeTime()
    device = Queue(time, backlog)
    probe = DeviceProbe(device, time.clock)
    for _ in range(steps):
        assert not probe.is_done
        probe.begin_step()
        time.sleep(host)
        device.free_at = time.seconds + queued
        probe.end_step()
    timing = probe.applied_to(Timing(8 / period, 0.0, 8, 20, period, 0.0, step=period))
    return timing.samples_per_second, timing.step, timing.device


def test_a_step_that_waits_for_the_one_before_is_mostly_the_devices():
    assert probed(0.04, 0.03, host=0.01, queued=0.03) == pytest.approx((200, 0.01, 0.04))
    assert probed(0.04, 0.03, 0, 0, steps=0) == pytest.approx((200, 0.01, 0.03))


def test_a_step_that_waits_for_its_own_work_overlaps_with_nothing():
    assert probed(0.04, 0.0, host=0.04, queued=0.0) == pytest.approx((200, 0.04, 0.0))


def test_a_loop_that_ran_ahead_is_only_as_fast_as_the_device():
    assert probed(0.01, 0.6, host=0.01, queued=0.03) == pytest.approx((200, 0.01, 0.04))
