"""For torchrun: `parallel_job.py KIND...` tunes each kind of parallel job, trains it, and compares
its weights with those of an untuned twin."""

import sys
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

from autotune.step.parallel import can_recover
from autotune.step.state import TrainingState
from kit import FEW, Slow, codes, tune

FITS = 20  # samples


class Hungry(nn.Module):
    """Runs out of memory in mid-backward. `when` says in which of a size's steps."""

    def __init__(self, when):
        super().__init__()
        self.when, self.has_room = when, False

    def forward(self, x):
        def take_memory(gradient):
            STEPS[len(x)] = STEPS.get(len(x), 0) + 1
            if len(x) > FITS and STEPS[len(x)] >= self.when and not self.has_room:
                raise torch.OutOfMemoryError("out of memory")

        x.register_hook(take_memory)
        return x


STEPS = {}


def parts(fails_in_step=1):
    STEPS.clear()
    torch.manual_seed(0)
    layers = nn.Linear(4, 8), Hungry(fails_in_step), nn.BatchNorm1d(8), nn.Dropout(0.2)
    return nn.Sequential(*layers, nn.Linear(8, 2)), Slow(160, 0.012)


def stepper(model):
    optimizer = torch.optim.Adam(model.parameters())

    def step(batch):
        optimizer.zero_grad()
        model(batch[0]).square().mean().backward()
        optimizer.step()
        time.sleep(0.05)

    return step


def sharded_loader(data):
    data.seconds = 0.0  # the step's own time then makes a larger batch worth a trial
    return DataLoader(data, 8, sampler=DistributedSampler(data))


def ddp(fails_in_step=1, **options):
    model, data = parts(fails_in_step)
    return model, sharded_loader(data), stepper(DistributedDataParallel(model, **options))


def power_sgd():
    from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import (
        PowerSGDState,
        powerSGD_hook,
    )

    model, data = parts()
    wrapped = DistributedDataParallel(model)
    state = PowerSGDState(None, start_powerSGD_iter=4, min_compression_rate=0.5)
    wrapped.register_comm_hook(state, powerSGD_hook)
    return model, sharded_loader(data), stepper(wrapped)


def fsdp():
    from torch.distributed.fsdp import fully_shard

    model, data = parts()
    model[1].has_room = dist.get_rank() == 0  # so it would wait for the other
    whole = TrainingState(model).saved_bytes()
    mesh = dist.device_mesh.init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (model[0], model[4], model):
        fully_shard(module, mesh=mesh)
    assert TrainingState(model).saved_bytes() < 0.7 * whole
    optimizer = torch.optim.Adam(model.parameters())
    model.steps = 0

    def step(batch):
        model.steps += 1
        model.set_requires_gradient_sync(model.steps % 4 == 0)
        model(batch[0]).square().mean().backward()
        if model.steps % 4 == 0:
            optimizer.step()
            optimizer.zero_grad()
        time.sleep(0.05)

    return model, sharded_loader(data), step


def accelerate():
    from accelerate import Accelerator

    accelerator, (model, data) = Accelerator(cpu=True, gradient_accumulation_steps=3), parts()
    optimizer = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 2)
    prepared = accelerator.prepare(model, optimizer, schedule, DataLoader(data, 8, shuffle=True))
    wrapped, optimizer, schedule, loader = prepared

    def step(batch):
        with accelerator.accumulate(wrapped):
            accelerator.backward(wrapped(batch[0]).square().mean())
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()

    return model, loader, step


def fabric():
    from lightning.fabric import Fabric

    fabric, (model, data) = Fabric(accelerator="cpu", strategy="ddp", devices=2), parts()
    fabric.launch()
    wrapped, optimizer = fabric.setup(model, torch.optim.Adam(model.parameters()))

    def step(batch):
        optimizer.zero_grad()
        fabric.backward(wrapped(batch[0]).square().mean())
        optimizer.step()

    return model, fabric.setup_dataloaders(DataLoader(data, 8, True, num_workers=1)), step


KINDS = {
    "static-graph": lambda: ddp(static_graph=True),
    "static-graph-later": lambda: ddp(4, static_graph=True),
    "ddp-later": lambda: ddp(4, gradient_as_bucket_view=True),
    "power-sgd": power_sgd,
    "fsdp": fsdp,
    "accelerate": accelerate,
    "fabric": fabric,
}


def weights(kind, tuned):
    model, loader, step = KINDS[kind]()
    if tuned:
        is_prepared = kind in ("accelerate", "fabric")
        fills_memory = not is_prepared and can_recover(list(model.modules()))
        sizes = {"batch_size": [8, 32] if fills_memory else "keep", "num_workers": 2}
        result = tune(loader, step, space=FEW if is_prepared else {**FEW, **sizes})
        assert result.config.num_workers == 2, result
        assert {trial.state for trial in result.trials} - {"out-of-memory"} == {"ok"}, result
        assert ("out-of-memory" in codes(result)) == fills_memory, result
        loader = result.loader
        assert loader.num_workers == 2
    for _ in range(2):
        for batch in loader:
            step(batch)
    return [getattr(t, "to_local", t.detach)().clone() for t in model.state_dict().values()]


if __name__ == "__main__":
    dist.init_process_group("gloo")
    for kind in sys.argv[1:]:
        assert all(map(torch.equal, weights(kind, tuned=False), weights(kind, tuned=True))), kind
        print(f"{kind} is the same")
    dist.barrier()
    dist.destroy_process_group()
