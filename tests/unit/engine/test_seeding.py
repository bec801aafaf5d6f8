"""A read that turns out to be random is noticed, and its draws are undone."""

import random

import numpy as np
import pytest
import torch

from autotune.engine.seeding import BatchSeeds, generators_of

OWNED = np.random.default_rng(0)


@pytest.mark.parametrize(
    "draw",
    [
        random.random,
        lambda: random.gauss(0, 1),
        np.random.rand,
        np.random.randn,
        OWNED.random,
        lambda: torch.rand(()).item(),
    ],
)
@pytest.mark.parametrize("earlier_draws", [0, 1, 2, 624])
def test_every_kind_of_draw(draw, earlier_draws):
    seeds, drawn = BatchSeeds(generators_of([OWNED])), []
    assert seeds.read_unless_random(int) == [0]
    for _ in range(earlier_draws):  # after an odd number, the next normal one is kept ready
        draw()
    assert seeds.read_unless_random(int) == [0]
    assert seeds.read_unless_random(lambda: drawn.append(draw())) == []
    assert drawn == [draw()]
