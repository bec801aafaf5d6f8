"""The live tuner's decisions, on simulated trials and a fake clock."""

import pytest
from simulated import Host, SimulatedRunner
from torch.utils.data import DataLoader

from autotune.live.drift import DriftDetector
from autotune.live.tuner import LiveTuner
from autotune.schema.records import Settings, Timing
from autotune.search.policy import SearchPolicy
from kit import FakeTime

POLICY = SearchPolicy()


def started(host):
    time, runner = FakeTime(), SimulatedRunner(host, seed=0)
    tuner = LiveTuner(None, 2**32, POLICY, time.clock)
    tuner.start(DataLoader(range(1_280_000), 64, num_workers=1), runner.workload, None)

    def learn():
        tuner.learn(runner.run(tuner.wanted, POLICY.live, "live"))

    learn.runner = runner
    return tuner, learn, time


@pytest.mark.parametrize(("blocked", "workers"), [(0.01, {1}), (0.2, {4, 5, 6})])
def test_it_settles_on_as_many_workers_as_the_step_needs(blocked, workers):
    tuner, learn, _ = started(Host(cpu=0.001, blocked=blocked, step=0.05))
    while not tuner.settled:
        learn()
    assert tuner.wanted.num_workers in workers and len(tuner.trials) <= 4


def test_a_switch_must_repay_its_start_up():
    tuner, learn, time = started(Host(cpu=0.001, blocked=0.2, step=0.05))
    learn()
    assert tuner.repays_a_switch(100) and not tuner.repays_a_switch(0)
    time.sleep(60)
    assert tuner.repays_a_switch(0)


@pytest.mark.parametrize(
    ("wait", "step", "seconds", "lasting"),
    [(0.0, 0.1, 60, False), (0.1, 0.1, 3, False), (0.1, 0.1, 8, True), (0.0, 0.5, 60, False)],
    ids=["steady", "a short spell", "slower loading", "a slower step"],
)
def test_only_a_lasting_wait_for_data_is_a_drift(wait, step, seconds, lasting):
    settled = Timing(80, 0.01, 8, 20, period=0.1, wait=0.0, step=0.1)
    detector = DriftDetector(settled, Settings(8, 1, 2), 0, POLICY)
    for _ in range(round(seconds / (wait + step))):
        detector.add(wait, wait + step)
    assert detector.is_lasting == lasting


@pytest.mark.parametrize(("is_real", "workers"), [(True, {4, 5, 6}), (False, {1})])
def test_a_gain_is_confirmed_in_rounds_once_the_training_can_afford_them(is_real, workers):
    tuner, learn, _ = started(Host(cpu=0.001, blocked=0.2, step=0.05))
    while not tuner.settled:
        learn()
    tuner.start_round_if_due()
    assert not tuner.is_measuring and not tuner.reporter.report.run.recommended.confirmed

    if not is_real:  # the first trial had met a cold disk
        learn.runner.host = Host(cpu=0.001, blocked=0.01, step=0.05)
    tuner.time.loop_seconds = 3600
    while not tuner.reporter.report.settled:
        tuner.start_round_if_due()
        learn()
    run = tuner.reporter.report.run
    assert tuner.wanted == run.recommended.settings and tuner.wanted.num_workers in workers
    assert run.recommended.confirmed and bool(run.comparison) == is_real
