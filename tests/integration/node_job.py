"""For torchrun on two nodes. Rank 3 reads slowly, and the second node has one core."""

import os
import sys

if os.environ["GROUP_RANK"] == "1":
    os.environ["SLURM_CPUS_ON_NODE"] = "1"

import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

from kit import FEW, Slow, tune

dist.init_process_group("gloo")
data = Slow(4 * 4 * 80, 0.05 if dist.get_rank() == 3 else 0.0)
loader = DataLoader(data, 4, sampler=DistributedSampler(data))
model = nn.parallel.DistributedDataParallel(nn.Linear(4, 2))


def step(batch):
    model(batch[0]).sum().backward()


if sys.argv[1] == "tune":
    tune(loader, step, space=FEW).save("run.json")
else:
    seen = [(step(batch), batch[1].tolist())[1] for batch in loader]
    assert seen == list(loader.batch_sampler)
dist.barrier()
dist.destroy_process_group()
