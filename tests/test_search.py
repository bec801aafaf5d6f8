"""The search, against a simulated runner; and the model, against recorded runs."""

import json
import statistics
from dataclasses import replace

import optuna
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import TypeAdapter
from simulated import HOSTS, MIB, Host, SimulatedRunner, score, search_on
from torch.utils.data import DataLoader

from autotune.records import Limits, Settings, Trial, Workload
from autotune.search import finals, verdict
from autotune.search.advisor import Advisor
from autotune.search.grid import lay_out
from autotune.search.model import Costs, epoch_seconds, startup_at
from autotune.search.search import Search
from kit import FIXTURES
from search_spaces import SearchSpace


@pytest.mark.parametrize("host", HOSTS)
def test_a_64_core_host_is_tuned_to_within_5_percent_in_15_trials(host):
    over_best, trials, _ = score(HOSTS[host], seed=0)
    assert over_best <= 1.05 and trials <= 15


def test_a_step_bound_job_gets_no_surplus_workers():
    assert score(HOSTS["step-bound"], seed=1)[2] <= 8


def test_nothing_over_the_memory_limit_is_launched():
    runner = SimulatedRunner(HOSTS["latency"], seed=0)
    search, _ = search_on(runner, memory=1000 * MIB)
    best = search.standings()[0]
    assert max(trial.footprint.host for trial in runner.history) <= 1000 * MIB
    assert verdict.judge(search.advisor, best, None).bound == "memory"


def test_the_smallest_batch_that_is_as_fast_wins():
    runner = SimulatedRunner(Host(cpu=0.6, blocked=0, step=0.004, noise=0.005), seed=0)
    search, _ = search_on(runner, {"batch_size": [32, 64, 128, 256]})
    assert search.standings()[0].settings.batch_size == 32


def test_only_confirmation_runs_are_quoted():
    runner = SimulatedRunner(HOSTS["latency"], seed=0)
    best = search_on(runner)[0].standings()[0]
    runs = [t for t in runner.history if t.stage == "confirm" and t.settings == best.settings]
    speeds = [trial.timing.samples_per_second for trial in runs]
    assert best.samples_per_second == pytest.approx(statistics.harmonic_mean(speeds))


@pytest.mark.parametrize(("slowdown", "runs"), [(1.0, 3), (1.5, 7)])
def test_cores_that_change_their_pace_get_more_runs_and_the_mean_speed(monkeypatch, slowdown, runs):
    class Disturbed(SimulatedRunner):
        def run(self, settings, effort, stage):
            trial = super().run(settings, effort, stage)
            if stage == "confirm" and sum(t.stage == stage for t in self.history) == 1:
                speed = trial.timing.samples_per_second / slowdown
                trial = replace(trial, timing=replace(trial.timing, samples_per_second=speed))
                self.history[-1] = trial
            return trial

    monkeypatch.setattr(finals, "EXTRA_RUNS_UNTIL", 60.0)
    host = replace(HOSTS["core-bound"], noise=0.002)
    runner = Disturbed(host, seed=0)
    best = search_on(runner, {"num_workers": [0, 64], "prefetch_factor": 2})[0].standings()[0]
    long_run = host.speed(best.settings) * (runs - 1 + 1 / slowdown) / runs
    assert best.runs == runs
    assert best.samples_per_second == pytest.approx(long_run, rel=0.005)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(
    ("read", "step_times", "workers"),
    [
        (0.9, {"step_cpu": 0.05}, 2),
        (0.5, {"step_cpu": 0.05}, 1),
        (0.85, {"step_cpu": 0.0}, 1),
        (0.85, {"step": 0.01, "step_cpu": 0.01, "device": 0.05}, 1),
    ],
)
def test_a_lone_worker_must_keep_up_with_ease_where_the_step_computes(
    read, step_times, workers, seed
):
    class Even(Host):
        def speed(self, settings):
            return 64 / self.step if settings.num_workers else super().speed(settings)

    class Computing(SimulatedRunner):
        def run(self, settings, effort, stage):
            trial = super().run(settings, effort, stage)
            self.history[-1] = replace(trial, timing=replace(trial.timing, **step_times))
            return self.history[-1]

    runner = Computing(Even(0.05 * read, 0, 0.05, cores=2, noise=0.005), seed)
    limits, space = Limits(2, 2**34), SearchSpace(pin_memory="keep")
    grid = lay_out(space, Settings(64, threads=1), {}, runner.workload, limits)
    search = Search(runner, grid, limits)
    search.run()
    best = search.standings()[0].settings
    assert best.num_workers == workers
    assert search.advisor.is_strained(best.change(num_workers=1)) == (workers == 2)


