"""Timing a step, on a fake clock."""

import itertools

import pytest

from autotune.machine.device import Device
from autotune.step.calibration import calibrate
from kit import FakeTime


def cost_of(seconds):
    time = FakeTime()

    def run_step(batch):
        time.sleep(taken := next(seconds))
        return taken, taken / 2

    return calibrate(lambda: None, run_step, Device(), lambda value: value, 3.0, time.clock)


def test_the_warm_up_is_left_out():
    cost = cost_of(itertools.chain([30, 0.5, 0.1], itertools.repeat(0.01)))
    assert (cost.host, cost.cpu) == pytest.approx((0.01, 0.005))


def test_a_single_stall_is_left_out():
    assert cost_of(itertools.chain([0.01] * 9, [2], itertools.repeat(0.01))).host == pytest.approx(
        0.01
    )


def test_a_slow_call_that_recurs_has_its_share():
    cost = cost_of(itertools.cycle([0.25] + [0.001] * 31))
    assert cost.host == pytest.approx((0.25 + 0.031) / 32) and len(cost.pattern) == 32
