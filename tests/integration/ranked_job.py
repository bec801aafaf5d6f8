"""One rank of a gloo job with a DDP step. Writes what came of `tune` to RANK.json."""

import json
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

import autotune
from kit import FEW, FailsInWorkers, Slow


def refuse():
    raise OSError("no credentials")


def main(rank, case, port):
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)
    data = Slow(2000 + 300 * rank, 0.005 if (case, rank) == ("slow", 0) else 0.015)
    if (case, rank) == ("failing-loader", 1):
        data = FailsInWorkers(refuse)
    loader = DataLoader(data, 8, sampler=DistributedSampler(data))
    model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(4, 2), nn.BatchNorm1d(2)))
    optimizer = torch.optim.Adam(model.parameters())

    def step(batch):
        if (case, rank) == ("failing-step", 1):
            raise ValueError("bad label")
        optimizer.zero_grad()
        model(batch[0]).square().sum().backward()
        optimizer.step()

    before = [parameter.tolist() for parameter in model.parameters()]
    outcome = {}
    try:
        if (case, rank) != ("alone", 1):
            result = autotune.tune(
                loader, step, space=FEW, time_budget=5 if case == "alone" else 90
            )
            result.config.save(f"config-{rank}.json")
            outcome = {"report": str(result), **result.config.model_dump()}
    except autotune.TuneError as error:
        outcome = {"error": str(error)}
    assert [parameter.tolist() for parameter in model.parameters()] == before
    if case != "failing-step":
        step((torch.rand(8, 4),))  # the group still works
    Path(f"{rank}.json").write_text(json.dumps(outcome))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    if "RANK" in os.environ:
        main(int(os.environ["RANK"]), *sys.argv[1:])
    else:
        torch.multiprocessing.start_processes(main, tuple(sys.argv[1:]), 2, start_method="fork")
