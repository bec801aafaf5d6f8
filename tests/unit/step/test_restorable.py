"""What is refused before any step runs."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

from autotune.errors import TuneError
from autotune.step import restorable
from autotune.step.state import TrainingState


def check(step, ranks=1):
    group = SimpleNamespace(first=lambda value: value, exchange=lambda value: [value] * ranks)
    restorable.refuse_unless_restorable(TrainingState(step), group)


def test_a_deepspeed_engine_is_refused():
    engine = type("PipelineEngine", (type("DeepSpeedEngine", (nn.Module,), {}),), {})()
    with pytest.raises(TuneError, match=r"DeepSpeed.*step_time"):
        check(lambda batch: engine.train_batch(batch))


def test_a_captured_graph_is_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "CUDAGraph", type("CUDAGraph", (), {}))
    graphs = {8: torch.cuda.CUDAGraph()}
    with pytest.raises(TuneError, match=r"CUDA graph.*step_time"):
        check(lambda batch: graphs[len(batch)].replay())


def test_the_copies_of_a_hosts_ranks_must_fit_together(monkeypatch):
    model = nn.Linear(512, 512, bias=False)
    monkeypatch.setattr(restorable, "free_memory", lambda: (3 * 2**20, ""))
    check(model, ranks=3)
    with pytest.raises(TuneError, match=r"4.* MiB copy on the host for 4 ranks.*step_time"):
        check(model, ranks=4)
