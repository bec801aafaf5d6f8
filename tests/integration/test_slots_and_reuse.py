"""A program cannot tell that its buffers and its workers are used again."""

import atexit
import copy
import gc
import linecache
import logging
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import threading
import weakref
from contextlib import redirect_stdout, suppress
from functools import partial

import numpy as np
import psutil
import pytest
import torch
from torch.utils.data import DataLoader, default_collate, get_worker_info

from autotune import LoaderConfig
from autotune.engine import slots
from autotune.loaders import torch_internals
from autotune.schema.records import Settings
from kit import Rows, Stream, python, slow, write

BOTH = LoaderConfig(shared_slots=True, reuse_workers=True)


def drawn(index):
    noise = random.random() + np.random.random() + torch.rand(1).item()
    return {"x": torch.full((1 + index // 4 % 3, 5), index + noise), "name": str(index)}


def large(index):
    return torch.full((slots.SMALL_PART,), index), torch.full((slots.SMALL_PART,), -index), index


def seed_numpy_anew(worker):
    np.random.seed(np.random.randint(1000) + worker)


def plainly(batch):
    if isinstance(batch, dict):
        return {name: plainly(part) for name, part in batch.items()}
    if isinstance(batch, list):
        return list(map(plainly, batch))
    return (batch.dtype, batch.tolist()) if isinstance(batch, torch.Tensor) else batch


@pytest.mark.parametrize(
    "make",
    [
        lambda: DataLoader(Rows(48, drawn), 4, num_workers=2),
        lambda: DataLoader(Rows(48, drawn), 5, True, collate_fn=list, num_workers=2),
        lambda: DataLoader(Rows(48, drawn), 4, num_workers=3, worker_init_fn=seed_numpy_anew),
        lambda: DataLoader(Stream(48, shards=2), 4, num_workers=2),
    ],
    ids=["stacked", "own collate_fn", "worker_init_fn", "stream"],
)
@pytest.mark.parametrize("seed", range(2))
def test_what_a_loop_sees_and_keeps(make, seed):
    def train(loader):
        torch.manual_seed(0)
        draw, seen, kept = random.Random(seed), [], []
        for _ in range(5):
            for batch in loader:
                seen.append(plainly(batch))
                if draw.random() < 0.3:
                    kept.append(batch["x"][0] if isinstance(batch, dict) else batch)
                if draw.random() < 0.05:
                    break
        return seen, plainly(kept), torch.rand(1).item()

    assert train(BOTH.apply(make())) == train(make())


def test_a_few_slots_serve_all_batches(monkeypatch):
    used, receive = [], slots.SlotPool.receive
    monkeypatch.setattr(
        slots.SlotPool, "receive", lambda *given: used.append(given[1]) or receive(*given)
    )
    loader = BOTH.apply(DataLoader(Rows(200, large), 4, num_workers=2))
    assert sum(1 for _ in range(2) for _ in loader) == len(used) == 100
    assert len(set(used)) <= 8


def test_a_loop_that_gathers_batches_still_gets_them_through_slots(monkeypatch):
    used, receive = [], slots.SlotPool.receive
    monkeypatch.setattr(
        slots.SlotPool, "receive", lambda *given: used.append(given[1]) or receive(*given)
    )
    batches = list(BOTH.apply(DataLoader(Rows(40, large), 2, num_workers=1)))
    assert len(used) == 20
    assert [first[:, -1].tolist() for first, *_ in batches] == [[n, n + 1] for n in range(0, 40, 2)]


class Scaled(Rows):
    scale = 1

    def __getitem__(self, index):
        return self.scale * index, os.getpid()


class Counting(Rows):
    reads = 0

    def __getitem__(self, index):
        self.reads += 1
        return self.reads, get_worker_info().id


def test_workers_serve_until_the_dataset_changes():
    loader = BOTH.apply(DataLoader(Scaled(8), 8, num_workers=1))
    [(_, first)], [(_, second)] = loader, loader
    loader.dataset.scale = 2
    [(values, third)] = loader
    assert first[0] == second[0] != third[0] and values[1] == 2


def test_what_reads_wrote_is_gone_by_the_next_epoch():
    loader = BOTH.apply(DataLoader(Counting(4), 4, num_workers=1))
    assert [batch[0].tolist() for _ in range(4) for batch in loader] == [[1, 2, 3, 4]] * 4


class Turning(Rows):
    def __getitem__(self, index):
        before, self.last = getattr(self, "last", (0, 0)), (index, random.random())
        if self.logs and not hasattr(self, "set_ups"):
            self.set_ups = 1
            logging.getLogger("reads").addHandler(logging.StreamHandler())
        return *before, os.getpid()


@pytest.mark.parametrize("logs", [False, True])
def test_the_last_parameters_of_reads_are_put_back(logs):
    def train(wrap):
        torch.manual_seed(0)
        (data := Turning(4)).logs = logs
        loader = wrap(DataLoader(data, 4, num_workers=1))
        return [plainly(batch) for _ in range(3) for batch in loader]

    ours = train(LoaderConfig(reuse_workers=True, batched_reads=True).apply)
    assert [batch[:2] for batch in ours] == [batch[:2] for batch in train(lambda loader: loader)]
    assert (ours[0][2] != ours[1][2]) == logs


class Opening(Rows):
    """Reads on from where its file stands, and has a library's object take notes."""

    file = None

    def __getitem__(self, index):
        if self.file is None:
            self.file = open(self.path, "rb")  # noqa: SIM115
            self.keep(self.file)
        self.notes.reads = getattr(self.notes, "reads", 0) + 1
        return self.file.read(1)[0], self.notes.reads, os.getpid()


def once_a_process(file):
    signal.signal(
        signal.SIGUSR2, {signal.SIG_DFL: signal.SIG_IGN}[signal.getsignal(signal.SIGUSR2)]
    )


@pytest.mark.parametrize(
    ("keep", "is_tried", "is_reused"),
    [
        (id, True, True),
        (id, False, False),
        (partial(atexit.register, id), True, False),
        (once_a_process, True, False),
    ],
    ids=["it can", "reads were not tried", "it stays open", "with a set-up"],
)
def test_a_reused_worker_opens_its_file_anew(keep, is_tried, is_reused, tmp_path):
    data = Opening(2)
    data.path, data.notes, data.keep = tmp_path / "bytes", torch.nn.Identity(), keep
    data.path.write_bytes(bytes(range(256)))
    config = LoaderConfig(reuse_workers=True, batched_reads=is_tried)  # which surveys the reads
    loader = config.apply(DataLoader(data, 2, num_workers=1))
    [first], [second] = plainly(list(loader)), plainly(list(loader))
    assert first[:2] == second[:2] == [(torch.int64, [0, 1]), (torch.int64, [1, 2])]
    assert (first[2] == second[2]) == is_reused


def test_a_fork_leaves_the_workers_of_a_dropped_loader_alone(capfd):
    gc.collect()
    gc.disable()
    try:
        list(BOTH.apply(DataLoader(Shifted(0), 4, num_workers=1)))

        def collect(_):
            sys.unraisablehook = sys.__unraisablehook__
            return gc.collect()

        list(DataLoader(Rows(1, collect), num_workers=1))
    finally:
        gc.enable()
    assert "child process" not in capfd.readouterr().err


class Shifted:
    def __init__(self, shift):
        self.shift = shift

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return index + self.shift, os.getpid()


def test_an_equal_dataset_keeps_the_workers_and_another_does_not():
    kind, workers = type(BOTH.apply(DataLoader(Shifted(0), 8, num_workers=1))), []
    for shift in (0, 0, 5):
        ((values, pids),) = kind(Shifted(shift), 8, num_workers=1)
        assert values.tolist() == list(range(shift, shift + 8))
        workers.append(int(pids[0]))
    assert workers[0] == workers[1] != workers[2]


def test_the_collector_leaves_idle_workers_their_queues_until_they_are_told_to_end(monkeypatch):
    gc.collect()
    usual, were_open = torch_internals.shut_down_workers, []

    def shut_down(iterator):
        were_open.extend(queue._close.still_active() for queue in iterator._index_queues)
        usual(iterator)

    assert len(list(BOTH.apply(DataLoader(Shifted(0), 4, num_workers=2)))) == 2
    monkeypatch.setattr(torch_internals, "shut_down_workers", shut_down)
    gc.collect()
    assert were_open == [True, True]


@pytest.mark.programs
def test_idle_workers_leave_no_socket_behind(tmp_path):
    script = """
        import autotune, kit, torch
        plain = kit.DataLoader(kit.Rows(8, lambda index: torch.zeros(2**18)), 2, num_workers=1)
        loader = autotune.LoaderConfig(reuse_workers=True).apply(plain)
        assert len(list(loader)) == 4
    """
    write(tmp_path / "job.py", script)
    with tempfile.TemporaryDirectory() as folder:  # tmp_path is too long for a socket's name
        python("job.py", cwd=tmp_path, TMPDIR=folder)
        assert not [name for name in os.listdir(folder) if name.startswith("pymp-")]


def views_of_one_array(samples):
    array, stacked = np.stack([sample[0] for sample in samples]), default_collate(samples)[1]
    views = [array[:, :-1], array, array, stacked.numpy()]
    return [*map(torch.from_numpy, views), stacked, stacked[1:]]


@pytest.mark.parametrize("config", [BOTH, LoaderConfig(reuse_workers=True)], ids=["slots", "pipe"])
@pytest.mark.parametrize("read", [large, lambda index: (torch.arange(4) + index,) * 2])
def test_parts_share_memory_just_where_torchs_do(config, read):
    def written(loader):
        for batch in loader:
            for number, part in enumerate(batch):
                part += 10**number
            yield [int(part.sum()) for part in batch]

    plain = DataLoader(Rows(8, read), 2, collate_fn=views_of_one_array, num_workers=1)
    assert list(written(config.apply(plain))) == list(written(plain))


@pytest.mark.parametrize("part", [0, 2], ids=["large", "small"])
def test_an_array_outlasts_the_sharing_of_its_tensor(part):
    kept = []
    for batch in BOTH.apply(DataLoader(Rows(24, large), num_workers=1)):
        kept.append((batch[part].numpy(), batch[part].share_memory_()))
    assert [array.max() for array, _ in kept] == list(range(24))


@pytest.mark.parametrize(("part", "most"), [(1, 12), (2, 0)], ids=["large", "small"])
def test_a_kept_part_holds_few_whole_batches(part, most, monkeypatch):
    wholes, frombuffer = [], np.frombuffer

    def noting(*given):
        array = frombuffer(*given)
        wholes.extend([weakref.ref(array)] * (array.nbytes == slots.MAX_BYTES))
        return array

    monkeypatch.setattr(np, "frombuffer", noting)
    loader = LoaderConfig(shared_slots=True).apply(DataLoader(Rows(6, large), num_workers=1))
    kept = [batch[part] for _ in range(8) for batch in loader]
    assert [abs(int(one.max())) for one in kept] == [*range(6)] * 8
    assert len(wholes) > 24 and sum(whole() is not None for whole in wholes) <= most


class Lines(Rows):
    def __getitem__(self, index):
        return int(linecache.getline(self.path, 1))


def test_a_file_that_a_library_has_kept_is_read_again(tmp_path):
    loader = BOTH.apply(DataLoader(data := Lines(2), 2, num_workers=1))
    data.path = str(path := tmp_path / "labels")
    for label in range(3):
        path.write_text(f"{label}\n")
        assert plainly(list(loader)) == [(torch.int64, [label] * 2)]


@pytest.mark.parametrize(
    "init",
    [
        lambda worker: logging.getLogger("reads").addHandler(logging.NullHandler()),
        lambda worker: os.nice(1),
        lambda worker: torch.set_num_interop_threads(1),
    ],
    ids=["a handler", "a priority", "once only"],
)
def test_a_set_up_that_would_pile_up_gets_fresh_workers(init):
    loader = BOTH.apply(DataLoader(Shifted(0), 8, num_workers=1, worker_init_fn=init))
    assert len({int(pids[0]) for _ in range(2) for _, pids in loader}) == 2


def test_idle_workers_are_out_of_the_programs_sight():
    loader = BOTH.apply(DataLoader(Shifted(0), 8, num_workers=1))
    [(_, pids)] = batches = iter(loader)
    batches._shutdown_workers()
    assert pids[0] not in [child.pid for child in multiprocessing.active_children()]
    batches = iter(loader)
    assert pids[0] in [child.pid for child in multiprocessing.active_children()]
    assert len(list(batches)) == 1
    os.kill(int(pids[0]), signal.SIGKILL)
    os.waitid(os.P_PID, int(pids[0]), os.WEXITED | os.WNOWAIT)
    [(values, _)] = loader
    assert values.tolist() == list(range(8))


@pytest.mark.parametrize("config", [BOTH, LoaderConfig(shared_slots=True)])
def test_a_pass_outlives_its_loader(config):
    batches = iter(config.apply(DataLoader(Rows(8, drawn), 4, num_workers=1)))
    gc.collect()
    assert len(list(batches)) == 2


def test_threads_that_begin_passes_at_once_get_slots_of_their_own():
    class Meeting(list):
        def __iter__(self):
            inits.append(loader.worker_init_fn)
            with suppress(threading.BrokenBarrierError):
                both.wait(0.5)
            return super().__iter__()

    both, inits, passes = threading.Barrier(2), [], []
    plain = DataLoader(Rows(16, large), 2, sampler=Meeting(range(16)), num_workers=1)
    loader = LoaderConfig(shared_slots=True).apply(plain)
    # Not an executor's: Python ends a fork of one of those with exit code 1.
    (other := threading.Thread(target=lambda: passes.append(iter(loader)))).start()
    passes.append(iter(loader))
    other.join()
    first, second = ({*loan.stage.lanes[0]} for loan in passes[0].slot_pool._loans)
    assert not first & second and not any(inits)
    for batches in passes:
        assert [row for batch in batches for row in batch[0][:, 0].tolist()] == list(range(16))


def test_a_pass_never_gets_the_samples_of_a_loader_that_shares_its_cache():
    ours = LoaderConfig(sample_cache=True).apply(DataLoader(Rows(64, slow), 4, num_workers=1))
    expected, other = plainly(list(ours)), copy.copy(ours)
    other.__class__ = type(ours)
    vars(other)["dataset"] = Rows(64, lambda index: slow(-1 if index == 42 else index))
    list(other)
    reads, settings = type(ours)._autotune_reads, Settings(sample_cache=True)
    assert reads.store
    later_workers = reads.make_iterator(ours, settings, torch_internals.stock_iterator)
    assert plainly(list(later_workers)) == expected


def test_idle_workers_that_the_program_has_reaped_are_replaced():
    loader = BOTH.apply(DataLoader(Shifted(0), 8, num_workers=1))
    [(_, pids)] = loader
    os.kill(int(pids[0]), signal.SIGKILL)
    os.waitpid(int(pids[0]), 0)
    [(values, _)] = loader
    assert values.tolist() == list(range(8))


def test_idle_workers_end_before_the_program_replaces_itself(tmp_path):
    script = """
        import os, sys
        from torch.utils.data import DataLoader
        from autotune import LoaderConfig

        loader = LoaderConfig(reuse_workers=True).apply(DataLoader(range(4), num_workers=1))
        list(loader)
        count = "import psutil; print(len(psutil.Process().children()))"
        os.execl(sys.executable, sys.executable, "-c", count)
    """
    assert python(write(tmp_path / "train.py", script)).stdout.split() == ["0"]


def test_a_forks_batch_outlasts_a_pass_of_its_parent():
    def hold_a_batch():
        torch.set_num_threads(1)
        batch = next(iter(loader))
        turn.wait(60), turn.wait(60)
        assert batch[0][:, 0].tolist() == [0, 1]

    fork = multiprocessing.get_context("fork")
    loader = LoaderConfig(shared_slots=True).apply(DataLoader(Rows(16, large), 2, num_workers=1))
    turn = fork.Barrier(2)
    assert sum(1 for _ in loader) == 8
    (child := fork.Process(target=hold_a_batch)).start()
    turn.wait(60)
    assert sum(1 for _ in loader) == 8
    turn.wait(60)
    child.join()
    assert child.exitcode == 0


def test_idle_workers_end_with_a_forked_rank():
    def train():
        torch.set_num_threads(1)
        train.loader = BOTH.apply(DataLoader(Shifted(0), 8, num_workers=1))
        [(_, pids)] = train.loader
        worker.value = int(pids[0])

    worker = multiprocessing.RawValue("i", 0)
    (rank := multiprocessing.get_context("fork").Process(target=train)).start()
    rank.join()
    assert worker.value and not psutil.pid_exists(worker.value)


def test_workers_follow_the_programs_logs_and_streams(tmp_path):
    log = logging.getLogger("fold")
    talking = Rows(1, lambda index: log.error("-") or print("+") or index)
    loader = BOTH.apply(DataLoader(talking, 1, num_workers=1))
    for fold in range(2):
        log.addHandler(handler := logging.FileHandler(tmp_path / f"{fold}.log"))
        list(loader)
        log.removeHandler(handler), handler.close()
    for fold in range(2):
        with (tmp_path / f"{fold}.txt").open("w") as file, redirect_stdout(file):
            list(loader)
            assert (tmp_path / f"{fold}.txt").read_text() == "+\n"
    assert [(tmp_path / f"{fold}.log").read_text() for fold in range(2)] == ["-\n"] * 2


def test_a_new_signal_handler_reaches_the_workers():
    is_ignored = Rows(1, lambda _: signal.getsignal(signal.SIGUSR1) == signal.SIG_IGN)
    loader = BOTH.apply(DataLoader(is_ignored, 1, num_workers=1))
    usual = signal.signal(signal.SIGUSR1, signal.SIG_DFL)
    try:
        [before] = loader
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)
        assert [before, *loader] == [False, True]
    finally:
        signal.signal(signal.SIGUSR1, usual)


def test_neither_torchs_signal_handler_nor_a_librarys_logger_costs_the_workers(tmp_path):
    script = """
        import logging, os, autotune
        from torch.utils.data import DataLoader
        plain = DataLoader(range(1), collate_fn=lambda _: os.getpid(), num_workers=1)
        loader, pids = autotune.LoaderConfig(reuse_workers=True).apply(plain), set()
        logging.root.addHandler(handler := logging.StreamHandler())
        for name in "abc":
            pids.update(loader)
            logging.getLogger(name).addHandler(logging.NullHandler())
        handler.setLevel(logging.ERROR)
        print(len(pids), len(pids.union(loader)))
    """
    assert python(write(tmp_path / "train.py", script)).stdout.split() == ["1", "2"]
