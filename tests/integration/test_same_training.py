"""Under `adaptive`, a program that works gives the same results. See docs/safety.md."""

import csv
import functools
import gc
import itertools
import json
import multiprocessing
import os
import random
import signal
import socket
import sqlite3
import subprocess
import sys
import tempfile
import threading
import time
import warnings
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, default_collate, get_worker_info

from autotune.process import openmp
from kit import QUICK_LIVE, Rows, adaptive, slow

pytestmark = pytest.mark.slow


def train(loader, each=lambda number: None):
    seen = []
    for number, batch in enumerate(loader):
        seen += batch.tolist() if torch.is_tensor(batch) else batch
        each(number)
        time.sleep(0.002)
    return seen


def workers(index=None):
    info = get_worker_info()
    return slow(info.num_workers if info else 0, 0.008)


def had_workers(batches):
    """In any of them, since a confirmation may go back to none."""
    return any(counts.any() for _, counts in batches)


@pytest.fixture
def connection():
    """To a server that numbers its replies, as TLS does."""
    near, far = socket.socketpair()

    def serve():
        for number, request in enumerate(iter(lambda: far.recv(8), b"")):
            far.sendall(request + number.to_bytes(8, "big"))

    server = threading.Thread(target=serve)
    server.start()
    with near, far:
        yield near
        near.shutdown(socket.SHUT_WR)
        server.join()


def ask(connection, index):
    connection.sendall(index.to_bytes(8, "big"))
    reply = connection.recv(16)
    return [int.from_bytes(half, "big") for half in (reply[:8], reply[8:])]


@pytest.mark.parametrize("first", [0, 200], ids=["from the start", "by later samples"])
def test_an_open_connection_is_never_used_by_a_fork(connection, first, capsys, monkeypatch):
    monkeypatch.setattr(sys, "hidden", connection, raising=False)  # out of the static check's sight

    def read(index):
        return slow(ask(sys.hidden, index)[1] + first if index >= first else index)

    assert train(adaptive(DataLoader(Rows(240, read), 4))) == list(range(240))
    assert "a connection" in capsys.readouterr().err


def test_samples_from_a_pipe_are_all_there():
    with subprocess.Popen(["seq", "100", "299"], stdout=subprocess.PIPE, bufsize=0) as feeder:
        loader = DataLoader(Rows(200, lambda index: slow(int(feeder.stdout.read(4)))), 4)
        assert train(adaptive(loader)) == list(range(100, 300))


def test_a_file_that_only_later_samples_read_on_in(tmp_path):
    (tmp_path / "data").write_bytes(bytes(range(150, 240)))
    descriptor = os.open(tmp_path / "data", os.O_RDONLY)
    data = Rows(240, lambda index: slow(index if index < 150 else os.read(descriptor, 1)[0]))
    assert train(adaptive(DataLoader(data, 4))) == list(range(240))
    os.close(descriptor)


def test_the_report_names_the_cause_the_gain_the_fix_and_the_override(capsys):
    sizes = []

    def collate(rows):
        sizes.append(len(rows))
        return default_collate(rows)

    train(adaptive(DataLoader(Rows(200), 4, collate_fn=collate)))
    said = capsys.readouterr().err
    assert sizes == [4] * 50
    for part in ("Reads write to sizes", "x as fast (estimated)", "Return such", "workers anyway"):
        assert part in said


def test_an_attribute_that_the_script_looks_at_after_each_read():
    class Remembering(Rows):
        def __getitem__(self, index):
            self.latest = index
            return slow(index)

    data, seen = Remembering(200), []
    train(adaptive(DataLoader(data, 4)), lambda number: seen.append(data.latest))
    assert seen == list(range(3, 200, 4))


