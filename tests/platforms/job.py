"""A guarded script, whose workers may be spawned: `job.py plain|tune|adaptive SPACE WORKERS`."""

import sys
import time

import torch
from torch.utils.data import DataLoader

SCALE = [1]


class Squares:
    def __init__(self):
        self.table = torch.arange(10**6)

    def __len__(self):
        return 96

    def __getitem__(self, index):
        time.sleep(0.01)
        self.last = index
        return SCALE[0] * self.table[index] ** 2


def step(batch):
    time.sleep(0.002)


if __name__ == "__main__":
    how, space, workers = sys.argv[1:]
    loader = DataLoader(Squares(), 4, num_workers=int(workers))
    if how == "tune":
        import autotune

        knobs = {**dict(autotune.SearchSpace.of(space)), "num_workers": 1, "prefetch_factor": 2}
        result = autotune.tune(loader, step, space=knobs, time_budget=600, progress=False)
        result.config.save("loader.json")
        print(result, file=sys.stderr)
        loader = autotune.load("loader.json").apply(loader)
    elif how == "adaptive":
        import autotune

        loader = autotune.adaptive(loader, space=space)
    for _ in range(2):
        print(sum(step(batch) or batch.sum().item() for batch in loader))
        SCALE[0] += not loader.num_workers
    assert workers != "0" or not loader.dataset.table.is_shared()
