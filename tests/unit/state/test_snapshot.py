"""Looking into the user's objects: it sees writes, and never raises, loops or changes them."""

import array
import collections
import io
import random
import threading
import types

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, Subset

from autotune.checks.epoch_changes import epoch_hook, other_change
from autotune.loaders.batches import digest, size_of
from autotune.loaders.describe import all_transforms_of, describe, is_shuffled
from autotune.loaders.reachable import is_users_file
from autotune.measure.memory_growth import python_objects
from autotune.state.snapshot import Snapshot, objection
from autotune.state.trace import Inputs, Tracer
from autotune.state.walk import ReadWalk
from autotune.state.writes import WriteJudge
from autotune.step.state import TrainingState


class Holder:
    def __init__(self, held, length=100):
        self.held, self.length, self.unused = held, length, 0

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.held


def snapshot_of(loader, **options):
    return Snapshot(ReadWalk(loader), **options)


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
    Touchy.touched, state = 0, snapshot_of(loader, with_shared=True)
    describe(loader), all_transforms_of(loader.dataset), is_shuffled(loader)
    epoch_hook(loader), other_change(loader), python_objects(loader.dataset)
    TrainingState(lambda batch: held).counters(), size_of([held])
    assert not Touchy.touched and not state.changes()
    assert digest([held]) == digest([held])
    assert type(held) is not collections.defaultdict or not held


def test_a_tensor_can_still_be_resized():
    tensor = torch.ones(4)
    snapshot_of(DataLoader(Holder(tensor))), digest(tensor)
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
    state = snapshot_of(DataLoader(data))
    write(data)
    assert state.changes()[:1] == ([path] if path else [])
    assert not state.changes()


class Note:
    def __init__(self, value=0):
        self.value = value


def local():
    held = threading.local()
    held.value = 0
    return held


DEEP = {
    "one value of a large array": (lambda: np.zeros((300, 300)), lambda t: t.put(45_678, 1)),
    "a read-only view": (lambda: np.broadcast_to(np.zeros(9), (2, 9)), lambda t: t.base.put(7, 1)),
    "a tensor, through NumPy": (lambda: torch.zeros(90_000), lambda t: t.numpy().put(45_678, 1)),
    "bfloat16": (lambda: torch.zeros(99, dtype=torch.bfloat16), lambda t: t.data[77].add_(1)),
    "an array of objects": (lambda: np.array(["a"] * 99, object), lambda t: t.put(77, "b")),
    "lists in an array": (lambda: np.array([[0], [0, 0]], object), lambda t: t[1].append(1)),
    "a long list": (lambda: [("a", 0)] * 9999, lambda t: t.__setitem__(7777, ("a", 1))),
    "an equal value of another type": (lambda: [1] * 99, lambda t: t.__setitem__(77, 1.0)),
    "any key": (lambda: {(i, "a"): 0 for i in range(999)}, lambda t: t.update({(777, "a"): 1})),
    "a renamed key": (lambda: {"a": 0}, lambda t: t.update(b=t.pop("a"))),
    "annotations": (lambda: [{"a": [[0]]} for _ in range(99)], lambda t: t[77]["a"][0].append(1)),
    "records": (lambda: [Note() for _ in range(99)], lambda t: setattr(t[77], "value", 1)),
    "a set": (lambda: set(range(99)), lambda t: t.symmetric_difference_update({7, 999})),
    "an object from C": (lambda: array.array("i", range(99)), lambda t: t.__setitem__(77, 1)),
    "a file in memory": (lambda: io.BytesIO(b"a"), lambda t: t.write(b"b")),
    "a library's private part": (lambda: collections.UserList(), lambda t: setattr(t, "_a", 1)),
    "a view of a dict": (lambda: {"a": [0]}.values(), lambda t: next(iter(t)).append(1)),
    "a thread's own": (local, lambda t: setattr(t, "value", 1)),
}


class Valued(Holder):
    def __getitem__(self, index):
        return getattr(self.held, "value", self.held)