@pytest.mark.parametrize("note", ["set", "message", "flag", "file"])
def test_what_one_rare_read_notes_is_kept(note, tmp_path):
    class Noting(Rows):
        def __init__(self):
            super().__init__(240)
            self.bad, self.errors, self.failed = set(), {}, False
            self.log = (tmp_path / "log").open("w") if note == "file" else None

        def __getitem__(self, index):
            if index == 170:
                self.failed = note == "flag"
                self.bad.update([index] * (note == "set"))
                self.errors.update({index: "damaged"} if note == "message" else {})
                self.log and self.log.write("skipped")
            return slow(index, 0.008)

    data = Noting()
    train(adaptive(DataLoader(data, 4)))
    assert data.bad or data.errors or data.failed or (data.log and data.log.tell())


class Measures(Rows):
    def __init__(self, first):
        super().__init__(200)
        self.first, self.sizes_by_id = first, {}

    def __getitem__(self, index):
        if index >= self.first:
            self.sizes_by_id[index] = {"size": np.array([index, 2])}
        return slow(index)

    def evaluate(self):
        return sorted(self.sizes_by_id)


@pytest.mark.parametrize("first", [0, 170], ids=["by all", "by a few"])
def test_what_reads_note_for_another_method_is_kept(first):
    train(adaptive(DataLoader(data := Measures(first), 4)))
    assert data.evaluate() == list(range(first, 200))


def test_what_reads_note_in_an_array_of_the_scripts_is_kept():
    class Filling(Rows):
        def __getitem__(self, index):
            self.into[index] = index
            return slow(index)

    data, features = Filling(200), torch.zeros(200, 40)
    data.into = features
    train(adaptive(DataLoader(data, 4)))
    assert features[:, 0].tolist() == list(range(200))


@pytest.mark.parametrize("is_in_place", [True, False])
def test_a_rare_write_to_the_datasets_own_cache_lasts(is_in_place):
    class Caching(Rows):
        def __getitem__(self, index):
            if index not in self.in_memory:
                self.in_memory[index] = None, {"boxes": torch.tensor([index])}
            _, target = self.in_memory[index]
            if index == 170:
                target["boxes"] = (target["boxes"].add_ if is_in_place else target["boxes"].add)(
                    1000
                )
            return slow(target["boxes"].item())

    def run(wrap):
        (data := Caching(200)).in_memory = {}
        loader = wrap(DataLoader(data, 4))
        return [train(loader) for _ in range(2)]

    assert run(adaptive) == run(lambda loader: loader)


@pytest.mark.parametrize(
    ("kind", "kept_from", "drawn_from"),
    [
        (OrderedDict, 0, 0),
        (OrderedDict, 140, 140),
        *((kind, 0, 140) for kind in (dict, list, "lru_cache")),
        (dict, 100, 140),
        (dict, 0, None),
        ("lru_cache", 0, None),
    ],
)
def test_a_draw_that_the_datasets_own_cache_keeps_is_not_drawn_again(kind, kept_from, drawn_from):
    class Noisy(Rows):
        def load(self, index):
            """Most draws leave no mark on the sample."""
            draws = drawn_from is not None and index >= drawn_from
            return torch.tensor((random.random() if draws else 1.0) * (index >= 140))

        cached = functools.lru_cache(None)(load)

        def label(self, index):
            if kind == "lru_cache":
                return self.cached(index)
            if self.cache[index] is None if kind is list else index not in self.cache:
                self.cache[index] = self.load(index)
            return self.cache[index]

        def __getitem__(self, index):
            label = self.label(index).item() if index >= kept_from else 0.0
            return (label, random.random()), workers()

    data = Noisy(160)
    data.cache = {list: [None] * 160, OrderedDict: OrderedDict()}.get(kind, {})
    loader = adaptive(DataLoader(data, 4))
    epochs = [list(loader) for _ in range(2)]
    first, second = (torch.cat([labels for (labels, _), _ in epoch]) for epoch in epochs)
    assert first.any() and first.equal(second)
    assert drawn_from is not None or had_workers(epochs[0] + epochs[1])


