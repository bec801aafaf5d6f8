"""The file behind `call_cache` and `--keep`."""

import multiprocessing
import os
import random
import shutil
import stat
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.lib.npyio import NpzFile
from torch.utils.data import DataLoader
from typer.testing import CliRunner

from autotune.cli import app
from autotune.fast.calls import answers
from autotune.fast.calls.store_files import kept_store, private_store
from autotune.fast.library_stage import LibraryStage
from autotune.live.shortcuts import LiveShortcuts
from autotune.platform import files
from autotune.schema.records import Shortcuts
from autotune.state.files import UNTRUSTED, settled_signature_of
from kit import FIXTURES, Rows, adaptive, wait_for
from search_spaces import SearchSpace


def key(number):
    return random.Random(number).getrandbits(128)


def value(number):
    return np.full(1 + number * 7919 % 5000, number, np.int32)


def fill(store, numbers):
    for number in numbers:
        store.put(key(number), value(number), [number], 10)


def whole_entries(store, numbers):
    found = {number: entry for number in numbers if (entry := store.get(key(number)))}
    for number, (array, note) in found.items():
        assert note == [number] and np.array_equal(array, value(number))
    return len(found)


def test_a_full_store_keeps_what_it_has():
    fill(store := private_store(2**20), range(200))
    assert store.is_full and whole_entries(store, range(40)) == 40
    assert whole_entries(store, range(200)) < 200


@pytest.mark.parametrize("is_kept", [False, True])
def test_writers_that_are_killed_leave_no_torn_value(tmp_path, is_kept, monkeypatch):
    monkeypatch.setattr(files, "_WORTH_MAPPING", 10_000)
    store = kept_store(str(tmp_path), 2**28) if is_kept else private_store(2**28)
    numbers = range(9000)
    for turn in range(6):
        parts = [numbers[1500 * turn + half :: 2] for half in (0, 1)]
        writers = [multiprocessing.Process(target=fill, args=(store, part)) for part in parts]
        for writer in writers:
            writer.start()
        wait_for(lambda first=parts[0][10 * turn]: store.get(key(first)))
        for writer in writers:
            writer.kill()
            writer.join()
    assert whole_entries(store, numbers) > 100 and not store.counts["damaged"]


@pytest.mark.parametrize("is_kept", [False, True])
def test_threads_of_two_processes_keep_every_entry(tmp_path, is_kept):
    store = kept_store(str(tmp_path), 2**28) if is_kept else private_store(2**28)

    def fill_and_read(first):
        fill(store, range(first, 2400, 8))
        return whole_entries(store, range(first, 2400, 8))

    def on_threads(firsts):
        with ThreadPoolExecutor(4) as pool:
            assert sum(pool.map(fill_and_read, firsts)) == 1200

    other = multiprocessing.Process(target=on_threads, args=(range(4),))
    other.start()
    on_threads(range(4, 8))
    other.join()
    assert whole_entries(store, range(2400)) == 2400


def test_a_fork_does_not_inherit_another_threads_turn():
    store, is_held, is_forked = private_store(2**20), threading.Event(), threading.Event()

    def hold():
        with files.locked(store._descriptor):
            is_held.set()
            is_forked.wait()

    threading.Thread(target=hold).start()
    is_held.wait()
    writer = multiprocessing.Process(target=fill, args=(store, range(3)))
    writer.start()
    is_forked.set()
    writer.join()
    assert whole_entries(store, range(3)) == 3


