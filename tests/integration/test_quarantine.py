"""`tune` leaves everything that the program shares as it was, and crosses sides only on proof."""

import multiprocessing
import os
import subprocess
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from test_same_training import ask, connection  # noqa: F401
from torch.utils.data import BatchSampler, DataLoader, get_worker_info

import autotune
from autotune.platform import mappings, system
from autotune.process.quarantine import Quarantine
from autotune.process.quiet_context import QuietContext
from kit import FEW, Rows, Slow, Stream, codes, message, slow, tune

pytestmark = pytest.mark.slow


def test_shared_memory_logs_and_locks_are_untouched(run_step, tmp_path):
    counter, lock = multiprocessing.Value("i", 0), multiprocessing.Lock()
    tensor = torch.zeros(4).share_memory_()
    large = np.memmap(tmp_path / "map", "u1", "w+", shape=2 * mappings.SMALL)
    log = os.open(tmp_path / "log", os.O_WRONLY | os.O_CREAT)

    def read(index):
        with lock:
            counter.value += 1
            tensor.add_(1)
            large[index] = 1
            os.write(log, b"read")
            return slow(index, 0.001)

    result = tune(DataLoader(Rows(2000, read), 8), run_step=run_step, space={"num_workers": 2})
    assert result.config.num_workers == 2 and lock.acquire(block=False)
    assert (counter.value, tensor.sum(), large.sum(), os.fstat(log).st_size) == (0, 0, 0, 0)


def test_a_dataset_on_an_open_connection_is_timed_in_the_caller(connection):  # noqa: F811
    result = tune(DataLoader(Rows(400, lambda index: slow(ask(connection, index)[0])), 8))
    assert result.config.num_workers == 0 and "connection" in message(result, "fork-unsafe")
    assert torch.cat(list(result.loader)).tolist() == list(range(400))


def test_a_step_that_needs_a_connection_runs_in_the_caller(connection):  # noqa: F811
    result = tune(DataLoader(Slow(), 8), lambda batch: 1 / ask(connection, 1)[0])
    assert {trial.state for trial in result.trials} == {"ok"}, str(result)
    assert 2 in {trial.settings.num_workers for trial in result.trials}
    assert ask(connection, 7)[0] == 7


def test_a_dataset_that_a_trial_would_drain_is_refused():
    with subprocess.Popen(["seq", "100", "299"], stdout=subprocess.PIPE, bufsize=0) as feeder:
        loader = DataLoader(Rows(200, lambda index: int(feeder.stdout.read(4))), 4)
        with pytest.raises(autotune.TuneError, match="would use up its data"):
            tune(loader)
        assert torch.cat(list(loader)).tolist() == list(range(100, 300))


def test_a_read_that_hangs_in_every_fork():
    with ThreadPoolExecutor(1) as pool:
        data = Rows(2000, lambda index: pool.submit(slow, index).result())
        data[0]
        result = tune(DataLoader(data, 8), None, time_budget=3600)
    assert result.config.num_workers == 0 and "hung" in message(result, "fork-unsafe")


def test_a_read_that_hangs_everywhere_is_an_error():
    never = threading.Event()
    with pytest.raises(autotune.TuneError, match="Every trial failed"):
        tune(DataLoader(Rows(200, lambda index: never.wait()), 8), time_budget=24)
    never.set()


def test_one_inherited_file_among_many(tmp_path):
    (tmp_path / "data").touch()
    with (tmp_path / "data").open("rb") as file:
        files = {17: file}
        data = Rows(4000, lambda index: slow(files[17].seek(0) if index == 1717 else 0))
        result = tune(DataLoader(data, 8))
    assert result.config.num_workers == 0 and "files[17]" in message(result, "fork-unsafe")


class InPlace(Rows):
    def __init__(self):
        super().__init__(400)
        self.values = np.ones((400, 8))

    def __getitem__(self, index):
        self.values[index] *= 2
        return self.values[index].copy()


class Views(InPlace):
    def __getitem__(self, index):
        return self.values[index]


class SetUp(InPlace):
    scale = 1

    def __getitem__(self, index):
        return self.scale * index


def set_up(worker):
    get_worker_info().dataset.scale = 2


@pytest.mark.parametrize(
    ("kind", "options"),
    [(InPlace, {}), (Views, {"batch_size": None}), (SetUp, {"worker_init_fn": set_up})],
)
def test_a_loader_that_is_right_only_with_workers_keeps_one(kind, options):
    result = tune(DataLoader(kind(), **{"batch_size": 8, **options}, num_workers=2), None)
    assert result.config.num_workers == 2 and "needs-workers" in codes(result)
    assert not any(trial.timing and not trial.settings.num_workers for trial in result.trials)


