import multiprocessing
import os

# Tests run side by side, and idle OpenMP threads would spin on the cores that the others need.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

import pytest
import quiet_machine
import torch

from autotune.live import head_start
from autotune.measure import estimate

quiet_machine.quiet_trials(estimate)
quiet_machine.move_the_checks(head_start)

# Many tests define their datasets in place. test_start_methods.py covers the other methods.
multiprocessing.set_start_method("fork", force=True)


@pytest.fixture(autouse=True)
def same_threads_afterwards():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@pytest.fixture(params=["child", "here"])
def run_step(request):
    return request.param


@pytest.fixture(autouse=True)
def timings(request, monkeypatch):
    is_real = request.node.get_closest_marker("measured") or "unit" in request.path.parts
    monkeypatch.setenv("TIMINGS", "measured" if is_real else "quiet")
