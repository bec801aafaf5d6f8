"""Plans from made-up runs, whose right answers follow from their costs."""

from dataclasses import replace

import pytest
from pytest import approx

from autotune import TuneError
from autotune.model.queue import Costs
from autotune.planning.plan import make_plan
from autotune.planning.scenario import Scenario, costs_under
from autotune.schema.records import Failure, Limits, Trial, Workload
from autotune.schema.units import GIB, MIB
from runs import BATCH, made_up_run, with_timings

DECODING = made_up_run(cpu=0.1)  # ten cores feed its step


def said(plan, code):
    return " ".join(one.message for one in plan.cautions if one.code == code)


def test_the_fewest_cores_are_those_that_the_reads_need():
    plan = make_plan(DECODING)
    assert plan.planned == plan.enough and plan.request.cores in (10, 11)
    assert plan.planned.samples_per_second == approx(BATCH / 0.01, rel=0.06)
    assert plan.planned.settings.num_workers >= 10
    assert "at most 2 did" in said(plan, "beyond-measured")
    speeds = [one.samples_per_second for one in plan.curve]
    assert speeds[0] == approx(BATCH / 0.1, rel=0.1) and speeds[-1] == approx(3200, rel=0.03)


def test_a_plan_for_the_runs_own_machine_gives_what_it_measured():
    best = DECODING.recommended
    slower = replace(DECODING, recommended=replace(best, samples_per_second=400))
    assert make_plan(replace(slower, tuned=()), cores=2).planned.samples_per_second == approx(400)
    plan = make_plan(slower)
    assert "of the speed that the model gives" in said(plan, "rough-forecast")
    assert plan.enough.waiting < 0.06  # the loss was in the loading, so enough cores make it up


def test_waiting_needs_workers_and_no_cores():
    plan = make_plan(made_up_run(cpu=0.002, blocked=0.2, step=0.1), step_seconds=0.02)
    assert plan.planned.samples_per_second == approx(BATCH / 0.02, rel=0.04)
    assert 10 <= plan.planned.settings.num_workers <= 12 and plan.enough.scenario.cores == 1
    assert "wait on storage" in said(plan, "beyond-measured")


def test_ranks_share_the_cores():
    one, four = (make_plan(DECODING, cores=8, ranks=ranks) for ranks in (1, 4))
    assert four.planned.samples_per_second == approx(one.planned.samples_per_second / 4, rel=0.05)
    assert four.enough.scenario.cores == 4 * one.enough.scenario.cores
    assert (four.config.tuned_for.cores, four.config.tuned_for.ranks) == (2, 4)
    crowded = make_plan(DECODING, ranks=8).planned
    assert crowded.samples_per_second == approx(BATCH / 0.4, rel=0.1)


def test_ranks_share_a_storage_that_was_seen_to_saturate():
    run = made_up_run(blocked=0.1, step=0.001, workers=(0, 2, 8, 16, 4), readers=4)
    for ranks in (2, 8):
        speed = make_plan(run, cores=16, ranks=ranks).planned.samples_per_second
        assert ranks * speed == approx(4 * BATCH / 0.1, rel=0.15)


def test_a_step_on_the_cpu_slows_down_on_fewer_cores():
    plan = make_plan(made_up_run(cpu=0.001, step=0.1, step_cpu=0.4, cores=8), cores=1)
    assert plan.planned.samples_per_second == approx(BATCH / 0.4, rel=0.05)
    assert "computes on the CPU" in said(plan, "beyond-measured")


@pytest.mark.parametrize(("seconds", "host"), [(0.01, 0.004), (0.002, 0.002)])
def test_a_faster_device_leaves_the_hosts_work(seconds, host):
    costs = Costs(((0.1, 0.0),), 0.1, step=0.004, step_cpu=0.004, device=0.04)
    faster = costs_under(Scenario(2, 1, seconds), costs, DECODING)
    assert (faster.device, faster.step, faster.step_cpu) == approx((seconds, host, host))


@pytest.mark.parametrize(
    ("run", "why"),
    [
        (made_up_run(blocked=0.1, codes=["fork-unsafe"]), "fork-unsafe"),
        (made_up_run(blocked=0.1, workload=Workload(stream=True)), "a stream's samples"),
        (made_up_run(blocked=0.1, tuned=("prefetch_factor",)), "did not search"),
    ],
)
def test_no_workers_are_added_that_the_checks_did_not_clear(run, why):
    plan = make_plan(run, cores=32)
    assert plan.planned.settings.num_workers == 2 and why in said(plan, "workers-held")


def test_a_plan_stays_below_a_worker_count_that_failed():
    failed = Trial(DECODING.given.change(num_workers=6), "search", 1, failure=Failure("error", ""))
    plan = make_plan(replace(DECODING, trials=(*DECODING.trials, failed)))
    assert plan.planned.settings.num_workers == 5 and "6 workers" in said(plan, "workers-held")


def test_a_loader_that_needs_workers_keeps_one():
    run = made_up_run(cpu=1e-4, step=1.0)
    assert make_plan(run).planned.settings.num_workers == 0
    needy = made_up_run(cpu=1e-4, step=1.0, codes=["needs-workers"])
    assert make_plan(needy).planned.settings.num_workers == 1


def test_only_trials_that_read_as_the_recommendation_count():
    cached = [
        replace(trial, settings=trial.settings.change(sample_cache=True))
        for trial in made_up_run(cpu=0.02).trials
    ]
    best = replace(made_up_run(cpu=0.02).recommended, settings=cached[-1].settings)
    tuned = (*DECODING.tuned, "sample_cache")
    run = replace(DECODING, trials=(*DECODING.trials, *cached), recommended=best, tuned=tuned)
    plan = make_plan(run)
    assert plan.request.cores in (2, 3) and plan.config.sample_cache


def test_the_runs_own_node_keeps_its_memory_limit():
    run = made_up_run(blocked=0.2, limits=Limits(2, 200 * MIB))
    assert make_plan(run, step_seconds=0.01).planned.host_memory_bytes <= 200 * MIB
    assert make_plan(run, cores=4).planned.host_memory_bytes > 200 * MIB
    assert "lightest" in said(make_plan(run, ranks=64), "memory-limit")


def test_the_request_covers_every_rank():
    plan = make_plan(DECODING, cores=16, ranks=4, base_memory=GIB)
    planned, request = plan.planned, plan.request
    assert 1 < request.memory_bytes / (4 * (GIB + planned.host_memory_bytes)) < 1.25
    assert request.shared_memory_bytes > 4 * planned.shared_memory_bytes > 0


def test_a_run_says_what_it_lacks():
    with pytest.raises(TuneError, match="lacks the times of single reads"):
        make_plan(with_timings(DECODING, reads=()))
    stepless = replace(made_up_run(cpu=0.1, step=1e-6), step="none")
    with pytest.raises(TuneError, match="lacks a step"):
        make_plan(stepless)
    assert make_plan(stepless, cores=4).planned.waiting is None
    speed = make_plan(stepless, step_seconds=0.2).planned.samples_per_second
    assert speed == approx(BATCH / 0.2, rel=0.03)


def test_workers_that_never_ran_are_not_taken_to_be_free():
    light = made_up_run(cpu=2e-4, step=3e-4, workers=(0,), cores=1, batch_bytes=1000)
    assert make_plan(light, cores=8).planned.settings.num_workers == 0
    heavy = make_plan(made_up_run(cpu=0.1, workers=(0,), cores=1), cores=8)
    assert heavy.planned.settings.num_workers >= 7
    assert "No trial had workers" in said(heavy, "beyond-measured")
