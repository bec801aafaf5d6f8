"""A dataset that is built again counts as the same only where no read could tell them apart."""

import math
import random
import re
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

from autotune.state.values import are_equal


class Data:
    def __init__(self, value):
        self.value, self.method = value, self.read

    def read(self):
        return self.value


def adding(amount):
    return lambda value: value + amount


ALIKE = [
    lambda: [(f"{number}.jpg", number) for number in range(100)],
    lambda: {"root": Path("data"), "rows": np.arange(6), "labels": torch.ones(3)},
    lambda: partial(math.pow, 2),
    lambda: torch.nn.Sequential(torch.nn.ReLU()),
]
UNLIKE = [
    (1, True),
    (0.0, -0.0),
    ([1, 2], (1, 2)),
    ({"a": 1, "b": 2}, {"b": 2, "a": 1}),
    (Path("a"), Path("b")),
    (adding(1), adding(2)),
    (partial(math.pow, 2), partial(math.pow, 3)),
    (torch.half, torch.float),
    (re.compile("a"), re.compile("b")),
    (np.zeros(2, "i4"), np.zeros(2, "f4")),
    (np.eye(2), np.asfortranarray(np.eye(2))),
    (torch.zeros(2, dtype=torch.int16), torch.zeros(2, dtype=torch.bfloat16)),
    (torch.zeros(2, device="meta"), torch.zeros(2, device="meta")),
    (torch.zeros(2).share_memory_(), torch.zeros(2).share_memory_()),
    (random.Random(0), random.Random(0)),
    (type("Kind", (), {})(), type("Kind", (), {})()),
]


@pytest.mark.parametrize("make", ALIKE)
def test_equal_data(make):
    assert are_equal(Data(make()), Data(make()), 1.0)


@pytest.mark.parametrize(("one", "other"), UNLIKE)
def test_what_a_read_could_tell_apart(one, other):
    assert not are_equal(Data(one), Data(other), 1.0)


def test_a_comparison_that_would_cost_too_much_is_not_made():
    assert not are_equal(Data(np.zeros(10**6)), Data(np.zeros(10**6)), 1e-5)
