"""Tune on every rank at once, with a DDP step.

torchrun --nproc-per-node 2 examples/ranks.py [FOLDER]
"""

import os
import sys

import torch
import torch.distributed as dist
from image_folder import CLASSES, Photos, write_photos
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

import autotune


def main(folder=None):
    on_gpu = torch.cuda.is_available()
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpu else torch.device("cpu")
    if on_gpu:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpu else "gloo")
    if folder is None and os.environ["LOCAL_RANK"] == "0":
        write_photos()
    dist.barrier()

    dataset = Photos(folder or write_photos())
    loader = DataLoader(dataset, batch_size=32, sampler=DistributedSampler(dataset))
    layers = nn.Sequential(nn.Flatten(), nn.Linear(3 * 48 * 48, CLASSES)).to(device)
    model = nn.parallel.DistributedDataParallel(layers)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def step(batch):
        images, labels = (tensor.to(device, non_blocking=True) for tensor in batch)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()

    result = autotune.tune(loader, step)  # on every rank; all get the same config
    result.config.save("loader.json")  # rank 0 writes
    if dist.get_rank() == 0:
        print(result)
    for batch in result.loader:
        step(batch)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
