"""The store under kills, full disks and several ranks."""

import multiprocessing
import os
import random
import resource
import signal
import stat
import time

import pytest

from autotune.fast.store import Field, SampleStore
from kit import python, torchrun, wait_for, write


def record(index, size=4096):
    return index, 0, [bytes([index % 251]) * size]


def test_it_keeps_what_fits_and_never_evicts():
    store = SampleStore.open("a", 100, 40_000)
    store.put([record(index) for index in range(20)])
    held = [index for index in range(100) if store.get(index, 0)]
    assert held == list(range(9)) and store.is_full and store.header[Field.END] <= 40_000
    assert store.get(3, 0) == record(3)[2][0] and store.get(3, stamp=1) is None


def test_the_index_takes_eight_bytes_a_sample():
    assert SampleStore.open("a", 10**6, 2**30).header[Field.END] < 8.01 * 10**6


def test_its_file_has_no_name_and_is_private(tmp_path):
    for folder in (None, str(tmp_path)):
        store = SampleStore.open("a", 10, 2**20, folder)
        status = os.fstat(store._descriptor)
        assert stat.S_IMODE(status.st_mode) == 0o600 and status.st_nlink == 0
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("seed", range(4))
def test_a_kill_in_mid_write_tears_no_record_and_holds_no_lock(seed):
    store, size = SampleStore.open("a", 500, 2**27), 2**18

    def fill(first):
        for index in range(first, 499, 2):
            store.put([record(index, size)])

    writers = [multiprocessing.Process(target=fill, args=(first,)) for first in (0, 1)]
    for writer in writers:
        writer.start()
    wait_for(lambda: store.header[Field.HELD])
    time.sleep(random.Random(seed).random() / 100)
    for writer in writers:
        writer.kill()
        writer.join()
    store.put([record(499, 16)])
    found = {index: store.get(index, 0) for index in range(499)}
    assert any(found.values()) and store.get(499, 0)
    assert all(bytes(one) == record(i, size)[2][0] for i, one in found.items() if one)


def test_a_full_disk_only_ends_its_growth(tmp_path):
    store = SampleStore.open("a", 100, 2**20, str(tmp_path))

    def fill():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
        for index in range(10):
            store.put([record(index)])

    writer = multiprocessing.Process(target=fill)
    writer.start()
    writer.join()
    assert writer.exitcode == 0 and store.is_full
    assert [index for index in range(10) if store.get(index, 0)] == [0, 1, 2, 3]


@pytest.mark.programs
def test_two_ranks_fill_one_store_unless_their_data_differs(tmp_path):
    script = """
        import gc
        import torch.distributed as dist
        from fast_kit import Data, Scale, fast, reads_of
        from torch.utils.data import DataLoader

        dist.init_process_group("gloo")
        rank = dist.get_rank()
        for factor, hits in ((1, 0.5), (1 + rank, 0)):
            indices = []
            loader = fast(DataLoader(Data(Scale(factor)), 8, sampler=indices))
            for half in (rank, 1 - rank):
                indices[:] = range(half, 48, 2)
                assert all((x[:, 0] == factor * y).all() for x, y in loader)
                dist.barrier()
            assert abs(reads_of(loader).hit_share - hits) < 0.05, reads_of(loader).hit_share
            dist.barrier()
            del loader
            gc.collect()
            dist.barrier()
        print("both")
    """
    file, path = write(tmp_path / "job.py", script), os.path.dirname(__file__)
    assert python(*torchrun(), file, PYTHONPATH=path).stdout.count("both") == 2