@pytest.mark.parametrize("room", [16, None])
@pytest.mark.parametrize("samples_a_result", [1, 40])
def test_a_rare_write_to_a_result_of_an_lru_cache_lasts(room, samples_a_result):
    def run(wrap):
        class Caching(Rows):
            @functools.lru_cache(room)  # noqa: B019
            def shard(self, number):
                return np.zeros(40)

            def __getitem__(self, index):
                shard = self.shard(index // samples_a_result)
                if index == 170:
                    shard += 1
                return slow(shard[0])

        loader = wrap(DataLoader(Caching(200), 4))
        return [train(loader) for _ in range(2)]

    assert run(adaptive) == run(lambda loader: loader)


@pytest.mark.parametrize("is_a_count", [False, True])
def test_a_part_that_a_read_adds_to_a_librarys_cached_result(is_a_count):
    def run(wrap):
        parse = functools.lru_cache(None)(json.loads)

        def read(index):
            row = parse(f'{{"index": {index}}}')
            if index == 170:
                row["seen"] = row.get("seen", 0) + 1 if is_a_count else 1
            return row.get("seen", 0), workers()

        loader = wrap(DataLoader(Rows(200, read), 4))
        epochs = [list(loader) for _ in range(2)]
        return [[seen.tolist() for seen, _ in one] for one in epochs], had_workers(epochs[-1])

    seen, has_workers = run(adaptive)
    assert seen == run(lambda loader: loader)[0] and has_workers != is_a_count


@pytest.mark.parametrize("rows", [200, 20_000], ids=["digested whole", "checked by rows"])
def test_a_rare_write_to_what_reads_load_once_lasts(rows):
    class Lazy(Rows):
        boxes = None

        def __getitem__(self, index):
            if self.boxes is None:
                self.boxes = np.ones((rows, 40))
            box = self.boxes[index]
            if index == 170:
                box *= 2
            return slow(box[0])

    loader = adaptive(DataLoader(Lazy(200), 4))
    assert [train(loader)[170] for _ in range(3)] == [2, 4, 8]


@pytest.mark.parametrize("kept_in", ["an attribute", "an lru_cache"])
@pytest.mark.parametrize("space", ["default", "fast"])
def test_what_reads_load_once_is_not_loaded_anew_by_workers(tmp_path, kept_in, space):
    path = tmp_path / "labels.npy"

    @functools.lru_cache
    def labels():
        return np.load(path)

    class Lazy(Rows):
        labels = None

        def __getitem__(self, index):
            if kept_in == "an attribute" and self.labels is None:
                self.labels = np.load(path)
            return [(labels() if self.labels is None else self.labels)[index], workers()]

    loader, seen = adaptive(DataLoader(data := Lazy(120), 4), space=space), []
    for epoch in range(5):
        np.save(path, np.full(120, epoch))
        if epoch == 3:
            data.labels = labels.cache_clear()
        batches = list(loader)
        seen.append(set(torch.cat([label for label, _ in batches]).tolist()))
    assert seen == [{0}, {0}, {0}, {3}, {3}] and had_workers(batches)


def found_by_the_checks(loader):
    return [finding.code for finding in loader._autotune_tuner.checks.clearance.findings]


@pytest.mark.parametrize("space", ["default", "fast"])
@pytest.mark.parametrize("make", [random.Random, np.random.default_rng])
def test_reads_that_draw_from_a_generator_of_their_own_get_workers(make, space):
    def run(**knobs):
        generator = make(0)
        data = Rows(120, lambda index: (generator.random(), workers()))
        loader = adaptive(DataLoader(data, 4), space=knobs or space)
        batches = [batch for _ in range(3) for batch in loader]
        assert "shared-generator" in found_by_the_checks(loader)
        return batches

    batches = run()
    drawn = torch.cat([values for values, _ in batches])
    assert len(drawn.unique()) == 360 and had_workers(batches)
    assert drawn.equal(torch.cat([values for values, _ in run(num_workers=[1, 2])]))


def test_more_generators_than_a_batch_can_seed_keep_workers_out():
    generators = tuple(tuple(random.Random(9 * m + n) for n in range(9)) for m in range(9))
    data = Rows(120, lambda index: (generators[index // 14][index % 9].random(), workers()))
    assert not had_workers(list(loader := adaptive(DataLoader(data, 4))))
    assert "repeated-augmentation" in found_by_the_checks(loader)


def test_a_temporary_file_of_a_first_read_makes_its_folder_no_input():
    def read(index):
        tempfile.TemporaryFile().close()
        return workers()

    def step(number):
        os.utime(tempfile.gettempdir())

    loader = adaptive(DataLoader(Rows(240, read), 4), space="fast")
    assert any(train(loader, step)) and "changed-in-loop" not in found_by_the_checks(loader)


def test_a_handle_that_belongs_to_one_thread_gets_workers(monkeypatch):
    class Querying(Rows):
        database = None

        def __getitem__(self, index):
            self.database = self.database or sqlite3.connect(":memory:")
            return self.database.execute("select ?", [workers()]).fetchone()[0]

    def on_another_thread(count, work):
        return ThreadPoolExecutor(1).submit(work).result() if count == 3 else work()

    monkeypatch.setattr(openmp, "threads_before_the_fork", lambda: 3)
    monkeypatch.setattr(openmp, "with_threads", on_another_thread)
    assert any(train(adaptive(DataLoader(Querying(240), 4))))


def test_a_batch_of_ints_and_floats_gets_workers():
    def read(index):
        return torch.tensor(index / 4 if index % 2 else index), workers()

    batches = list(adaptive(DataLoader(Rows(240, read), 4)))
    values = torch.cat([values for values, _ in batches]).tolist()
    assert values == [n / 4 if n % 2 else n for n in range(240)] and had_workers(batches[30:])


def test_what_reads_print_comes_out_in_its_place(capsys):
    data = Rows(240, lambda index: print(index) or workers())
    assert train(adaptive(DataLoader(data, 4)), lambda number: print("step"))[-1] > 0
    expected = [word for at in range(0, 240, 4) for word in (*map(str, range(at, at + 4)), "step")]
    assert capsys.readouterr().out.split() == expected


def test_a_reads_warning_reaches_the_loop():
    def read(index):
        if index == 230:
            warnings.warn("an odd sample", stacklevel=1)
        return workers()

    with pytest.warns(UserWarning, match="an odd sample") as caught:
        assert train(adaptive(DataLoader(Rows(240, read), 4)), lambda number: None)[-1] > 0
    assert sum("odd" in str(one.message) for one in caught) == 1


def test_the_loops_own_frames_are_no_part_of_a_read():
    batches = iter(adaptive(DataLoader(Rows(400, lambda index: slow(index, 0.008)), 4)))
    list(batches)
    names = " ".join(part.name for part in batches._tuner.checks.profile.reads.parts)
    assert "slow" in names and "Epochs" not in names


class Example:
    pass


@pytest.mark.parametrize("kind", [Example, dict])
def test_batches_that_hold_the_datasets_own_objects(kind):
    examples = [kind() for _ in range(2000)]
    sampler = range(100, 340)
    loader = DataLoader(
        Rows(2000, lambda i: slow(examples[i])), 4, sampler=sampler, collate_fn=list
    )
    for batch in adaptive(loader):
        for example in batch:
            (example if kind is dict else vars(example))["seen"] = True
    assert all(one if kind is dict else vars(one) for one in examples[100:340])


@pytest.mark.parametrize("given", [0, 1])
def test_a_batch_size_that_the_loop_raises(given):
    def sizes(loader):
        found = []
        for batch in loader:
            found.append(batch.tolist())
            loader.batch_sampler.batch_size = 4 if len(found) < 50 else 8
        return found

    plain, tuned = (DataLoader(Rows(400), 4, num_workers=given) for _ in range(2))
    assert sizes(adaptive(tuned)) == sizes(plain)


@pytest.mark.parametrize("table", ["by name", "tensor"])
def test_one_relabelled_sample(table):
    labels = torch.zeros(2000) if table == "tensor" else {str(i): 0 for i in range(300)}
    key, first = (int, 1700) if table == "tensor" else (str, 0)
    data = Rows(2000, lambda index: slow(int(labels[key(index)]), 0.008))

    def relabel(number):
        if number == 40:
            (labels.data if table == "tensor" else labels)[key(first + 220)] = 7

    loader = DataLoader(data, 4, sampler=range(first, first + 240))
    assert sum(train(adaptive(loader), relabel)) == 7


@pytest.mark.parametrize("kind", [TimeoutError, KeyboardInterrupt])
def test_an_error_from_a_signal_handler_reaches_the_loop_which_may_go_on(kind, capsys):
    def interrupt(number, frame):
        raise kind

    trainer, is_first = os.getpid(), multiprocessing.Semaphore()

    def read(index):
        if index == 160 and is_first.acquire(block=False):
            time.sleep(1)  # until the loop waits for this batch
            os.kill(trainer, signal.SIGUSR1)
            time.sleep(0.5)
        return slow(index, 0.008)

    usual = signal.signal(signal.SIGUSR1, interrupt)
    gc.disable()  # Python drops an error that is raised inside a collection or a finaliser
    try:
        space = {"num_workers": 2, "prefetch_factor": 2}
        batches, seen = iter(adaptive(DataLoader(Rows(240, read), 4), space=space)), []
        with pytest.raises(kind):
            for batch in batches:
                seen += batch.tolist()
    finally:
        gc.enable()
        signal.signal(signal.SIGUSR1, usual)
    assert (seen + train(batches))[-70:] == list(range(170, 240))
    assert "going back" not in capsys.readouterr().err


def test_a_collate_fn_that_fills_one_buffer():
    buffer = np.zeros(4)

    def collate(rows):
        buffer[: len(rows)] = rows
        return torch.from_numpy(buffer)

    assert train(adaptive(DataLoader(Rows(200), 4, collate_fn=collate))) == list(range(200))


def test_a_change_that_no_attribute_shows_is_found_by_a_fresh_read(capsys):
    limit = csv.field_size_limit()
    data = Rows(100_000, lambda index: (csv.field_size_limit() - limit, workers()))
    # Any later switch of settings would see the change by itself.
    steady = {"live_max_trials": 2, "confirm_cost": 0, "confirm_savings": 0, "drift_seconds": 1e9}
    policy = replace(QUICK_LIVE, audit_seconds=1, audit_cost=1, **steady)
    batches = iter(adaptive(DataLoader(data, 4), _policy=policy))
    assert any(counts[0] for _, counts in itertools.islice(batches, 100))
    csv.field_size_limit(limit + 1)
    assert any(slow(values[0]) and not counts[0] for values, counts in batches)
    assert "fresh read" in capsys.readouterr().err


def test_what_reads_do_not_use_may_change():
    class Trainer:
        def __init__(self):
            self.steps, self.model, self.scale = 0, torch.nn.Linear(1, 1), 1

        def collate(self, rows):
            return torch.tensor(rows) * self.scale

        def step(self, number):
            self.steps += 1
            torch.nn.init.ones_(self.model.weight)

    trainer = Trainer()
    loader = adaptive(DataLoader(Rows(240, workers), 4, collate_fn=trainer.collate))
    assert train(loader, trainer.step)[-1] > 0


def test_caches_and_scratch_values_keep_the_gain():
    class Sharded(Rows):
        def __init__(self):
            super().__init__(240)
            self.shard, self.rows, self.decoded = 0, list(range(40)), {}

        def __getitem__(self, index):
            if index // 40 != self.shard:
                self.shard = index // 40
                self.rows = list(range(40 * self.shard, 40 * self.shard + 40))
            self.angle = random.random()
            self.decoded.setdefault(index, torch.zeros(2))
            return workers() + 0 * self.rows[index % 40]

    assert train(adaptive(DataLoader(Sharded(), 4)))[-1] > 0


def test_a_shared_counter_that_no_sample_depends_on_keeps_the_gain():
    counter = multiprocessing.Value("i", 0)

    def read(index):
        with counter.get_lock():
            counter.value += 1
        return workers()

    assert train(adaptive(DataLoader(Rows(240, read), 4)))[-1] > 0 and counter.value == 240


def test_a_pool_that_the_script_starts_between_epochs(capsys):
    with ThreadPoolExecutor(2) as pool:
        data = Rows(160, lambda index: pool.submit(slow, index).result())
        loader = adaptive(DataLoader(data, 4))
        for _ in range(2):
            assert train(loader) == list(range(160))
            data[0], data[1]
    assert "fork-unsafe" in capsys.readouterr().err


def test_a_later_batch_that_cannot_be_sent():
    data = Rows(200, lambda index: slow(index) if index != 150 else lambda: 150)
    assert len(train(adaptive(DataLoader(data, 4, collate_fn=list)))) == 200


def test_added_workers_are_invisible(tmp_path):
    class Garbage:
        def __del__(self):
            (tmp_path / f"finalised {os.getpid()}").touch()

    def read(index):
        gc.collect(0)
        return workers(), os.getpid()

    gc.disable()
    cycle = Garbage()
    cycle.itself, cycle = cycle, None
    usual = signal.signal(signal.SIGUSR1, lambda *_: (tmp_path / "handled").touch())
    encoder = subprocess.Popen(["cat"], stdin=subprocess.PIPE)
    children = multiprocessing.active_children()
    try:
        batches = iter(adaptive(DataLoader(Rows(4000, read), 4)))
        worker = next(int(pids[0]) for counts, pids in batches if counts[0])
        os.kill(worker, signal.SIGUSR1)
        encoder.communicate(timeout=60)
        assert multiprocessing.active_children() == children
        assert all(counts[0] for counts, _ in itertools.islice(batches, 40))
        assert {file.name for file in tmp_path.iterdir()} <= {f"finalised {os.getpid()}"}
    finally:
        signal.signal(signal.SIGUSR1, usual)
        gc.enable()


def test_a_warning_on_captured_output_is_no_use_of_a_file():
    def read(index):
        if workers():
            print("a damaged sample", file=sys.stderr, flush=True)
        return slow(workers())

    assert train(adaptive(DataLoader(Rows(400, read), 4)))[-1]


def test_a_loaders_finaliser_runs_once_at_its_end():
    finalised = []

    class Closing(DataLoader):
        def __del__(self):
            finalised.append(True)

    loader = adaptive(Closing(Rows(160), 4))
    assert train(loader) == list(range(160)) and not finalised
    del loader
    assert finalised == [True]


def test_an_iterator_for_each_step_starts_no_workers():
    class Lazy(Rows):
        def __getitem__(self, index):
            # So that workers start before the first batch.
            self.handle = vars(self).get("handle") or os.open(__file__, os.O_RDONLY)
            return workers()

    loader = adaptive(DataLoader(Lazy(400), 4))
    assert [bool(next(iter(loader))[0]) for _ in range(6)] == [True] * 2 + [False] * 4
    assert train(loader)[-1] > 0


def noise(index):
    rare = random.random() if index % 50 == 49 else 0
    return index + torch.rand((), dtype=torch.float64) + np.random.rand() + rare


def rarely_noisy(index):
    return index + (random.random() if index % 50 == 10 else 0.0)


def seed_by_count(worker):
    np.random.seed(get_worker_info().num_workers + worker)


@pytest.mark.parametrize(
    ("read", "options"),
    [
        (noise, {}),
        (rarely_noisy, {}),
        (noise, {"num_workers": 1, "worker_init_fn": seed_by_count}),
        (noise, {"num_workers": 1, "persistent_workers": True}),
    ],
)
def test_a_seeded_program_repeats_whatever_is_picked(read, options):
    def program(seconds):
        torch.manual_seed(0), random.seed(0), np.random.seed(0)
        data = Rows(240, lambda index: slow(read(index), seconds) if seconds else read(index))
        loader = adaptive(DataLoader(data, 4, **options))
        return [train(loader) for _ in range(2)], torch.rand(()), random.random()

    first = program(0.0)
    assert first == program(0.004) and first[0][0] != first[0][1]


@pytest.mark.parametrize("given", [0, 1])
def test_ranks_stay_apart_and_draws_keep_their_distribution(given):
    def draws(rank):
        def by_rank(worker):
            torch.manual_seed(get_worker_info().seed + 1000 * rank)

        torch.manual_seed(0 if given else rank)
        data = Rows(600, lambda index: slow(torch.rand((), dtype=torch.float64)))
        return train(adaptive(DataLoader(data, 4, num_workers=given, worker_init_fn=by_rank)))

    both = draws(0) + draws(1)
    assert len(set(both)) == 1200
    assert np.abs(np.sort(both) - np.linspace(0, 1, 1200)).max() < 0.06


@pytest.mark.parametrize("rows", [240, 40], ids=["later", "during the search"])
def test_persistent_workers_that_miss_a_change_are_reported(rows, capsys):
    data = Rows(rows)
    loader = adaptive(DataLoader(data, 4, num_workers=1, persistent_workers=True))
    train(loader)
    data.read = abs
    for _ in range(3):
        train(loader)
    assert "stale-workers: The loop changes dataset.read" in capsys.readouterr().err


def test_batches_that_grow_get_a_shorter_queue():
    class Resized(Rows):
        size = 16

        def __getitem__(self, index):
            return torch.zeros(self.size, dtype=torch.uint8), slow(workers(), 0.01)

    def queued(size):
        data.size = size
        batches = iter(loader)
        return [batches._segments[0].settings.queued for _ in batches]

    data = Resized(160)
    loader = adaptive(DataLoader(data, 2), memory_limit="150MiB")
    assert max(queued(2**20) + queued(2**20)) >= 6
    assert max(queued(12 * 2**20)) * 24 < 150 - 24


@pytest.mark.parametrize("taken", [0, 30], ids=["unused", "with added workers"])
def test_an_iterator_that_a_worker_inherits_goes_on_as_torchs(taken):
    def run(wrap):
        torch.manual_seed(0)
        inner = iter(wrap(DataLoader(Rows(100, lambda i: slow((i, torch.rand(1)), 0.008)), None)))
        before = [next(inner)[0] for _ in range(taken)]
        outer = DataLoader(Rows(8, lambda _: next(inner)), None, num_workers=2)
        torch.manual_seed(1)
        in_workers = [(index, draw.item()) for index, draw in outer]
        return in_workers, before + [index for index, _ in inner]

    assert run(adaptive) == run(lambda loader: loader)


def test_reads_that_take_from_another_loader_stay_in_this_process():
    inner = iter(adaptive(DataLoader(range(120), None)))
    assert train(adaptive(DataLoader(Rows(120, lambda _: slow(next(inner))), 4))) == [*range(120)]


def test_added_workers_that_the_program_kills_and_reaps_lose_no_batch():
    seen, killed = [], set()
    for indices, pids in adaptive(DataLoader(Rows(800, lambda i: (slow(i), os.getpid())), 4)):
        seen += indices.tolist()
        if not killed and (pid := int(pids[0])) != os.getpid():
            killed.add(pid)
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
    assert killed and seen == list(range(800))


def test_a_batch_of_mixed_types_gets_the_wider_one():
    def read(index):
        return torch.tensor(index / 3, dtype=torch.double if index % 4 else torch.float), workers()

    batches = list(adaptive(DataLoader(Rows(400, read), 4)))
    assert {values.dtype for values, _ in batches} == {torch.double} and batches[-1][1].all()
