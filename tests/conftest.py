import multiprocessing
import os

# Tests run side by side, and idle OpenMP threads would spin on the cores that the others need.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

import pytest
import torch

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
