"""Reads that use threads or processes of their own, and programs that are short of descriptors."""

import multiprocessing
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch
from numpy.lib.npyio import NpzFile
from torch.utils.data import DataLoader

from autotune.engine.passes import Passes
from autotune.fast.calls.store_files import private_store
from autotune.fast.fast_reads import FastReads
from autotune.fast.library_stage import LibraryStage
from autotune.fast.options import fast_options_of
from autotune.fast.randomness import Draws
from autotune.platform import system
from autotune.schema.records import Settings
from kit import Rows, slow
from search_spaces import SearchSpace


def test_entropy_counts_on_any_thread_of_a_read():
    with (draws := Draws([])).watching():
        (thread := threading.Thread(target=np.random.default_rng)).start()
        thread.join()
    assert draws.happened


@pytest.mark.skipif(not system.FORKS, reason="it needs a fork")
def test_a_pool_that_a_read_starts_leaves_the_other_knobs_open():
    with ThreadPoolExecutor(2) as pool:
        data = Rows(40, lambda index: pool.submit(slow, index).result())
        found = FastReads(fast_options_of(SearchSpace.of("fast"))).survey(DataLoader(data, 4))
    assert found.read_blocked and found.why_no_cache.startswith("reads work on threads that stay")


def test_handing_a_tensor_over_is_no_draw():
    queue = multiprocessing.Queue()
    taker = multiprocessing.Process(target=queue.get)
    taker.start()
    with (draws := Draws([])).watching():
        queue.put(torch.zeros(2))
        taker.join()
    assert not draws.happened and taker.exitcode == 0


def test_a_call_that_is_replaced_can_be_sent_to_a_pool(tmp_path):
    np.savez(tmp_path / "a.npz", a=1)
    usual = NpzFile.__getitem__
    with LibraryStage(private_store(2**20), False).opened(DataLoader([0])):
        assert vars(NpzFile)["__getitem__"] is not usual
        sent = pickle.dumps(NpzFile.__getitem__), ForkingPickler.dumps(partial(usual))
        with np.load(tmp_path / "a.npz") as archive:
            assert archive.__getitem__.__name__ == "__getitem__"
    assert pickle.loads(sent[0]) is pickle.loads(sent[1]).func is usual
    assert not hasattr(ForkingPickler, "reducer_override")


@pytest.mark.parametrize(("unused", "holds_some"), [(40, False), (400, True)])
def test_slots_and_idle_workers_leave_the_program_its_descriptors(unused, holds_some, monkeypatch):
    monkeypatch.setattr(system, "unused_descriptors", lambda: unused)
    loader, passes = DataLoader(Rows(64, int), 2, num_workers=4), Passes(2**28)
    batches = list(passes.open(loader, Settings(shared_slots=True, reuse_workers=True), [], iter))
    assert torch.cat(batches).tolist() == list(range(64))
    lasting = passes._lasting.here()
    assert bool(lasting.workers._idle) == bool(lasting.pool._files) == holds_some
