"""Stages nest by their layers, and a batch comes out of a worker as it went in."""

import pickle
import random

import pytest
import torch
from torch.utils.data import DataLoader

from autotune.engine import sending
from autotune.engine.order import END, EpochOrder
from autotune.engine.stages import Layer, Stage, staged_here, with_stages


class Wrapping(Stage):
    def __init__(self, layer):
        self.layer = layer

    def fetch(self, reads, request, inner):
        return self.layer.name, inner(request)


def test_stages_nest_by_their_layers():
    stages = [Wrapping(Layer.SAMPLES), Wrapping(Layer.TIMING), Wrapping(Layer.LIBRARIES)]
    batches = staged_here(iter(DataLoader(range(2), 2, collate_fn=list)), stages)
    assert list(batches) == [("TIMING", ("LIBRARIES", ("SAMPLES", [0, 1])))]


def test_more_stages_keep_the_users_worker_init_fn():
    inner, outer = Wrapping(Layer.SAMPLES), Wrapping(Layer.TIMING)
    start = with_stages(with_stages(print, inner), outer)
    assert start.user_init is print and start.stages == (outer, inner)


def sent(batch):
    return sending.PipeSending().fetch(None, batch, lambda request: request)


@pytest.mark.parametrize("seed", range(20))
def test_a_batch_arrives_with_its_layouts_and_its_views(seed):
    draw = random.Random(seed)
    dtype = draw.choice([torch.uint8, torch.bfloat16, torch.int64, torch.float32])
    base = torch.arange(120).to(dtype).view(4, 5, 6)
    views = [base.permute(draw.sample(range(3), 3))[draw.randrange(3) :: 2] for _ in range(3)]
    arrived = pickle.loads(pickle.dumps(sent({"views": views, "name": "a"})))
    for ours, theirs in zip(arrived["views"], views, strict=True):
        assert ours.equal(theirs) and (ours.dtype, ours.stride()) == (dtype, theirs.stride())
    assert len({view.untyped_storage().data_ptr() for view in arrived["views"]}) == 1


def test_a_large_batch_is_left_to_torch():
    batch = torch.zeros(sending.SMALL_BATCH + 1, dtype=torch.uint8)
    assert sent(batch) is batch


@pytest.mark.parametrize("lead", [0, 3])
def test_a_sampler_is_asked_no_earlier_than_by_torch(lead):
    asked = []

    def entries():
        for index in range(6):
            asked.append(index)
            yield [index]
        raise KeyError

    order = EpochOrder(object(), entries(), lead)
    for position in range(6):
        order.ask(position)
        assert len(asked) == min(6, position + 1 + lead)
        assert order.confirms(position, [position]) and not order.confirms(position, [9])
    order.ask(6)
    assert order.expected(6) is END
    with pytest.raises(KeyError):
        order.finish()
