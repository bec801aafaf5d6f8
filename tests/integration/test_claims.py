"""Reports on real loaders: which figures are measured, and which function is named."""

import json
import os
import time

import pytest
import torch
from fast_kit import Compose
from torch.utils.data import ConcatDataset, DataLoader, Subset, get_worker_info

import autotune
from autotune.loaders.patches import Call
from autotune.result import load_run
from kit import Slow, cli, slow_loader, tune, write

ALONE = {"num_workers": 0}


def slowest_part(dataset, size=4):
    run = tune(DataLoader(dataset, size), None, space=ALONE)._run
    return max(run.breakdown, key=lambda part: part.seconds)


class Warp:
    def __call__(self, sample):
        time.sleep(0.02)
        return sample


class OnTheClass(Slow):
    transform = Compose(abs, Warp())

    def __getitem__(self, index):
        return self.transform(index)


class InADict(Slow):
    def __init__(self):
        super().__init__()
        self.views = {"weak": Compose(abs), "strong": Compose(abs, Compose(Warp()))}

    def __getitem__(self, index):
        return [view(index) for view in self.views.values()]


def in_a_closure():
    pipeline = Compose(Warp(), abs)
    data = type(
        "Formatted", (Slow,), {"__getitem__": lambda self, i: self.format["transform"](i)}
    )()
    data.format = {"transform": lambda index: pipeline(index)}
    return data


@pytest.mark.parametrize("make", [OnTheClass, InADict, in_a_closure])
def test_a_transform_is_found_wherever_it_is_held(make):
    part = slowest_part(ConcatDataset([Subset(make(), range(1000))]))
    assert (part.name, part.kind) == ("Warp", "transform")


def download(index):
    time.sleep(0.02)
    return index


def test_the_slow_function_of_a_read_is_named():
    class Remote(Slow):
        def __getitem__(self, index):
            return torch.tensor(download(index))

    assert slowest_part(Remote()).name == "waiting in download"


def test_our_own_wrapper_of_a_call_is_not_named():
    class Wrapped(Slow):
        def __getitem__(self, index):
            Call(time.sleep, lambda usual, seconds: usual(seconds))(0.02)
            return index

    assert "Call" not in slowest_part(Wrapped()).name


def test_a_gain_is_stated_only_where_both_sides_ran_with_the_step(run_step):
    result = tune(slow_loader(), run_step=run_step)
    basis = "measured" if run_step == "child" else "estimated"
    assert (result.basis["samples_per_second"], result.basis["speedup"]) == ("measured", basis)
    assert ("no gain is stated" in str(result)) == (basis == "estimated")


@pytest.mark.measured
def test_a_periodic_step_is_timed_over_whole_periods(run_step):
    calls = iter(range(10**9))

    def step(batch):
        time.sleep(0 if next(calls) % 8 else 0.2)

    result = tune(DataLoader(Slow(20_000, 0.001), 2), step, space=ALONE, run_step=run_step)
    assert result.samples_per_second < 1.05 * 2 * 8 / 0.2  # the step alone allows no more


def settle(loader):
    """Returns the run, and how many workers read each batch."""
    batches, workers = iter(autotune.adaptive(loader, cache="cache")), []
    while not batches._tuner.settled:
        workers.append(int(next(batches)[0]))
        time.sleep(0.01)
    return batches._tuner.reporter.report.run, workers


class Counting(Slow):
    def __getitem__(self, index):
        time.sleep(self.seconds)
        return getattr(get_worker_info(), "num_workers", 0)


