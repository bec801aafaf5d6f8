"""Looking into the user's objects: it sees writes, and never raises, loops or changes them."""

import collections
import types

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, Subset

from autotune.checks.epoch_changes import epoch_hook, other_change
from autotune.loaders.batches import digest, size_of
from autotune.loaders.describe import all_transforms_of, describe, is_shuffled
from autotune.loaders.reachable import is_users_file
from autotune.loaders.read_state import ReadState
from autotune.loaders.read_writes import WriteJudge
from autotune.loaders.sample_rows import SampleRows
from autotune.measure.memory_growth import python_objects
from autotune.step.state import TrainingState


class Holder:
    def __init__(self, held, length=100):
        self.held, self.length, self.unused = held, length, 0

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.held


class Touchy:
    touched = 0

    def __getattribute__(self, name):
        if name == "__class__":  # which `isinstance` asks any object for
            return Touchy
        Touchy.touched += 1
        raise KeyError(name)

    def __call__(self):
        raise AssertionError

    __eq__ = __len__ = __iter__ = __bool__ = __call__
    __hash__ = None


class Record(dict):
    __getattr__ = dict.__getitem__


class Endless(list):
    def __iter__(self):
        raise AssertionError


def knot():
    members = [types.SimpleNamespace() for _ in range(30)]
    for member in members:
        member.others = list(members)
    return members


@pytest.mark.parametrize(
    "make",
    [
        Touchy,
        knot,
        lambda: Record(rows=[1]),
        lambda: Endless([1, 2]),
        lambda: collections.defaultdict(list),
        lambda: torch.nested.nested_tensor([torch.ones(1), torch.ones(2)], layout=torch.jagged),
        lambda: torch.ones(2, 2).to_sparse(),
        lambda: torch.ones(2, device="meta"),
        lambda: torch.nn.LazyLinear(2),
        lambda: np.empty(2, object),
        lambda: {(1, 2): 3, None: float("nan")},
    ],
)
def test_any_object_may_be_looked_at(make):
    held = make()
    loader = DataLoader(Holder(held), 2, collate_fn=lambda batch: held)
    Touchy.touched, state = 0, ReadState(loader, with_shared=True)
    describe(loader), all_transforms_of(loader.dataset), is_shuffled(loader)
    epoch_hook(loader), other_change(loader), python_objects(loader.dataset)
    TrainingState(lambda batch: held).counters(), size_of([held])
    assert not Touchy.touched and not state.changes()
    assert digest([held]) == digest([held])
    assert type(held) is not collections.defaultdict or not held


def test_a_tensor_can_still_be_resized():
    tensor = torch.ones(4)
    ReadState(DataLoader(Holder(tensor))), digest(tensor)
    assert len(tensor.resize_(4000)) == 4000


@pytest.mark.parametrize(
    ("held", "write", "path"),
    [
        (1, lambda data: setattr(data, "held", 2), "dataset.held"),
        ([1], lambda data: data.held.append(2), "dataset.held"),
        ([1], lambda data: data.held.clear(), "dataset.held"),
        ({"a": [1]}, lambda data: data.held["a"].__setitem__(0, 2), "dataset.held['a'][0]"),
        (np.zeros(9), lambda data: data.held.put(4, 1), "dataset.held"),
        (torch.zeros(10**6), lambda data: data.held[777_777].add_(1), "dataset.held"),
        (torch.nn.Dropout(), lambda data: data.held.eval(), "dataset.held.training"),
        (1.5, lambda data: setattr(data, "held", 3 / 2), None),
        (1, lambda data: setattr(data, "unused", 2), None),
    ],
)
def test_a_write_is_named(held, write, path):
    data = Holder(held)
    state = ReadState(DataLoader(data))
    write(data)
    assert state.changes()[:1] == ([path] if path else [])
    assert not state.changes()


def test_a_look_does_not_grow_with_the_dataset():
    def probes(length):
        held = [[0] * length, np.zeros(length), dict.fromkeys(range(length))]
        return len(ReadState(DataLoader(Holder(held, length))).walk.probes)

    assert probes(2000) == probes(1_000_000)


@pytest.mark.parametrize(
    "table", [[0.5] * 5000, np.zeros((5000, 40)), [{"label": 0} for _ in range(5000)]], ids=type
)
def test_a_write_to_one_row_shows_in_the_batch_that_has_it(table):
    dataset = ConcatDataset([Holder(0, 10), Subset(Holder(table, 5000), range(2000, 3000))])
    loader = DataLoader(dataset, 2)
    rows = SampleRows(loader, ReadState(loader).walk.tables)
    before = [rows.checksums(entry) for entry in ([5, 510], [5, 511])]
    if isinstance(table[2500], dict):
        table[2500]["label"] = 1
    else:
        table[2500] = 1.5
    assert rows.checksums([5, 510]) != before[0] and rows.checksums([5, 511]) == before[1]


@pytest.mark.parametrize(
    ("held", "read", "lasts"),
    [
        ([0], lambda held, index: held.__setitem__(0, held[0] + 1), True),
        ([], lambda held, index: held.append(index), True),
        (set(), lambda held, index: held.add(index), True),
        ({}, lambda held, index: held.setdefault(index, len(held)), True),
        ([0], lambda held, index: held.__setitem__(0, index), False),
        ({}, lambda held, index: held.setdefault(index, torch.ones(2)), False),
        ({}, lambda held, index: held.setdefault("handle", object()), False),
    ],
    ids=["counter", "log", "seen", "vocabulary", "scratch", "cache", "handle"],
)
def test_which_writes_of_reads_last(held, read, lasts):
    judge = WriteJudge(DataLoader(Holder(held)))
    for group in ([1, 2], [50, 99]):

        def read_all(group=group):
            for index in group:
                read(held, index)

        read_all()
        judge.observe(read_all)
    assert bool(judge.lasting()) == lasts and judge.paths


@pytest.mark.parametrize(
    ("file", "is_own"),
    [
        ("/home/me/.local/lib/python3.11/site-packages/datasets/table.py", False),
        ("/usr/lib/python3/dist-packages/PIL/Image.py", False),
        ("/home/me/project/data.py", True),
    ],
)
def test_packages_of_any_environment_are_not_the_users_code(file, is_own):
    assert is_users_file(file) == is_own
