"""The search, against a simulated runner."""

import logging
import statistics
from dataclasses import replace

import optuna
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from optuna.trial import TrialState
from simulated import HOSTS, MIB, Host, SimulatedRunner, score, search_on
from torch.utils.data import DataLoader

from autotune.diagnosis import verdict
from autotune.schema.records import Failure, Limits, Settings, Workload
from autotune.search.grid import lay_out
from autotune.search.policy import SearchPolicy
from autotune.search.search import Search
from search_spaces import SearchSpace
from search_spaces.knobs import LOADER_KNOBS


@pytest.mark.parametrize("host", HOSTS)
def test_a_64_core_host_is_tuned_to_within_5_percent_in_20_trials(host):
    over_best, trials, _ = score(HOSTS[host], seed=0)
    assert over_best <= 1.05 and trials <= 20


def test_a_step_bound_job_gets_no_surplus_workers():
    assert score(HOSTS["step-bound"], seed=1)[2] <= 8


def test_nothing_over_the_memory_limit_is_launched():
    runner = SimulatedRunner(HOSTS["latency"], seed=0)
    search, _ = search_on(runner, memory=1000 * MIB)
    best = search.ranking.standings()[0]
    assert max(trial.footprint.host for trial in runner.history) <= 1000 * MIB
    assert verdict.judge(search.ranking, best, None).bound == "memory"
    [faster] = verdict.over_limits(search.ranking, best.settings)
    assert faster.settings.num_workers > best.settings.num_workers and faster.needs > 1000 * MIB


def test_the_smallest_batch_that_is_as_fast_wins():
    runner = SimulatedRunner(Host(cpu=0.6, blocked=0, step=0.004, noise=0.005), seed=0)
    search, _ = search_on(runner, {"batch_size": [32, 64, 128, 256]})
    assert search.ranking.standings()[0].settings.batch_size == 32


def test_only_confirmation_runs_are_quoted():
    runner = SimulatedRunner(HOSTS["latency"], seed=0)
    best = search_on(runner)[0].ranking.standings()[0]
    runs = [t for t in runner.history if t.stage == "confirm" and t.settings == best.settings]
    speeds = [trial.timing.samples_per_second for trial in runs]
    batches = [trial.timing.batches for trial in runs]
    assert best.samples_per_second == pytest.approx(statistics.harmonic_mean(speeds, batches))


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
        runner,
        lay_out(space, Settings(64, threads=2), {}, runner.workload, limits),
        limits,
        SearchPolicy(),
    )
    search.run()
    assert search.ranking.standings()[0].settings.threads == threads


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("host", ["latency", "saturating-storage", "busy-main-process"])
def test_closed_knobs_are_tried_on_the_recommendation_itself(host, seed):
    runner = SimulatedRunner(HOSTS[host], seed)
    runner.workload = replace(runner.workload, samples=19_200, batches=300)
    best = search_on(runner)[0].ranking.standings()[0].settings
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
    assert search.ranking.standings()[0].settings.num_workers == 8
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
        knobs = {knob: getattr(candidate, knob) for knob in LOADER_KNOBS}
        assert DataLoader(range(80), **knobs).prefetch_factor == candidate.prefetch_factor


@pytest.mark.parametrize("slowdown", [1.0, 1.5])
def test_runs_that_disagree_widen_the_error(slowdown):
    class Disturbed(SimulatedRunner):
        def run(self, settings, effort, stage):
            trial = super().run(settings, effort, stage)
            if stage == "confirm" and sum(t.stage == stage for t in self.history) == 1:
                speed = trial.timing.samples_per_second / slowdown
                return replace(trial, timing=replace(trial.timing, samples_per_second=speed))
            return trial

    host = replace(HOSTS["core-bound"], noise=0.002)
    search, _ = search_on(Disturbed(host, seed=0), {"num_workers": [0, 64], "prefetch_factor": 2})
    best = search.ranking.standings()[0]
    over_all_runs = host.speed(best.settings) * 3 / (2 + slowdown)
    assert best.runs == 3 and (best.error > 0.1) == (slowdown > 1)
    assert best.samples_per_second == pytest.approx(over_all_runs, rel=0.005)


class Crashing(SimulatedRunner):
    def run(self, settings, effort, stage):
        trial = super().run(settings, effort, stage)
        if settings.num_workers >= 8:
            self.history[-1] = replace(trial, timing=None, failure=Failure("crashed", "a fault"))
        return self.history[-1]


@pytest.mark.parametrize("sampler", [None, optuna.samplers.TPESampler(seed=0)], ids=["own", "tpe"])
def test_the_study_records_every_trial_with_its_state(sampler):
    runner = Crashing(HOSTS["latency"], seed=0)
    search, _ = search_on(runner, {"num_workers": [2, 4, 8], "prefetch_factor": 2}, sampler=sampler)
    assert search.study.trials == runner.history
    inside = [
        trial for trial in runner.history if trial.settings.num_workers and trial.stage != "what-if"
    ]
    recorded = [t for t in search.study.optuna.trials if "record" in t.user_attrs]
    assert [(t.state, t.value) for t in recorded] == [
        (TrialState.COMPLETE, t.timing.samples_per_second) if t.timing else (TrialState.FAIL, None)
        for t in inside
    ]
    assert any(t.state == TrialState.FAIL for t in recorded)
    assert not search.study.optuna.get_trials(states=[TrialState.RUNNING])
    assert search.ranking.standings()[0].settings.num_workers == 4


def test_speeds_from_before_a_cache_was_filled_are_set_aside():
    class Warming(SimulatedRunner):
        def warm_cache_if_due(self, settings):
            return len(self.history) == 2

    runner = Warming(HOSTS["step-bound"], seed=0)
    search, _ = search_on(runner)
    assert search.study.trials == runner.history and search.study.history == runner.history[2:]


def test_the_log_says_why_a_setting_was_tried_or_dropped(caplog):
    caplog.set_level(logging.DEBUG, "autotune")
    runner, space = SimulatedRunner(HOSTS["latency"], 0), {"num_workers": [0, 2, 64]}
    search_on(runner, space, memory=1000 * MIB)
    assert "promises" in caplog.text and "confirming 2 workers" in caplog.text
    runner = SimulatedRunner(HOSTS["latency"], 0)
    search_on(runner, space, memory=1000 * MIB, sampler=optuna.samplers.RandomSampler(seed=0))
    assert "it is forecast to pass the memory limit" in caplog.text


def test_reads_that_share_a_lock_get_few_workers():
    picks = [score(replace(HOSTS["shared-lock"], cores=2), seed)[2] for seed in range(5)]
    assert statistics.median(picks) == 4 and max(picks) <= 8


@pytest.mark.parametrize(("own", "cliff"), [(256, 64), (512, 32), (16, 64)])
def test_the_batch_size_stays_below_a_slow_cliff(own, cliff):
    class Spilling(Host):
        def costs(self, settings):
            size = settings.size
            return 1e-6 * size, 0.0, 0.004 + size * (1e-4 if size <= cliff else 1e-3)

    runner, limits = SimulatedRunner(Spilling(0, 0, 0, noise=0.01), 0), Limits(2, 2**38)
    space = SearchSpace(batch_size="auto", num_workers=0, pin_memory="keep")
    grid = lay_out(space, Settings(own), {}, runner.workload, limits)
    search = Search(runner, grid, limits, SearchPolicy())
    search.run()
    assert search.ranking.standings()[0].settings.batch_size == cliff
