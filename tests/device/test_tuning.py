"""`tune` around an accelerator."""

import itertools
import os
import queue
import threading
import time
from contextlib import nullcontext

import pytest
import simdev
import torch
from torch.utils.data import DataLoader, TensorDataset, default_collate

import autotune
from autotune.machine.device import Accelerator
from autotune.schema.records import Card
from kit import (
    FEW,
    FailsInWorkers,
    Rows,
    Slow,
    Training,
    codes,
    message,
    slow,
    slow_loader,
    tune,
    wait_for,
)

ONE = {"num_workers": 2, "prefetch_factor": 2}
SIZES = {"batch_size": "auto", "num_workers": 1, "prefetch_factor": 2, "pin_memory": False}


def hold(count):
    return torch.empty(count, dtype=torch.uint8, device="sim")


def test_training_on_the_device_is_bit_identical_afterwards():
    def losses(tuned):
        training, loader = Training("sim"), slow_loader(pin_memory=True)
        if tuned:
            assert {trial.state for trial in tune(loader, training.step).trials} == {"ok"}
        return [training.step(batch).item() for batch in itertools.islice(loader, 8)]

    assert losses(tuned=True) == losses(tuned=False)


@pytest.mark.measured
def test_queued_work_is_timed_without_its_warm_up_or_a_wait_at_each_step(device):
    def step(batch):
        time.sleep(0.5 if device.launches < 2 else 0)
        simdev.launch(0.025)
        hold(1)

    result = tune(DataLoader(Slow(seconds=0.001), 8), step, space=ONE)
    timing = result.trials[-1].timing
    assert 0.024 < timing.device < 0.25 and timing.step < timing.device / 2
    assert result.samples_per_second < 1.2 * 8 / 0.025
    assert device.synchronizations < device.launches and "Simulated device" in str(result)


def test_pinning_is_chosen_where_copies_gain_from_it(device, loaders_pin):
    device.unpinned_copy_seconds = 0.05
    result = tune(slow_loader(), lambda batch: batch[0].to("sim", non_blocking=True), space=ONE)
    assert result.config.pin_memory and "blocking-copy" not in codes(result)
    assert {t.settings.pin_memory for t in result.trials if t.stage == "confirm"} == {False, True}


def test_without_a_step_the_copy_is_timed(device, loaders_pin):
    device.unpinned_copy_seconds = 0.05
    assert tune(slow_loader(), None, space=ONE).config.pin_memory


@pytest.mark.parametrize("step", [None, lambda batch: batch[0].float().to("sim")])
def test_a_device_without_float64(device, step):
    device.refuses_float64 = True
    loader = DataLoader(Rows(2000, lambda index: slow((0.5, index))), 8)
    assert {trial.state for trial in tune(loader, step).trials} == {"ok"}


def test_a_pinned_baseline_with_a_blocking_copy():
    result = tune(
        slow_loader(pin_memory=True),
        lambda batch: batch[0].to("sim"),
        space={**FEW, "pin_memory": True},
    )
    assert result.speedup > 1 and "non_blocking=True" in message(result, "blocking-copy")
    assert "to" not in vars(torch.Tensor)


def test_a_collate_fn_that_uses_the_device_stays_in_the_caller():
    loader = slow_loader(collate_fn=lambda samples: default_collate(samples)[0].to("sim"))
    result = tune(loader, space={**FEW, "pin_memory": False})
    assert result.config.num_workers == 0 and "caller-only" in codes(result)


class Moving(DataLoader):
    def __iter__(self):
        return ({"x": x.to("sim")} for x, _ in super().__iter__())


class ReadsAhead:
    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        moved = ({"x": batch.pop(0).to("sim")} for batch in self.loader)
        return (batch for batch, _ in itertools.pairwise(moved))


class Preloads(ReadsAhead):
    def __iter__(self):
        torch.empty(0, device="sim")
        return iter([{"x": x.to("sim")} for x, _ in self.loader])


class AugmentsOnAThread(ReadsAhead):
    def __init__(self, loader):
        self.loader, self.generator, self.seen = loader, torch.Generator(), []

    def __iter__(self):
        def produce():
            for x, _ in self.loader:
                self.seen.append(len(x))
                ready.put({"x": (x + torch.rand((), generator=self.generator)).to("sim")})
            ready.put(None)

        torch.empty(0, device="sim")
        ready = queue.Queue(4)
        threading.Thread(target=produce, name="producer", daemon=True).start()
        return iter(ready.get, None)


def test_a_wrapper_keeps_its_state_and_leaves_no_thread():
    loader = AugmentsOnAThread(slow_loader())
    before = loader.generator.get_state()
    assert tune(loader).config.num_workers == 2
    assert torch.equal(before, loader.generator.get_state()) and not loader.seen
    wait_for(lambda: all(thread.name != "producer" for thread in threading.enumerate()), 20)


def test_a_wrapper_that_reads_its_whole_epoch_first_comes_to_an_end():
    assert {trial.state for trial in tune(Preloads(DataLoader(Slow(160), 8))).trials} == {"ok"}


@pytest.mark.parametrize(
    "make",
    [
        lambda: Moving(Slow(), 8),
        lambda: ReadsAhead(slow_loader()),
        lambda: (
            lambda num_workers=0, prefetch_factor=None: Moving(Slow(), 8, num_workers=num_workers)
        ),
    ],
)
def test_a_loader_that_moves_its_batches_gets_workers(make):
    def step(batch):
        assert batch["x"].device.type == "sim"
        time.sleep(0.002)

    result = tune(make(), step)
    assert result.config.num_workers == 2 and {trial.state for trial in result.trials} == {"ok"}
    step(next(iter(result.loader)))


