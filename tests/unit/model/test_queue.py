"""The queue model, against its invariants and against recorded epochs."""

import json
import statistics
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import TypeAdapter

from autotune.model.predictor import Predictor
from autotune.model.queue import Costs, epoch_seconds, startup_at
from autotune.schema.records import Limits, Settings, Trial, Workload
from kit import FIXTURES


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.lists(st.tuples(*[st.floats(0, 0.1)] * 2), min_size=1, max_size=9), st.floats(1e-4, 0.05))
def test_the_model_respects_the_step_the_cores_and_a_deeper_queue(reads, step):
    costs, three = Costs(tuple(reads), 0.0, step), Settings(8, 3, 1)
    shallow, deep = epoch_seconds(costs, [three, replace(three, prefetch_factor=8)], 60, cores=2)
    floor = 60 * max(step, statistics.fmean(cpu for cpu, _ in reads) / 2)
    assert floor * 0.999 <= deep <= shallow * 1.001


def test_start_up_is_hoped_to_shrink_with_fewer_workers_and_grows_as_it_was_seen_to():
    costs = Costs((), 0.0, 0.0, startups=((4, 2.0), (8, 3.0)), startup_per_worker=0.1)
    assert [startup_at(costs, workers) for workers in (1, 6, 12)] == [0.5, 2.5, 4.0]
    assert startup_at(replace(costs, startups=()), 12) == pytest.approx(1.2)


def test_the_model_predicts_recorded_epochs():
    """From one trial without workers and one with four. benchmarks/record.py made the file."""
    errors = []
    for job in json.loads((FIXTURES / "epochs.json").read_text()):
        trials = TypeAdapter(list[Trial]).validate_python(job["trials"])
        workload = TypeAdapter(Workload).validate_python(job["workload"])
        predictor = Predictor(trials, [], trials[0].settings, workload, Limits(job["cores"], 2**34))
        for knobs, seconds in job["epochs"]:
            [speed] = predictor.modelled([trials[0].settings.change(**knobs)])
            errors.append(abs(workload.samples / speed / seconds - 1))
    assert len(errors) >= 12 and statistics.median(errors) < 0.07 and max(errors) < 0.35


def test_a_periodic_step_needs_a_deeper_queue():
    even = Costs(((0.0, 0.016),), 0.016, 0.008)
    periodic = replace(even, step_pattern=(32.0, *[0.0] * 31))
    options = [Settings(8, 4, 2), Settings(8, 4, 16)]
    shallow, deep = epoch_seconds(periodic, options, 3200, cores=2)
    assert shallow > 1.25 * deep and deep == pytest.approx(3200 * 0.008, rel=0.03)
    assert epoch_seconds(even, options, 3200, cores=2) == pytest.approx([deep] * 2, rel=0.03)
