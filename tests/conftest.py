import multiprocessing
import os

# Tests run side by side, and idle OpenMP threads would spin on the cores that the others need.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

import pytest
import torch

from autotune.records import Effort
from autotune.search import finals, search
from fake_device import FakeDevice

# Many tests define their datasets in place. test_start_methods.py covers the other methods.
multiprocessing.set_start_method("fork", force=True)


@pytest.fixture(autouse=True)
def short_trials(monkeypatch):
    """Tests check behaviour, so they need less precision than users do."""
    monkeypatch.setattr(search, "QUICK", Effort(0.08, 0.2, 0.1))
    monkeypatch.setattr(search, "CAREFUL", Effort(0.12, 0.25, 0.1))
    monkeypatch.setattr(finals, "EXTRA_RUNS_UNTIL", 0.0)
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@pytest.fixture(params=["child", "here"])
def run_step(request):
    return request.param


@pytest.fixture
def gpu(monkeypatch):
    return FakeDevice().install(monkeypatch)
