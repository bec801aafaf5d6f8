"""What reads and batches do that workers would change."""

import queue
import random
from collections import deque
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from autotune.checks import stream_shuffle
from autotune.checks.dataset_profile import profile_dataset
from autotune.checks.side_effects import SideEffectCheck
from autotune.loaders import torch_internals
from autotune.loaders.index_plan import IndexPlan


@pytest.mark.parametrize(
    ("parts", "are_views", "are_swapped"),
    [
        (lambda array: (torch.from_numpy(array), torch.from_numpy(array[1:])), True, False),
        (lambda array: (array, array[1:]), True, False),
        (lambda array: (tensor := torch.from_numpy(array), tensor[1:]), False, False),
        (lambda array: (array.astype(array.dtype.newbyteorder()),), False, True),
    ],
)
def test_what_is_noticed(parts, are_views, are_swapped):
    loader = DataLoader(range(8), 2, collate_fn=lambda rows: parts(np.array(rows * 2)))
    check = SideEffectCheck(loader, IndexPlan.of(loader, list(loader.batch_sampler)))
    check.read_elsewhere(SimpleNamespace(expect=str))
    found = check.outcome(is_a_cache=False, repeats=True, in_training=False)
    assert (found.batches_are_views, found.batches_are_swapped) == (are_views, are_swapped)


class Reads:
    longest = 0

    def __init__(self, read):
        self.read, self.last, self.key, self.bank = read, None, None, deque(maxlen=2)
        self.norm, self.queue = torch.nn.BatchNorm1d(1), queue.Queue()

    def __len__(self):
        return 64

    def __getitem__(self, index):
        return self.read(self, index)


def last_good(self, index):
    try:
        self.last = 1 / (index - 50)
    except ZeroDivisionError:
        print("damaged")
    return self.last


def longest_so_far(self, index):
    self.key = max(index, self.key if self.key is not None else 0)
    return index


def longer_than_the_default(self, index):
    self.longest = max(self.longest, 3)
    return index


def mixed_from_a_bank(self, index):
    self.bank.append(index)
    return sum(self.bank)


def normalised(self, index):
    return self.norm(torch.tensor([[0.0], [1.0 + index]])).detach()


def queued(self, index):
    self.queue.put(index)
    return index


def last_parameter(self, index):
    self.last = 2 * index
    return self.last + 1


def one_shard(self, index):
    if self.key != index // 2:
        self.key, self.last = index // 2, 100 * (index // 2)
    return self.last + index


def profile_of(read):
    loader, threads = DataLoader(Reads(read), 2), torch.get_num_threads()
    plan = IndexPlan.of(loader, list(loader.batch_sampler))
    torch.set_num_threads(2)
    try:
        return profile_dataset(SimpleNamespace(expect=str, send=str), loader, plan, 9, 0.01, True)
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize(
    "read",
    [last_good, longest_so_far, longer_than_the_default, mixed_from_a_bank, normalised, queued],
)
def test_what_one_read_leaves_for_the_next_lasts(read):
    assert profile_of(read).effects.lasting_writes


@pytest.mark.parametrize("read", [last_parameter, one_shard])
def test_what_any_read_would_make_again_does_not(read):
    assert not profile_of(read).effects.lasting_writes


def test_a_sum_that_threads_split_is_noticed():
    values = torch.randn(16, 10**5, generator=torch.Generator().manual_seed(0))
    assert profile_of(lambda _, i: [(row + i).sum() for row in values]).rounds_by_threads
    assert not profile_of(lambda _, i: values[0] + i).rounds_by_threads


class Shuffled(IterableDataset):
    def __init__(self, how):
        self.how = how

    def __iter__(self):
        info, order = get_worker_info(), list(range(200))
        if self.how == "under one seed":
            random.seed(3)
        if self.how in ("first", "under one seed"):
            random.shuffle(order)
        order = order[info.id :: info.num_workers]
        if self.how == "its share":
            random.shuffle(order)
        return (index + (self.how == "never") * random.random() for index in order)


@pytest.mark.parametrize("how", ["first", "under one seed", "its share", "never"])
def test_a_stream_that_shuffles_before_it_splits(how, monkeypatch):
    monkeypatch.setattr(torch_internals.worker, "_worker_info", None)  # so that it is put back
    monkeypatch.setattr(stream_shuffle, "stop_before_writes", str)
    monkeypatch.setattr(torch, "set_num_threads", str)
    loader = DataLoader(Shuffled(how))
    draws = [stream_shuffle.first_draws(None, loader, seat) for seat in stream_shuffle.seats(2)]
    assert (stream_shuffle.judge_draws(*draws).max_workers == 1) == (how == "first")


@pytest.mark.parametrize("is_copied", [False, True])
def test_a_collate_fn_that_pads_the_datasets_own_lists(is_copied):
    def pad(rows):
        for row in rows:
            row += [0] * (max(map(len, rows)) - len(row))
        return torch.tensor(rows)

    rows = [[1] * (1 + index % 5) for index in range(64)]
    loader = DataLoader(Reads(lambda _, i: rows[i][:] if is_copied else rows[i]), 8, collate_fn=pad)
    check = SideEffectCheck(loader, IndexPlan.of(loader, list(loader.batch_sampler)))
    check.read_elsewhere(SimpleNamespace(expect=str))
    found = check.outcome(is_a_cache=False, repeats=True, in_training=True)
    assert bool(found.lasting_writes) != is_copied
