"""Stated gains against a stopwatch: whole programs under `autotune run`, whole epochs with `tune`.

    python benchmarks/gains.py [-r ROUNDS] [JOB ...]

Each job is a program of a few epochs. In a round it runs plain, under `autotune run`, and with the
loader that `tune` returns, each in a new interpreter.
"""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path
from statistics import fmean, median
from typing import NamedTuple

from jobs import JOBS
from workloads import WORKLOADS

ALL = {**WORKLOADS, **JOBS}
SECONDS = 12  # the plain program runs whole epochs until it has trained for this long


class Row(NamedTuple):
    stated: float | None  # by the headline
    stopwatch: float


def train(name: str, epochs: int, tuned: bool) -> None:
    """Prints each epoch's seconds. With `epochs` 0, as many as fill SECONDS."""
    warnings.filterwarnings("ignore", "This DataLoader will create")
    loader, step = ALL[name]()
    if tuned:
        import autotune

        result = autotune.tune(loader, step, progress=False)
        result.save("run.json")
        loader = result.loader
    times: list[float] = []
    while len(times) < epochs if epochs else sum(times) < SECONDS:
        start = time.perf_counter()
        for batch in loader:
            step(batch)
        times.append(time.perf_counter() - start)
    print(json.dumps(times))


def program(
    folder: str, *arguments: str, before: tuple[str, ...] = ()
) -> tuple[float, list[float]]:
    command = [sys.executable, *before, str(Path(__file__).resolve()), "--train", *arguments]
    start = time.perf_counter()
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return time.perf_counter() - start, json.loads(done.stdout)


def one_round(name: str) -> tuple[Row, Row]:
    """Under `run`, and with `tune`."""
    from autotune.result import load_run

    with tempfile.TemporaryDirectory() as folder:
        plain, epochs = program(folder, name, "0")
        under = ("-m", "autotune", "run", "--record", "run.json")
        seconds, _ = program(folder, name, str(len(epochs)), before=under)
        live = load_run(Path(folder, "run.json"))
        _, tuned_epochs = program(folder, name, str(min(3, len(epochs))), "tuned")
        run = load_run(Path(folder, "run.json"))
    stated = run.comparison and run.comparison.low > 1 and run.comparison.ratio
    return (
        Row(live.program_speedup, plain / seconds),
        Row(stated or None, fmean(epochs) / fmean(tuned_epochs)),
    )


def middle(rows: tuple[Row, ...]) -> Row:
    columns = ([value for value in column if value] for column in zip(*rows, strict=True))
    return Row(*(median(values) if values else None for values in columns))


def summary(rows: dict[str, Row]) -> str:
    errors = [row.stated / row.stopwatch - 1 for row in rows.values() if row.stated]
    slowest = min(rows, key=lambda name: rows[name].stopwatch)
    text = f"{len(errors)} of {len(rows)} gains stated"
    if errors:
        text += f", median error {median(map(abs, errors)):.1%}, most over {max(errors):+.0%}"
    return f"{text}; least gain {rows[slowest].stopwatch:.2f} ({slowest})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("jobs", nargs="*", default=list(ALL))
    parser.add_argument("-r", "--rounds", type=int, default=3)
    options = parser.parse_args()
    live, tuned = {}, {}
    print(f"{'':13} {'run: stated':>11} {'stopwatch':>9} {'tune: stated':>13} {'stopwatch':>9}")
    for name in options.jobs:
        program(".", name, "-1")  # writes its data
        rounds = [one_round(name) for _ in range(options.rounds)]
        live[name], tuned[name] = map(middle, zip(*rounds, strict=True))
        cells = [
            f"{f'{row.stated:.2f}' if row.stated else '-':>12} {row.stopwatch:9.2f}"
            for row in (live[name], tuned[name])
        ]
        print(f"{name:12}", *cells, flush=True)
    print(f"run:  {summary(live)}\ntune: {summary(tuned)}")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--train"]:
        train(sys.argv[2], int(sys.argv[3]), tuned=len(sys.argv) > 4)
    else:
        main()