@pytest.mark.parametrize(("make", "write"), DEEP.values(), ids=DEEP)
def test_all_of_a_value_is_seen(make, write):
    data = Valued(make())
    state = snapshot_of(DataLoader(data))
    assert not state.changes() and not state.walk.unchecked
    write(data.held)
    assert state.changes()[0].startswith("dataset.held") and not state.changes()


@pytest.mark.parametrize("seed", range(20))
def test_a_write_anywhere_in_a_random_structure_is_seen(seed):
    draw, places = random.Random(seed), []

    def build(depth):
        length = draw.choice([1, 3, 40] if depth < 2 else [1, 2])
        kind = draw.choice([list, dict, Note, np.zeros][: 4 if depth else 3])
        if kind is np.zeros or depth == 3:
            places.append(numbers := np.zeros(length) if kind is np.zeros else [0] * length)
            return numbers
        members = [build(depth + 1) for _ in range(length)]
        return dict(enumerate(members)) if kind is dict else kind(members)

    state = snapshot_of(DataLoader(Valued(build(0))))
    for numbers in draw.choices(places, k=5):
        numbers[draw.randrange(len(numbers))] += 1
        assert state.changes() and not state.changes()


def test_a_name_is_no_use():
    class Transposing(Holder):
        def __getitem__(self, index):
            return self.held.T

    globals()["T"] = Note()
    state = snapshot_of(DataLoader(Transposing(np.ones(2))))
    globals()["T"] = Note()
    assert not state.changes()


def test_what_cannot_be_checked_is_named():
    assert "dataset.held" in objection(ReadWalk(DataLoader(Holder(i for i in "ab"))), 100)
    large = ReadWalk(DataLoader(Holder(np.zeros(2**25, "B"))))
    assert "checking dataset.held" in objection(large, 0.01) and not objection(large, 1)


class Indexing:
    __init__ = Holder.__init__

    def __len__(self):
        return len(self.held)

    def __getitem__(self, index):
        return self.held[index * 5 % len(self.held)]


TABLES = [np.zeros((9000, 40)), torch.zeros(9000, 40), [{"label": [0]} for _ in range(9000)]]


@pytest.mark.parametrize("table", [*TABLES, dict(enumerate(TABLES[2]))], ids=type)
def test_a_table_that_is_only_indexed_is_checked_by_the_rows_that_were_read(table):
    dataset = ConcatDataset([Holder(0, 10), Subset(Indexing(table), range(500, 600))])
    tracer = Tracer(walk := ReadWalk(DataLoader(dataset)), static_data=False)
    assert not objection(walk, 0)

    def manifest(index):
        with tracer.opened(), tracer.tracing(inputs := Inputs()):
            dataset[index]
        return tracer.manifest_of(inputs)

    used, other = manifest(10), manifest(11)
    row = table[2500]
    (row["label"] if isinstance(row, dict) else row)[-1] += 1
    assert tracer.changed_table(used).endswith(".held") and not tracer.changed_table(other)
    assert dataset.datasets[1].dataset.held is table


class Blurring(Indexing):
    def __getitem__(self, index):
        torch.zeros(1).data.copy_(torch.ones(1))
        return self.data[index]


@pytest.mark.parametrize(("zeros", "is_a_table"), [(np.zeros, True), (torch.zeros, False)])
def test_a_member_that_a_table_lacks_shows_a_namesake(zeros, is_a_table):
    (dataset := Blurring(range(4))).data = zeros((5000, 100))
    assert bool(ReadWalk(DataLoader(dataset)).tables) == is_a_table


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


def test_nor_is_what_pip_has_put_in_another_folder(tmp_path, monkeypatch):
    (info := tmp_path / "lib-1.0.dist-info").mkdir()
    (info / "RECORD").write_text("lib/io/read.py,sha256=a,1\nsingle.py,,\n../../bin/tool,,\n")
    monkeypatch.syspath_prepend(tmp_path)
    names = ["lib/io/read.py", "single.py", "library/data.py", "train.py"]
    assert [is_users_file(str(tmp_path / name)) for name in names] == [False, False, True, True]
