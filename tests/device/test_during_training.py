"""`adaptive` around an accelerator."""

import itertools
import os

import pytest
import simdev
import torch
from torch.utils.data import DataLoader, get_worker_info

import autotune
from autotune.live import segment
from autotune.platform import mappings
from autotune.result import load_run
from kit import Rows, Slow, adaptive, slow


def test_pinning_is_tuned_too(device, loaders_pin):
    device.unpinned_copy_seconds = 0.03
    loader = autotune.adaptive(DataLoader(Slow(4000), 2, num_workers=2))
    for batch in itertools.islice(loader, 1000):
        batch[0].to("sim", non_blocking=True)
        if batch[0].is_pinned():
            break
    assert batch[0].is_pinned()


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
@pytest.mark.parametrize("code", [0, 1])
def test_a_worker_that_dies_under_a_pin_thread_loses_nothing(code, capfd, monkeypatch):
    monkeypatch.setattr(segment, "HANG_SECONDS", 10**6)

    def read(index):
        if get_worker_info() and get_worker_info().id and index > 300:
            os._exit(code)
        return slow(torch.full((8,), index))

    loader = adaptive(DataLoader(Rows(1200, read), 8, num_workers=1, pin_memory=True))
    assert [int(row[0]) for batch in loader for row in batch] == list(range(1200))
    assert "going back to your loader's own settings" in capfd.readouterr().err


def test_a_dataset_in_pinned_memory_gets_no_workers(capfd):
    table = torch.arange(800).pin_memory()
    loader = adaptive(DataLoader(Rows(800, lambda index: slow(table[index])), 8))
    assert torch.cat(list(loader)).tolist() == list(range(800))
    assert "pinned memory" in capfd.readouterr().err


@pytest.mark.parametrize("non_blocking", [False, True])
def test_loading_overlaps_queued_work(tmp_path, non_blocking):
    """Reads that keep a file open cannot be timed without workers, so that speed is modelled."""
    opened = {}

    def read(index):
        opened.setdefault(os.getpid(), None) or opened.update({os.getpid(): open(__file__)})  # noqa: SIM115
        return slow(torch.ones(8), 0.004)

    for batch in autotune.adaptive(DataLoader(Rows(1200, read), 8), cache=tmp_path):
        batch.to("sim", non_blocking=non_blocking)
        simdev.launch(0.06)
    run = load_run(*tmp_path.iterdir())
    timing = run.trials[-1].timing
    assert timing.step < timing.device / 3 and run.yours.replayed
    assert 0.75 < run.yours.samples_per_second / run.recommended.samples_per_second < 1.25


def test_pinned_memory_is_not_copied_for_a_fork():
    pinned = torch.empty(2**26, dtype=torch.uint8).pin_memory()
    assert pinned.data_ptr() in [mapping.start for mapping in mappings.shared_mappings()]
    copied = [mapping.start for mapping, *_ in mappings.MappingCopies()._copies]
    assert pinned.data_ptr() not in copied