@pytest.mark.parametrize(("gain", "threads"), [(1.0, 1), (1.5, 2)])
def test_a_second_thread_is_kept_only_if_it_is_seen_to_gain(gain, threads):
    class Threaded(SimulatedRunner):
        def run(self, settings, effort, stage):
            self.host = replace(self.host, step=0.01 / (gain if settings.threads == 2 else 1))
            trial = super().run(settings, effort, stage)
            timing = replace(trial.timing, step_cpu=trial.timing.step * (settings.threads or 1))
            self.history[-1] = replace(trial, timing=timing)
            return self.history[-1]

    runner, limits = Threaded(Host(1e-4, 0, 0.01, cores=2, noise=0.002), 0), Limits(2, 2**34)
    space = SearchSpace(num_workers=0, pin_memory="keep", threads="auto")
    search = Search(
        runner, lay_out(space, Settings(64, threads=2), {}, runner.workload, limits), limits
    )
    search.run()
    assert search.standings()[0].settings.threads == threads


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("host", ["latency", "saturating-storage", "busy-main-process"])
def test_closed_knobs_are_tried_on_the_recommendation_itself(host, seed):
    runner = SimulatedRunner(HOSTS[host], seed)
    runner.workload = replace(runner.workload, samples=19_200, batches=300)
    best = search_on(runner)[0].standings()[0].settings
    tried = {trial.settings for trial in runner.history if trial.stage == "what-if"}
    assert tried and {settings.num_workers for settings in tried} == {best.num_workers}


@pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning")
@pytest.mark.parametrize("sampler", ["TPESampler", "BruteForceSampler"])
def test_other_samplers_stay_inside_the_space(sampler):
    runner, space = (
        SimulatedRunner(HOSTS["step-bound"], 0),
        {"num_workers": [0, 4, 8], "prefetch_factor": 2},
    )
    search, _ = search_on(runner, space, sampler=getattr(optuna.samplers, sampler)(seed=0))
    assert search.standings()[0].settings.num_workers == 8
    assert {trial.settings.num_workers for trial in runner.history} <= {0, 4, 8}


counts = st.one_of(st.sampled_from(["auto", "keep"]), st.lists(st.integers(1, 6), min_size=2))


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    counts | st.just([0, 1]), counts, st.sampled_from(["auto", "keep", False]), st.integers(0, 2)
)
def test_every_candidate_is_legal(workers, prefetch, persistent, own_workers):
    space = SearchSpace(
        num_workers=workers, prefetch_factor=prefetch, persistent_workers=persistent
    )
    own = Settings(8).change(num_workers=own_workers, persistent_workers=True)
    candidates = lay_out(space, own, {}, Workload(80, 10), Limits(2, 2**30)).settings()
    for candidate in candidates:
        knobs = {knob: value for knob, value in vars(candidate).items() if knob != "threads"}
        assert DataLoader(range(80), **knobs).prefetch_factor == candidate.prefetch_factor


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
        advisor = Advisor(trials, [], trials[0].settings, workload, Limits(job["cores"], 2**34))
        for knobs, seconds in job["epochs"]:
            [speed] = advisor.modelled([trials[0].settings.change(**knobs)])
            errors.append(abs(workload.samples / speed / seconds - 1))
    assert len(errors) >= 12 and statistics.median(errors) < 0.07 and max(errors) < 0.35
