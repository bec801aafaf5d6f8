"""Record two trials and some whole epochs of a few workloads, for the model's test.

python benchmarks/record.py > tests/fixtures/epochs.json
"""

from __future__ import annotations

import json
from dataclasses import asdict

import judge
from workloads import WORKLOADS

import autotune

WORKERS = {
    "photos": (1, 2, 3),
    "remote": (6, 10, 16),
    "short_epochs": (2, 3, 6),
    "slow_step": (1, 2),
    "thrashing": (5, 6),
}


def trials(name: str) -> dict:
    run = autotune.tune(*WORKLOADS[name](), space={"num_workers": 4}, progress=False)._run
    two = {trial.settings.num_workers: asdict(trial) for trial in run.trials[::-1]}
    return {"cores": run.limits.cores, "workload": asdict(run.workload), "trials": [two[0], two[4]]}


def main() -> None:
    jobs = []
    for name, counts in WORKERS.items():
        settings = [{"num_workers": count} for count in counts]
        epochs = [(s, judge.in_child(judge.epoch_seconds, WORKLOADS[name], s)) for s in settings]
        jobs.append({"name": name, **judge.in_child(trials, name), "epochs": epochs})
    print(json.dumps(json.loads(json.dumps(jobs), parse_float=lambda x: round(float(x), 6))))


if __name__ == "__main__":
    main()