@pytest.mark.parametrize("workers", [0, 2])
def test_each_loader_counts_its_own_calls(tmp_path, workers, monkeypatch):
    monkeypatch.setattr(answers, "WORTH_A_HIT", (-1, 0))
    np.savez_compressed(file := tmp_path / "a.npz", **{f"r{n}": np.ones(9) for n in range(6)})
    wait_for(lambda: settled_signature_of(str(file), waits=False) != UNTRUSTED)
    space = {"call_cache": True}
    loaders = [
        adaptive(DataLoader(Rows(rows, read), num_workers=workers, in_order=False), space=space)
        for rows, read in (
            (4, lambda index: np.load(file)[f"r{index}"][0]),
            (2, lambda index: np.load(file)[f"r{4 + index}"][0]),
        )
    ]
    for loader in (*loaders, *loaders, loaders[0]):
        list(loader)
    counts = [loader._autotune_tuner.shortcuts.untuned.call_counts() for loader in loaders]
    assert [(one["new"], one["hits"]) for one in counts] == [(4, 8), (2, 2)]


def test_the_reported_size_counts_a_file_that_samples_share_once(tmp_path, monkeypatch):
    monkeypatch.setattr(answers, "WORTH_A_HIT", (-1, 0))
    np.savez_compressed(file := tmp_path / "a.npz", whole=np.ones(100_000))
    wait_for(lambda: settled_signature_of(str(file), waits=False) != UNTRUSTED)
    plain = DataLoader(Rows(100, lambda index: np.load(file)["whole"][index]), 4)
    shortcuts = LiveShortcuts(SearchSpace(call_cache=True))
    list(shortcuts.open_untuned(plain, iter, None))
    shortcuts.reads = shortcuts.untuned
    guess = Shortcuts(rows=100, calls=("NpzFile",), sample_bytes=800_000)
    assert shortcuts.as_stored(guess).sample_bytes == 8000


@pytest.mark.parametrize("seed", range(5))
def test_damage_costs_only_entries(tmp_path, seed):
    fill(kept_store(str(tmp_path), 2**22), range(100))
    [file], draw = tmp_path.iterdir(), random.Random(seed)
    content = bytearray(file.read_bytes())
    for _ in range(300):
        content[draw.randrange(len(content))] ^= 1 << draw.randrange(8)
    file.write_bytes(content[: draw.randrange(len(content)) if seed % 2 else None])
    store = kept_store(str(tmp_path), 2**22)
    assert whole_entries(store, range(100)) < 100
    fill(store, range(100, 110))
    assert whole_entries(store, range(100, 110)) == 10


def test_the_command_shows_it_and_clears_nothing_else(tmp_path):
    fill(store := kept_store(str(tmp_path), None), range(3))
    store.save_counts()
    [file] = tmp_path.iterdir()
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    (tmp_path / "mine.store").touch()
    assert "It holds 3 results" in CliRunner().invoke(app, ["store", str(tmp_path)]).stdout
    CliRunner().invoke(app, ["store", str(tmp_path), "--clear"])
    assert os.listdir(tmp_path) == ["mine.store"]


def test_version_1_opens_whole(tmp_path):
    shutil.unpack_archive(FIXTURES / "store-v1.zip", tmp_path)
    assert whole_entries(kept_store(str(tmp_path), None), range(3)) == 3


def test_a_full_store_fills_on_once_it_has_grown():
    fill(store := private_store(2**20), range(200))
    store.save_counts()
    assert store.is_full
    store.grow_to(2**22)
    store.counts["full"] += 1
    store.save_counts()
    fill(store, range(200))
    assert not store.is_full and whole_entries(store, range(200)) == 200


def test_loaders_on_two_threads_leave_no_patch_behind():
    usual, both = vars(NpzFile)["__getitem__"], threading.Barrier(2)
    stages = [LibraryStage(private_store(2**20), False) for _ in range(2)]
    is_in, is_out = threading.Event(), threading.Event()

    def first():  # it begins first, and ends first
        stages[0].fetch(loader, None, lambda _: (is_in.set(), both.wait()))
        is_out.set()

    loader, thread = DataLoader([0]), threading.Thread(target=first)
    thread.start()
    is_in.wait()
    stages[1].fetch(loader, None, lambda _: (both.wait(), is_out.wait()))
    thread.join()
    assert vars(NpzFile)["__getitem__"] is usual
