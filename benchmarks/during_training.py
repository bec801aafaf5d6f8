"""Three epochs under `adaptive`, from no workers, against the best fixed workers and prefetch.

python benchmarks/during_training.py [-r ROUNDS] [WORKLOAD ...]
"""

from __future__ import annotations

import argparse
import statistics
import time

import judge
from torch.utils.data import DataLoader
from tuners import Settings, build
from workloads import WORKLOADS

from autotune import adaptive

EPOCHS = 3


def train(name: str, settings: Settings | None) -> float:
    loader, step = WORKLOADS[name]()
    start = time.perf_counter()
    loader = adaptive(loader) if settings is None else build(loader, settings)
    for _ in range(EPOCHS):
        for batch in loader:
            step(batch)
    return time.perf_counter() - start


def overhead() -> str:
    """On the workload with the shortest batches, without its step, whose noise would hide it."""
    loader, _ = WORKLOADS["tensors"]()
    tuned = adaptive(loader)
    seconds: dict[DataLoader, list[float]] = {loader: [], tuned: []}
    for _ in range(12):
        for one, times in seconds.items():
            start = time.perf_counter()
            for _ in one:
                pass
            times.append((time.perf_counter() - start) / len(one))
    added = min(seconds[tuned]) - min(seconds[loader])
    whole = train("tensors", {}) / EPOCHS / len(loader)
    return f"Once settled: {added * 1e6:+.1f} us a batch, {added / whole:+.1%} of the tensors job"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workloads", nargs="*", default=[w for w in WORKLOADS if w != "shards"])
    parser.add_argument("-r", "--rounds", type=int, default=3)
    options = parser.parse_args()
    ratios = []
    for name in options.workloads:
        known = {(s["num_workers"], s.get("prefetch_factor")) for s in judge.BEST_KNOWN[name]}
        contenders = [None, *({"num_workers": w, "prefetch_factor": p} for w, p in known)]
        rounds = [
            [judge.in_child(train, name, s) for s in contenders] for _ in range(options.rounds)
        ]
        ours, *fixed = map(statistics.median, zip(*rounds, strict=True))
        ratios.append(ours / min(fixed))
        print(f"{name:13} {ratios[-1]:5.2f}  {ours:5.1f} s against {min(fixed):5.1f} s", flush=True)
    print(f"{'geomean':13} {statistics.geometric_mean(ratios):5.2f}")
    print(judge.in_child(overhead))


if __name__ == "__main__":
    main()
