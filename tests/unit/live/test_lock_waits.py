import pytest

from autotune.live.checks import LiveChecks
from autotune.schema.records import Settings, Timing, Trial
from kit import FakeTime


def trial(cpu, blocked, other_cores=0.0):
    timing = Timing(
        80, 0.01, 8, 20, 0.1, 0.1, 0.0, reads=((cpu, blocked),), other_cores=other_cores
    )
    return Trial(Settings(num_workers=16), "live", 2.0, timing=timing)


@pytest.mark.parametrize(
    ("cpu", "other_cores", "blocked"), [(0.2, 0, 0.002), (0.01, 0, 0.5), (0.01, 2, 0.5)]
)
def test_only_a_job_that_fills_its_cores_is_not_waiting_for_storage(cpu, other_cores, blocked):
    checks = LiveChecks(1.0, FakeTime().clock)
    checks.probe = trial(cpu, 0.001)
    kept = checks.without_lock_waits(trial(cpu, 0.5, other_cores), cores=2)
    assert kept.timing.reads == ((cpu, blocked),)
