"""`autotune plan` against a stopwatch, on the arena's workloads.

python benchmarks/plans.py [--runs FOLDER] [WORKLOAD ...]

"cores" plans for two cores from a run on one. "step" plans for the workload's own step from a run
that takes it five times for each batch. The judge then times an epoch of the planned settings.
"""

from __future__ import annotations

import argparse
import json
import statistics
import tempfile
from functools import partial
from pathlib import Path

import judge
from saved_runs import command, on_cores, record, with_slower_step
from workloads import WORKLOADS

SLOWER = 5


def plans(name: str, folder: Path) -> dict[str, dict]:
    one_core = record(WORKLOADS[name], folder / f"{name}-one-core.json", cores=1)
    slow = record(partial(with_slower_step, name, SLOWER), folder / f"{name}-slow-step.json", 2)
    breakdown = json.loads(slow.read_text())["run"]["breakdown"]
    [step] = [part["seconds"] for part in breakdown if part["kind"] == "step"]
    return {
        "cores": command("plan", one_core, "--cores", 2)[1],
        "step": command("plan", slow, "--step-time", step / SLOWER)[1],
    }


def main(names: list[str], folder: Path) -> None:
    errors: dict[str, list[float]] = {"cores": [], "step": []}
    print(f"{'workload':13} {'change':6} {'workers':>7} {'forecast':>9} {'error':>6}")
    for name in names:
        workload = WORKLOADS[name]
        for change, plan in plans(name, folder).items():
            settings = {knob: value for knob, value in plan["config"].items() if value is not None}
            seconds = on_cores(2, judge.epoch_seconds, workload, settings)
            speed = plan["samples_per_second"]
            errors[change].append(error := judge.speed_error(workload, speed, [seconds]))
            row = f"{name:13} {change:6} {plan['num_workers']:7} {speed:9.0f} {error:+6.1%}"
            print(row, flush=True)
    for change, each in {**errors, "both": errors["cores"] + errors["step"]}.items():
        sizes = [abs(error) for error in each]
        print(f"{change}: median error {statistics.median(sizes):.1%}, worst {max(sizes):.1%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--runs", type=Path, help="keep the runs in this folder, and reuse them")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        (options.runs or Path(scratch)).mkdir(exist_ok=True)
        main(options.workloads, options.runs or Path(scratch))
