"""NVML, by the real library's names."""

import inspect
import os
import re
from types import SimpleNamespace
from unittest import mock

import pynvml
import pytest

from autotune.machine import nvml
from autotune.schema.records import Card


@pytest.fixture
def driver(monkeypatch):
    """Has the names and signatures of the real library."""
    for name in set(re.findall(r"pynvml\.(nvml\w+)", inspect.getsource(nvml))):
        monkeypatch.setattr(pynvml, name, mock.create_autospec(getattr(pynvml, name)))
    pynvml.nvmlDeviceGetMemoryInfo.return_value = pynvml.c_nvmlMemory_t(total=80)
    pynvml.nvmlDeviceGetUtilizationRates.return_value = pynvml.c_nvmlUtilization_t(gpu=25)
    pynvml.nvmlDeviceGetComputeRunningProcesses.return_value = [
        SimpleNamespace(pid=os.getpid(), usedGpuMemory=10),
        SimpleNamespace(pid=1, usedGpuMemory=30),
    ]
    return pynvml


def read_card(name, uuid):
    with nvml.card_reader(name, uuid) as read:
        return read()


def test_the_card_is_found_by_uuid(driver):
    assert read_card("A", "abc") == Card("A", 80, 30, 0.25)
    driver.nvmlDeviceGetHandleByUUID.assert_called_once_with("GPU-abc")


def test_mig_and_wsl_only_lose_figures(driver):
    driver.nvmlDeviceGetHandleByUUID.side_effect = [pynvml.NVMLError_NotFound(), "instance"]
    driver.nvmlDeviceGetUtilizationRates.side_effect = pynvml.NVMLError_NotSupported()
    driver.nvmlDeviceGetComputeRunningProcesses.side_effect = pynvml.NVMLError_NoPermission()
    assert read_card("A", "abc") == Card("A", 80)


def test_a_container_hides_which_process_is_ours(driver):
    driver.nvmlDeviceGetComputeRunningProcesses.return_value[0].pid = -1
    assert read_card("A", "abc").others_bytes is None


def test_no_driver(driver):
    driver.nvmlInit.side_effect = pynvml.NVMLError_LibraryNotFound()
    assert (read_card("A", "abc"), nvml.visible_gpu_name()) == (Card("A"), None)
