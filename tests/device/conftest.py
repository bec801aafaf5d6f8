"""These tests have an accelerator, which a process cannot be rid of: `make test-device`."""

import gc

import pytest
import simdev
import torch


@pytest.fixture(autouse=True)
def device():
    gc.collect()
    torch.empty(0, device="sim")
    simdev.reset()
    yield simdev.state
    torch.accelerator.synchronize()


@pytest.fixture
def where():
    return {"device": "sim"}


@pytest.fixture
def loaders_pin():
    if torch.__version__ < (2, 7):
        pytest.skip("this torch's DataLoader pins only for CUDA")