def test_adaptive_measures_the_loader_as_given_first(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run, workers = settle(DataLoader(Counting(10**5, 0.01), 4))
    assert workers[0] == 0 < workers[-1] and run.basis["yours"] == "measured"
    assert not run.recommended.confirmed and not run.comparison


@pytest.mark.parametrize("pause", [0.0, 0.5])
def test_reads_that_leave_a_trace_never_run_here_and_are_estimated_by_whole_batches(
    pause, tmp_path, monkeypatch
):
    class Table(Counting):
        def __getitems__(self, indices):
            self.connection = getattr(self, "connection", None) or os.open(__file__, os.O_RDONLY)
            time.sleep(pause * (64 in indices))
            return [self[indices[0]]] * len(indices)

    monkeypatch.chdir(tmp_path)
    run, workers = settle(DataLoader(Table(10**5, 0.04), 16))
    assert min(workers) > 0 and run.basis["speedup"] == "estimated"
    assert run.yours.samples_per_second > 2 / 0.04  # a sample at a time would be 1 / 0.04


SCRIPT = """
    import time, kit
    for _ in range({epochs}):
        for batch in {loader}:
            time.sleep(0.005)
"""


@pytest.mark.programs
def test_a_disposable_run_confirms_in_rounds_and_claims_nothing_of_the_whole_program(tmp_path):
    script = SCRIPT.format(epochs=999, loader="kit.slow_loader()")
    run, _ = recorded(tmp_path, script, "--tune-only")
    assert run.recommended.confirmed and run.comparison.rounds >= 3 and run.comparison.low > 1
    assert run.program.loop_seconds > 0 < run.program.tuning_seconds
    assert run.program.seconds == 0 and run.program_speedup is None
    assert json.loads((tmp_path / "run.json").read_text())["basis"]["speedup"] == "measured"


@pytest.mark.programs
def test_a_run_to_the_end_accounts_for_the_whole_program(tmp_path):
    run, done = recorded(tmp_path, SCRIPT.format(epochs=2, loader="kit.slow_loader()"))
    assert run.program.seconds > run.program.loop_seconds > 0 < run.program.tuning_seconds
    assert run.program_speedup
    assert "The program ran for" in " ".join(done.stderr.split())


@pytest.mark.programs
def test_a_stream_under_run_is_called_untuned(tmp_path):
    write(tmp_path / "job.py", SCRIPT.format(epochs=1, loader="kit.DataLoader(kit.Stream(), 8)"))
    report = " ".join(cli("run", "job.py", cwd=tmp_path).stderr.split())
    assert "Not tuned" in report and "Keep your" not in report
    assert "--space fast" in report and "autotune.tune" not in report


def recorded(tmp_path, script, *flags):
    write(tmp_path / "job.py", script)
    done = cli("run", "--record", "run.json", *flags, "job.py", cwd=tmp_path)
    return load_run(tmp_path / "run.json"), done


@pytest.mark.programs
@pytest.mark.measured
def test_another_loaders_wait_is_not_the_step(tmp_path):
    script = """
        import kit
        pair = [kit.DataLoader(kit.Slow(160, seconds), 8) for seconds in (0.001, 0.03)]
        for batches in zip(*pair):
            pass
    """
    run, done = recorded(tmp_path, script, "--set", "num_workers=keep")
    assert done.stderr.count("\n== ") == 2  # one line has built both
    timing = run.trials[0].timing
    assert timing.other_loaders > 0.007 and timing.step < timing.other_loaders


@pytest.mark.programs
@pytest.mark.measured
def test_batches_of_many_sizes_give_the_epochs_speed(tmp_path):
    script = """
        import time, kit
        buckets = [range(1)] * 30 + [range(90)]
        loader = kit.DataLoader(kit.Rows(100, int), batch_sampler=buckets)
        for _ in range(2):
            start = time.perf_counter()
            for batch in loader:
                time.sleep(0.1)
        print(120 / (time.perf_counter() - start))
    """
    run, done = recorded(tmp_path, script, "--set", "num_workers=keep")
    assert run.workload.samples == pytest.approx(120)
    assert run.recommended.samples_per_second == pytest.approx(float(done.stdout), rel=0.5)


@pytest.mark.programs
def test_a_loader_that_keeps_its_iterator_gets_a_report_under_fast(tmp_path):
    script = """
        import itertools, kit
        loader = kit.DataLoader(kit.Slow(400, 0.002), 8)
        for batch in loader._get_iterator():
            pass
    """
    run, done = recorded(tmp_path, script, "--space", "fast")
    assert "call_cache" in run.also_on and "Workers not tuned" in done.stderr


@pytest.mark.programs
def test_of_two_streams_the_longer_is_the_training_one(tmp_path):
    script = """
        import kit
        for length, size in ((40, 2), (240, 8), (60, 4)):
            list(kit.DataLoader(kit.Stream(length), size))
    """
    assert recorded(tmp_path, script)[0].given.batch_size == 8


@pytest.mark.programs
def test_a_cache_that_a_thread_cannot_use_is_not_claimed(tmp_path):
    script = """
        import kit, threading
        loader = kit.DataLoader(kit.Slow(200), 4)
        (thread := threading.Thread(target=lambda: [list(loader) for _ in range(3)])).start()
        thread.join()
    """
    run, done = recorded(
        tmp_path, script, "--set", "num_workers=keep", "--set", "sample_cache=true"
    )
    assert "The cache keeps" not in done.stderr
    assert any("another thread" in finding.message for finding in run.findings)


@pytest.mark.programs
def test_a_short_loader_that_is_stopped_at_its_length_gets_a_report(tmp_path):
    script = """
        import itertools, kit
        loader = kit.DataLoader(kit.Slow(40, 0.01), 8, num_workers=2)
        for _ in range(3):
            for batch in itertools.islice(loader, len(loader)):
                pass
    """
    run, _ = recorded(tmp_path, script, "--set", "prefetch_factor=2", "--set", "num_workers=2..3")
    assert run.trials[0].timing.batches == 5