@pytest.mark.parametrize("view", [lambda tensor: tensor, lambda tensor: tensor[8:].numpy()])
def test_a_dataset_in_pinned_memory_stays_in_the_caller(view):
    table = view(torch.rand(20_000, 8).pin_memory())
    result = tune(DataLoader(Rows(4000, lambda index: slow(table[index])), 8))
    assert result.config.num_workers == 0 and "pinned memory" in message(result, "caller-only")


def test_pinned_memory_that_no_read_uses_costs_no_workers():
    data = Slow()
    data.class_weights = torch.ones(8).pin_memory()
    assert tune(DataLoader(data, 8)).config.num_workers == 2


def test_a_dataset_on_the_device_stays_in_the_caller():
    result = tune(DataLoader(TensorDataset(torch.rand(4000, 4).to("sim")), 8))
    assert result.config.num_workers == 0 and "caller-only" in codes(result)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_worker_that_exits_quietly_under_the_real_step_is_a_crash_and_no_hang():
    caller = os.getpid()
    data = FailsInWorkers(lambda: os.getppid() == caller and os._exit(0))
    result = tune(DataLoader(data, 8), space={**FEW, "pin_memory": True})
    assert {t.state for t in result.trials} == {"ok", "crashed"} and not result.config.num_workers


@pytest.mark.measured
def test_the_batch_size_keeps_headroom_on_the_device(device):
    def step(batch):
        hold(len(batch[1]) * device.capacity // 66)
        simdev.launch(0.02)

    result = tune(DataLoader(Slow(50_000, 0), 8), step, space=SIZES)
    assert result.config.batch_size == 32 and device.reserved < device.capacity
    assert {"out-of-memory", "learning-rate"} <= codes(result)
    assert "the step reserved 496 MiB" in " ".join(str(result).split())


def test_a_batch_that_does_not_fit_is_not_held_against_its_workers(device):
    def step(batch):
        hold(len(batch[1]) * device.capacity // 20)
        time.sleep(0.04)

    result = tune(slow_loader(), step, space={**FEW, "batch_size": [8, 32], "pin_memory": False})
    assert result.config.num_workers == 2 and "out-of-memory" in codes(result)


@pytest.mark.measured
def test_running_out_of_memory_in_a_backward_pass(device):
    training = Training("sim")

    def step(batch):
        needed = len(batch[1]) * device.capacity // 50
        hook = training.model[0].weight.register_hook(lambda grad: hold(needed).numel() and None)
        with hook:
            training.step(batch)
        simdev.launch(0.02)

    before = training.model[3].weight.cpu()
    result = tune(DataLoader(Slow(50_000, 0), 8), step, space=SIZES)
    assert result.config.batch_size == 32 and "sim out of memory" in message(
        result, "out-of-memory"
    )
    assert torch.equal(before, training.model[3].weight.cpu())
    assert training.model[3].weight.grad is None


@pytest.mark.measured
def test_the_workspace_of_a_first_step_is_not_part_of_the_peak(device):
    shapes = set()

    def step(batch):
        hold(len(batch[1]) * device.capacity // 50)
        if len(batch[1]) not in shapes:  # as cuDNN does, it tries an algorithm that takes all
            hold(device.capacity - device.allocated)
            shapes.add(len(batch[1]))
        simdev.launch(0.02)

    result = tune(DataLoader(Slow(50_000, 0), 8), step, space=SIZES)
    assert result.config.batch_size == 32
    assert "the step reserved 655 MiB" in " ".join(str(result).split())


def test_a_batch_that_never_fits_is_an_error():
    with pytest.raises(autotune.TuneError, match="smaller batch"):
        tune(slow_loader(), lambda batch: hold(2**40))


def test_utilisation_is_read_while_the_work_goes_on(monkeypatch, device):
    seen = [device.synchronizations]

    def step(batch):
        simdev.launch(0.01)
        seen[0] = device.synchronizations

    def read():
        return Card("card", utilisation=0.75 if seen[0] == device.synchronizations else 0.0)

    monkeypatch.setattr(Accelerator, "card_reader", lambda self: nullcontext(read))
    assert "75% busy" in " ".join(str(tune(slow_loader(), step, space=ONE)).split())


def test_a_forked_step_cannot_have_the_device():
    with pytest.raises(autotune.TuneError, match='run_step="here"'):
        tune(slow_loader(), run_step="child", device="sim")


def test_pinning_is_off_for_a_step_on_the_cpu():
    result = tune(slow_loader(pin_memory=True), device="cpu", space={"num_workers": 0})
    assert result.config.pin_memory is False and "no-pinning" in codes(result)


class Unpinnable:
    def __init__(self, samples):
        self.batch = default_collate(samples)

    def pin_memory(self):
        raise RuntimeError("cannot pin this: only dense CPU tensors can be pinned")


def test_a_batch_that_cannot_be_pinned_only_rules_out_pinning():
    loader = slow_loader(pin_memory=True, collate_fn=Unpinnable)
    result = tune(loader)
    assert (result.config.num_workers, result.config.pin_memory) == (2, False)
