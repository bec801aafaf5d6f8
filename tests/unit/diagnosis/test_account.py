"""Where a batch's time goes, and what bounds the job."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from autotune.diagnosis import verdict
from autotune.diagnosis.account import account
from autotune.model.predictor import Predictor
from autotune.schema.records import Limits, Part, Settings, Timing, Trial, Workload
from autotune.search.decision import Ranking
from autotune.search.policy import SearchPolicy

seconds = st.floats(0, 1).map(lambda value: round(value, 6))
parts = st.builds(Part, st.just("f"), st.sampled_from(["read", "transform", "collate"]), seconds)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.tuples(*[seconds] * 5), st.lists(parts, max_size=5))
def test_the_parts_sum_to_what_was_measured(times, profile):
    cpu, blocked, sending, step, copy = times
    timing = Timing(1, 0, 1, 9, 1, 0, step, send_cpu=sending, reads=((cpu, blocked),))
    found = account([timing], profile, copy)
    assert sum(part.seconds for part in found) == pytest.approx(cpu + blocked + sending + step)
    assert min(part.seconds for part in found) >= 0


def test_waiting_is_told_from_computing_and_named():
    timing = Timing(1, 0, 1, 9, 1, 0, 0.5, reads=((0.4, 0.6),))
    profile = [Part("download", "read", 8), Part("Blur", "transform", 2)]
    found = {part.name: part.seconds for part in account([timing], profile, 0)}
    assert found == pytest.approx(
        {"waiting in download": 0.6, "download": 0.2, "Blur": 0.2, "step": 0.5}
    )


@pytest.mark.parametrize(("read", "others"), [(0.008, 0.0), (0.004, 1.0)])
def test_tiny_samples_on_full_cores_are_not_bound_by_transfer(read, others):
    """The loop waits 3 ms to receive a batch, but for a core: moving it takes a tenth of that."""
    three = Settings(4, 3, 2)
    moving = {"receive": 0.003, "receive_cpu": 3e-4, "send_cpu": 3e-4, "other_cores": others}
    timing = Timing(900, 0.01, 4, 99, 0.0044, 0.0034, 0.001, reads=((read, 0.0),), **moving)
    trials = [Trial(three, "confirm", 1, "real", timing)]
    predictor = Predictor(trials, [three], three, Workload(), Limits(2, 2**30))
    ranking = Ranking(predictor, SearchPolicy())
    assert verdict.judge(ranking, predictor.pooled(three), None).bound == "cores"


def test_a_function_that_only_waits_is_not_said_to_compute():
    timing = Timing(1, 0, 1, 9, 1, 0, 0.5, reads=((0.4, 0.6),))
    profile = [Part("sleep", "read", 6), Part("decode", "read", 4)]
    found = {part.name: part.seconds for part in account([timing], profile, 0)}
    assert found == pytest.approx({"waiting in sleep": 0.6, "sleep": 0, "decode": 0.4, "step": 0.5})


@pytest.mark.parametrize(("extra_threads", "bound"), [(0.1, "storage"), (1.5, "cores")])
def test_a_read_that_waits_for_its_own_threads_is_not_bound_by_storage(extra_threads, bound):
    alone, timing = Settings(4), Timing(40, 0.01, 4, 99, 0.1, 0.09, 0.01, reads=((0.01, 0.08),))
    predictor = Predictor(
        [Trial(alone, "confirm", 1, "real", timing)], [alone], alone, Workload(), Limits(2, 2**30)
    )
    ranking = Ranking(predictor, SearchPolicy())
    assert verdict.judge(ranking, predictor.pooled(alone), None, extra_threads).bound == bound
