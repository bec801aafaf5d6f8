"""Batches that a worker's pipe would change."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from autotune.checks.side_effects import SideEffectCheck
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