def test_reads_that_count_get_no_workers_unless_the_space_asks_for_them():
    class Counting(Slow):
        reads = 0

        def __getitem__(self, index):
            self.reads += 1
            return super().__getitem__(index)

    result = tune(DataLoader(Counting(), 8))
    assert result.config.num_workers == 0
    assert "dataset.reads" in message(result, "fork-unsafe")
    assert "x as fast" in message(result, "fork-unsafe")
    assert tune(DataLoader(Counting(), 8), space={"num_workers": [2, 3]}).config.num_workers >= 2


def test_a_step_that_fills_the_dataset_gets_no_workers(run_step):
    memory = [0]
    data = Rows(2000, lambda index: slow(memory[-1]))
    result = tune(DataLoader(data, 8), lambda batch: memory.append(1), run_step=run_step)
    assert result.config.num_workers == 0 and "memory" in message(result, "changed-in-loop")


def test_turning_persistence_on_names_what_workers_would_miss():
    result = tune(DataLoader(Slow(), 8), space={"num_workers": 2, "persistent_workers": True})
    assert "dataset.seconds" in message(result, "stale-workers")


def test_a_long_stream_keeps_its_number_of_batches():
    result = tune(DataLoader(Stream(1000, shards=2), 32, drop_last=True))
    assert result.config.num_workers == 0 and "drop_last" in message(result, "changed-samples")


def test_an_endless_sampler():
    class Endless:
        def __iter__(self):
            while True:
                yield from torch.randperm(500).tolist()

    loader = DataLoader(Slow(500), batch_sampler=BatchSampler(Endless(), 8, True))
    assert tune(loader).config.num_workers == 2


def test_a_factory_of_a_loader_that_keeps_its_iterator(run_step):
    class Forever:
        def __init__(self, batches):
            self.batches = batches

        def __iter__(self):
            while True:
                yield from self.batches

    class Reusing(DataLoader):
        def __init__(self, num_workers=0):
            super().__init__(Slow(400), 8, num_workers=num_workers)
            vars(self)["batch_sampler"] = Forever(self.batch_sampler)
            self.running = super().__iter__()

        def __len__(self):
            return len(self.batch_sampler.batches)

        def __iter__(self):
            return (next(self.running) for _ in range(len(self)))

    result = tune(
        lambda num_workers=0: Reusing(num_workers), space={"num_workers": [0, 2]}, run_step=run_step
    )
    assert result.config.num_workers == 2 and sum(1 for _ in result.loader) == 50


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
def test_workers_that_are_bound_to_one_core():
    one = [min(os.sched_getaffinity(0))]
    loader = DataLoader(Slow(), 8, worker_init_fn=lambda worker: os.sched_setaffinity(0, one))
    assert f"core {one[0]} alone" in message(tune(loader), "worker-affinity")


def test_a_librarys_warning_at_each_fork_is_given_once():
    is_loaded = [True]
    os.register_at_fork(
        before=lambda: is_loaded and warnings.warn("os.fork() loses my threads", stacklevel=1)
    )
    try:
        with warnings.catch_warnings(record=True) as shown:
            warnings.simplefilter("always")
            result = tune(DataLoader(Slow(), 8))
    finally:
        is_loaded.clear()
    assert "loses my threads" in message(result, "lost-threads")
    assert not [warning for warning in shown if "fork" in str(warning.message)]


def test_a_step_counter_in_a_dict_is_reported():
    progress = {"step": 0}

    def step(batch):
        progress["step"] += 1
        time.sleep(0.002)

    result = tune(DataLoader(Slow(), 8), step, run_step="here", space=FEW)
    assert "progress['step']" in message(result, "unrestored-state")


@pytest.mark.skipif(not system.FORKS, reason="it needs a fork")
def test_a_descriptor_that_has_gone_to_a_pipe_is_left_to_it():
    tensor = torch.zeros(4).share_memory_()
    context = QuietContext(Quarantine())
    number, _ = tensor.untyped_storage()._share_fd_cpu_()
    near, far = os.pipe()
    kept = os.dup(number)
    os.dup2(far, number)
    child = context.Process(target=os.write, args=(number, b"x"))
    child.start()
    child.join()
    os.dup2(kept, number)
    os.close(kept), os.close(far)
    with open(near, "rb") as pipe:
        assert pipe.read() == b"x"
