"""Tuning around an accelerator, on a fake one."""

import time
from unittest import mock

import pytest
import torch
from torch.utils.data import DataLoader, default_collate

import autotune
from kit import FEW, Slow, codes, message, slow_loader, tune

ONE = {"num_workers": 2, "prefetch_factor": 2}


def test_queued_work_is_timed_without_its_warm_up_or_a_wait_at_each_step(gpu):
    def step(batch):
        time.sleep(0.5 if gpu.launches < 2 else 0)
        gpu.launch(0.025)

    result = tune(DataLoader(Slow(seconds=0.001), 8), step, space=ONE)
    timing = result.trials[-1].timing
    assert 0.024 < timing.device < 0.25 and timing.step < timing.device / 2
    assert result.samples_per_second < 1.2 * 8 / 0.025
    assert gpu.synchronizations < gpu.launches and "Fake GPU" in str(result)


def test_pinning_is_chosen_where_copies_gain_from_it(gpu):
    gpu.unpinned_copy_seconds = 0.05
    result = tune(slow_loader(), lambda batch: gpu.copy(batch[0]), space=ONE)
    assert result.config.pin_memory and "blocking-copy" not in codes(result)
    assert {t.settings.pin_memory for t in result.trials if t.stage == "confirm"} == {False, True}


def test_without_a_step_the_copy_is_timed(gpu):
    gpu.unpinned_copy_seconds = 0.05
    assert tune(slow_loader(), None, space=ONE).config.pin_memory


def test_a_pinned_baseline_with_a_blocking_copy(gpu):
    result = tune(slow_loader(pin_memory=True), lambda batch: batch[0].to("meta"))
    assert result.speedup > 1 and "non_blocking=True" in message(result, "blocking-copy")
    assert "to" not in vars(torch.Tensor)


def test_a_collate_fn_that_uses_the_device_stays_in_the_caller(gpu):
    loader = slow_loader(collate_fn=lambda samples: gpu.copy(default_collate(samples)[0]))
    result = tune(loader, space={**FEW, "pin_memory": False})
    assert result.config.num_workers == 0 and "caller-only" in codes(result)


def test_the_batch_size_keeps_headroom_on_the_device(gpu):
    def step(batch):
        gpu.allocate(len(batch[1]) * gpu.capacity // 66)
        gpu.launch(0.02)

    space = {"batch_size": "auto", "num_workers": 1, "prefetch_factor": 2, "pin_memory": False}
    result = tune(DataLoader(Slow(50_000, 0), 8), step, space=space)
    assert result.config.batch_size == 32 and gpu.reserved < gpu.capacity
    assert {"out-of-memory", "learning-rate"} <= codes(result)
    assert "the step reserved 496 MiB" in " ".join(str(result).split())


def test_a_batch_that_never_fits_is_an_error(gpu):
    with pytest.raises(autotune.TuneError, match="smaller batch"):
        tune(slow_loader(), lambda batch: gpu.allocate(2**40))


def test_a_forked_step_cannot_have_the_device(gpu):
    with pytest.raises(autotune.TuneError, match='run_step="here"'):
        tune(slow_loader(), run_step="child", device="cuda")


def test_pinning_is_off_without_an_accelerator():
    result = tune(slow_loader(pin_memory=True), device="cpu", space={"num_workers": 0})
    assert result.config.pin_memory is False and "no-pinning" in codes(result)


def test_a_batch_that_cannot_be_pinned_only_rules_out_pinning(gpu, monkeypatch):
    monkeypatch.setattr(gpu, "pin", mock.Mock(side_effect=RuntimeError("only dense tensors")))
    result = tune(slow_loader(pin_memory=True))
    assert (result.config.num_workers, result.config.pin_memory) == (2, False)
