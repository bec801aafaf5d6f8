"""What other systems, builds and devices lack."""

import errno
import os
import re

import pytest
import torch

from autotune.fast.store import SampleStore
from autotune.machine import device
from autotune.platform import files, libc
from kit import ROOT


def test_only_platform_knows_the_system_and_the_bytecode():
    sources = {*(ROOT / "autotune").rglob("*.py")} - {*(ROOT / "autotune/platform").iterdir()}
    pattern = r"sys\.platform|/proc\b|^import dis$|memfd_create|lockf|sched_getaffinity"
    assert not [file for file in sources if re.search(pattern, file.read_text(), re.M)]


def test_a_python_without_memfd_create(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    with open(files.memory_file("a"), "w+b") as file:
        assert file.write(b"a") == 1 and os.fstat(file.fileno()).st_nlink == 0


def test_the_store_fills_on_a_file_system_without_locks(tmp_path, monkeypatch):
    def refuse(*arguments):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(os, "lockf", refuse)
    store = SampleStore.open("a", 10, 2**20, str(tmp_path))
    store.put([(3, 0, [bytes(16)])])
    assert store.get(3, 0) == bytes(16) and not store.is_full


@pytest.mark.parametrize("wanted", [None, "cpu"])
def test_looking_for_a_device_leaves_cudas_driver_alone(wanted, monkeypatch):
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: int(wanted == "cpu"))
    for module in (torch.accelerator, torch.cuda):
        monkeypatch.setattr(module, "is_available", pytest.fail)
    assert not device.open_device(wanted).asynchronous and not device.device_in_use().asynchronous


def test_a_device_whose_streams_cannot_be_waited_for(monkeypatch):
    class Stream:
        def synchronize(self):
            raise RuntimeError("Backend doesn't support synchronizing streams.")

    waited = []
    monkeypatch.setattr(torch.accelerator, "current_stream", lambda target: Stream())
    monkeypatch.setattr(torch.accelerator, "synchronize", waited.append)
    device.Accelerator(torch.device("mps")).synchronize_stream()
    assert waited == [torch.device("mps")]


def test_libcs_generator_is_read_and_put_back():
    rand = libc._library().rand
    state = libc.get_state()
    first = [rand(), rand()]
    assert libc.get_state() != state
    libc.set_state(state)
    assert libc.get_state() == state and [rand(), rand()] == first
