"""What a worker may undo, to be as a fresh one."""

import os
import random
import sys
import warnings
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest
import torch

from autotune.engine.starting_point import StartingPoint


class Data:
    def __init__(self):
        self.file = self.pid = None
        self.is_set_up, self.count, self.table = False, 0, np.zeros(3)
        self.library = torch.nn.Identity()

    def __getitem__(self, index):
        return self.file, self.pid, self.is_set_up, self.count, self.table, self.library


def point_of(data):
    return StartingPoint(SimpleNamespace(dataset=data, collate_fn=None), None)


def test_handles_and_a_librarys_notes_are_dropped(tmp_path):
    (path := tmp_path / "rows").touch()
    point = point_of(data := Data())
    data.file, data.pid, data.library.last = path.open("rb"), os.getpid(), [1]
    with pytest.warns(ResourceWarning):
        assert point.go_back(were_tried=True)
    assert data.file is data.pid is None and not hasattr(data.library, "last")


@pytest.mark.parametrize("were_tried", [False, True])
def test_a_number_is_put_back_only_where_that_was_tried(were_tried):
    point = point_of(data := Data())
    data.count = -1
    assert point.go_back(were_tried) == were_tried
    assert data.count == (0 if were_tried else -1)


@pytest.mark.parametrize(
    "write",
    [
        lambda data: setattr(data, "is_set_up", True),
        lambda data: setattr(data, "count", [[1]]),
        lambda data: data.table.fill(1),
    ],
)
def test_any_other_write_lasts(write):
    point = point_of(data := Data())
    write(data)
    assert not point.go_back(were_tried=True)


def test_the_training_process_has_moved_once_its_environment_has(monkeypatch):
    point = point_of(Data())
    assert not point.has_moved()
    monkeypatch.setenv("A_NEW_VARIABLE", "1")
    assert point.has_moved()


def test_a_generators_state_counts_unless_each_batch_seeds_it():
    generator = random.Random(0)
    point = StartingPoint(SimpleNamespace(dataset=[generator], collate_fn=None), None)
    generator.random()
    assert point.has_moved() and not point.has_moved(batches_are_seeded=True)


def test_it_has_moved_once_a_warning_would_raise():
    with warnings.catch_warnings():
        warnings.resetwarnings()
        point = point_of(Data())
        warnings.simplefilter("ignore")
        assert not point.has_moved()
        warnings.filterwarnings("error", "an odd sample")
        assert point.has_moved()


def test_a_module_of_the_users_that_a_read_imports_lasts(monkeypatch):
    point, module = point_of(Data()), ModuleType("labels")
    module.__file__ = "/home/labels.py"
    monkeypatch.setitem(sys.modules, "labels", module)
    assert not point.go_back(were_tried=True)
