"""`autotune compare` on unchanged code, and on reads that cost three times as much.

python benchmarks/regressions.py [--runs FOLDER] [WORKLOAD ...]

Every run is a tuning in a new interpreter. With --runs, those already in the folder are reused.
"""

from __future__ import annotations

import argparse
import tempfile
from functools import partial
from itertools import pairwise, permutations
from pathlib import Path

from saved_runs import command, record, with_slower_reads

WORKLOADS = ("photos", "remote", "tensors", "cpu_training", "slow_step")
UNCHANGED = 5  # runs of each workload
CORES = 2


def flagged(pairs: list[tuple[Path, Path]]) -> str:
    reports = [(pair, *command("compare", *pair)) for pair in pairs]
    for (old, new), code, report in reports:
        if code != new.stem.endswith("tripled"):
            print(f"  wrong: {old.stem} to {new.stem}", *report["regressions"])
    stages = sorted({str(report["changed_stage"]) for _, code, report in reports if code})
    return f"{sum(code for _, code, _ in reports)} of {len(pairs)} flagged; stages named: {stages}"


def main(names: list[str], folder: Path) -> None:
    same: dict[str, list[Path]] = {name: [] for name in names}
    for number in range(UNCHANGED):  # in turns, so that a workload's runs lie apart in time
        for name in names:
            file = folder / f"{name}-{number}.json"
            same[name].append(record(partial(with_slower_reads, name, 1), file, CORES))
    tripled = {
        name: record(partial(with_slower_reads, name, 3), folder / f"{name}-tripled.json", CORES)
        for name in names
    }
    tries = {
        "unchanged, each run after the last": [p for n in names for p in pairwise(same[n])],
        "unchanged, all ordered pairs": [p for n in names for p in permutations(same[n], 2)],
        "tripled reads": [(old, tripled[n]) for n in names for old in same[n]],
    }
    for title, pairs in tries.items():
        print(f"{title}: {flagged(pairs)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=WORKLOADS)
    parser.add_argument("--runs", type=Path, help="keep the runs in this folder")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        (options.runs or Path(scratch)).mkdir(exist_ok=True)
        main(options.workloads, options.runs or Path(scratch))
