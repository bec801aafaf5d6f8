"""What counts as a regression, between made-up runs."""

from dataclasses import replace

import pytest

from autotune.comparison.difference import difference_of
from autotune.schema.units import MIB
from runs import made_up_run, with_timings


def between(old, new, tolerance=0.1):
    return difference_of(old, new, tolerance)


def codes(difference):
    return [one.code for one in difference.cautions]


def test_a_run_is_the_same_as_itself():
    difference = between(*[made_up_run(cpu=0.1)] * 2, tolerance=0)
    assert {change.outcome for change in difference.changes.values()} == {"same"}
    assert difference.changed_stage is None and not difference.cautions


@pytest.mark.parametrize(
    ("costs", "stage"),
    [
        ({"blocked": 0.15}, "waiting on storage"),
        ({"cpu": 0.2}, "reading"),
        ({"cpu": 0.2, "transform": 0.15}, "Resize"),
        ({"step": 0.3}, "step"),
    ],
)
def test_the_stage_that_changed_is_named(costs, stage):
    usual = {"cpu": 0.1, "transform": 0.05, "blocked": 0.05}
    old, new = made_up_run(**usual), made_up_run(**usual | costs)
    assert "speed" in between(old, new).regressions and not between(new, old).regressions
    assert between(old, new).changed_stage.name == between(new, old).changed_stage.name == stage


def test_slower_reads_count_where_more_workers_hide_them():
    old = made_up_run(blocked=0.02, workers=(0, 2))
    difference = between(old, made_up_run(blocked=0.06, workers=(0, 6)))
    assert difference.regressions == ["loading"]
    assert difference.changes["loading"].ratio == pytest.approx(3)


def test_a_change_must_pass_both_the_tolerance_and_the_noise():
    old, new = made_up_run(blocked=0.1), made_up_run(blocked=0.12)
    assert between(old, new).regressions == ["speed", "loading"]
    assert not between(old, new, tolerance=0.25).regressions
    noisy = made_up_run(blocked=0.12, error=0.3)
    assert between(old, noisy).changes["speed"].outcome == "unclear"
    on_cores = between(made_up_run(cpu=0.1), made_up_run(cpu=0.12))
    assert on_cores.changes["loading"].outcome == "unclear" and not on_cores.regressions


def test_a_slow_spell_in_one_trial_is_no_regression():
    old = made_up_run(cpu=0.1)
    new = replace(old, trials=(*made_up_run(cpu=0.4).trials[:2], *old.trials[2:]))
    assert between(old, new).changes["loading"].outcome == "same"


def test_a_busy_machine_excuses_the_clock_but_not_the_reads():
    old = made_up_run(cpu=0.01, step=0.05, step_cpu=0.05)
    slower = {"step": 0.12, "step_cpu": 0.12}
    assert between(old, made_up_run(cpu=0.01, **slower)).regressions == ["speed", "step"]
    busy = between(old, made_up_run(cpu=0.03, **slower, codes=["busy-machine"]))
    assert busy.regressions == ["loading"] and codes(busy) == ["busy-machine"]


@pytest.mark.parametrize(
    ("loading", "step", "regressions"),
    [(1.7, 1.7, []), (5, 1.7, ["loading"]), (3, 3, ["speed", "loading", "step"])],
)
def test_slower_cores_slow_all_cpu_work_alike(loading, step, regressions):
    old = made_up_run(0.001, 0, 0.05, 0.05, workers=(0,))
    new = made_up_run(0.001 * loading, 0, 0.05 * step, 0.05 * step, workers=(0,))
    assert between(old, new).regressions == regressions
    assert ("other-pace" in codes(between(old, new))) == (step < 2)


def test_memory_grows_with_the_batches_and_not_with_the_pick():
    old = made_up_run(blocked=0.01)
    assert between(old, made_up_run(blocked=0.01, batch_bytes=32 * MIB)).regressions == ["memory"]
    assert not between(old, made_up_run(blocked=0.01, workers=(0, 2, 16))).regressions


def test_worse_settings_in_the_script_count():
    old, new = made_up_run(blocked=0.04, workers=(4, 4)), made_up_run(blocked=0.04, workers=(0, 4))
    assert between(old, new).regressions == ["speed_as_written"]


def test_other_machines_and_jobs_are_pointed_out():
    old = made_up_run(blocked=0.1)
    other = replace(old.fingerprint, cores=8.0, dataset="Other")
    machine, job = between(old, replace(old, fingerprint=other, step="live")).cautions
    assert "cores was 2, now 8" in machine.message and "dataset" not in machine.message
    assert "dataset was Made, now Other" in job.message and "training loop" in job.message


def test_what_a_run_lacks_is_named_and_the_rest_compared():
    new = with_timings(made_up_run(blocked=0.3), reads=())
    difference = between(made_up_run(blocked=0.1), new)
    assert difference.regressions == ["speed"] and not difference.stages
    assert "the new run lacks the times of single reads" in difference.cautions[0].message


def test_a_speed_without_a_step_is_not_held_against_one_with():
    old = replace(made_up_run(blocked=0.01, step=1e-6), step="none")
    difference = between(old, made_up_run(blocked=0.01, step=0.1))
    assert list(difference.changes) == ["memory", "loading"] and codes(difference) == ["other-job"]
