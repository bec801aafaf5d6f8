"""Crashes and hangs are results, and leave nothing behind."""

import multiprocessing
import os
import queue
import signal
import subprocess
import sys
import threading
import time

import faults
import pytest
import torch
from torch.utils.data import DataLoader

import autotune
from kit import (
    FailsInWorkers,
    Slow,
    codes,
    environment,
    message,
    slow_loader,
    tune,
    wait_for,
    write,
)

pytestmark = pytest.mark.slow


def test_a_helper_thread_from_the_first_read_taints_nothing(run_step):
    class Helped(Slow):
        requests = None

        def __getitem__(self, index):
            if self.requests is None:
                self.requests, self.answers = queue.Queue(), queue.Queue()
                threading.Thread(target=self.serve, daemon=True).start()
            self.requests.put(index)
            return self.answers.get()

        def serve(self):
            while True:
                self.answers.put(super().__getitem__(self.requests.get()))

    data = Helped()
    result = tune(DataLoader(data, 8), run_step=run_step)
    assert {trial.state for trial in result.trials} == {"ok"} and data.requests is None
    assert 2 in {trial.settings.num_workers for trial in result.trials}


def test_a_deadlock_in_workers_is_named(run_step):
    def deaf():
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        threading.Event().wait()

    with faults.leaving_nothing():
        result = tune(DataLoader(FailsInWorkers(deaf), 8), run_step=run_step, time_budget=24)
    assert result.config.num_workers == 0 and "deadlock" in message(result, "trial-failed")


def test_an_error_in_workers_comes_with_its_traceback(run_step):
    def refuse():
        raise OSError("no credentials")

    result = tune(DataLoader(FailsInWorkers(refuse), 8, num_workers=2), run_step=run_step)
    assert (result.config.num_workers, result.speedup) == (0, None)
    assert "no credentials" in str(result) and "in refuse" in message(result, "trial-failed")


@pytest.mark.parametrize(
    "crash", [lambda: os._exit(7), lambda: os.kill(os.getpid(), signal.SIGSEGV)]
)
def test_a_crash_at_one_count_does_not_end_the_search(crash):
    loader = DataLoader(FailsInWorkers(crash, workers_from=4), 8)
    with faults.leaving_nothing():
        result = tune(loader, space={"num_workers": [0, 2, 4], "prefetch_factor": 2})
    assert result.config.num_workers == 2
    assert {t.state for t in result.trials if t.settings.num_workers == 4} == {"crashed"}


def test_a_slow_first_batch_is_no_hang(run_step):
    class Connecting(Slow):
        connected = False

        def __getitem__(self, index):
            time.sleep(0 if self.connected else 1.0)
            self.connected = True
            return super().__getitem__(index)

    result = tune(DataLoader(Connecting(20_000), 2), run_step=run_step)
    assert {trial.state for trial in result.trials} == {"ok"}


def tune_in_daemon(_):
    result = tune(slow_loader())
    return result.config.num_workers, codes(result)


def test_inside_a_pool():
    torch.set_num_threads(2)
    torch.ones(2**22).sum()  # the fork inherits OpenMP's pool without its threads
    with multiprocessing.get_context("fork").Pool(1) as pool:
        [(workers, found)] = pool.map_async(tune_in_daemon, [0]).get(120)
    assert workers == 0 and "daemon-process" in found


def test_a_refused_fork_is_an_error_and_leaves_ctrl_c_working(monkeypatch):
    def refuse():
        raise BlockingIOError("Resource temporarily unavailable")

    monkeypatch.setattr(os, "fork", refuse)
    with pytest.raises(autotune.TuneError, match="temporarily unavailable"):
        tune(slow_loader())
    assert signal.SIGINT not in signal.pthread_sigmask(signal.SIG_BLOCK, ())


def test_every_trial_failing_is_an_error(run_step):
    class Missing(Slow):
        def __getitem__(self, index):
            raise FileNotFoundError("cat.jpg")

    with pytest.raises(autotune.TuneError, match=r"(?s)Every trial failed.*cat.jpg.*__getitem__"):
        tune(DataLoader(Missing(), 8), run_step=run_step)


@pytest.mark.parametrize(
    "empty", [Slow(0), DataLoader(Slow(0)), DataLoader(Slow(3), 8, drop_last=True)]
)
def test_an_empty_loader_is_an_error(empty):
    with pytest.raises(autotune.TuneError, match="is empty"):
        tune(empty)


@pytest.mark.parametrize("seed", range(5))
def test_a_random_fault_ends_cleanly(seed):
    assert faults.run(seed)[0] in ("result", "TuneError")


def start_tuning(folder, run_step):
    write(folder / "job.py", "from kit import slow_loader, wait\nloader = slow_loader()")
    command = [sys.executable, "-m", "autotune", "tune", "job.py:loader", "--step", "job.py:wait"]
    command += ["--run-step", run_step, "-o", "loader.json"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    tuner = subprocess.Popen(
        command,
        env=environment(TMPDIR=str(folder)),
        start_new_session=True,
        # A shell starts background jobs with Ctrl-C ignored, which the tuner would inherit.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        **pipes,
    )
    while "trial 2" not in (line := tuner.stderr.readline()):
        assert line
    wait_for(lambda: len(faults.processes_marked(str(folder))) > 3)
    return tuner


@pytest.mark.programs
def test_ctrl_c_reports_what_was_measured(run_step):
    with faults.leaving_nothing() as folder:
        tuner = start_tuning(folder, run_step)
        os.killpg(tuner.pid, signal.SIGINT)
        report, errors = tuner.communicate()
        assert tuner.returncode == 130 and "Traceback" not in errors
        assert "samples/s" in report and not (folder / "loader.json").exists()


@pytest.mark.programs
def test_killing_the_tuner_leaves_nothing(run_step):
    with faults.leaving_nothing() as folder:
        tuner = start_tuning(folder, run_step)
        tuner.kill()
        tuner.communicate()
        assert not list(folder.glob("*loader.json*"))
