"""Times public training scripts from start to end, with and without `autotune run --space fast`.

    python benchmarks/whole_programs.py CHECKOUTS
    python benchmarks/whole_programs.py CHECKOUTS -p timm -w plain fast --logs logs

docs/benchmarks.md lists what the folder CHECKOUTS must hold. "kept" is the second of two runs with
--keep. "exact" is not timed: it says whether the model got plain Python's inputs under --exact.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from programs.recipes import RECIPES

WITHOUT_GPU = Path(__file__).resolve().parent / "programs" / "without_gpu.py"
FAST = [sys.executable, "-m", "autotune", "run", "--space", "fast"]
OFFLINE = {"HF_HUB_OFFLINE": "1", "YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false"}
WAYS = ("plain", "fast", "kept", "exact")


def seconds(program: str, before: list[str], checkouts: Path, log: Path, **variables: str) -> float:
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder), log.open("w") as output:
        line, path = RECIPES[program](checkouts)
        paths = os.pathsep.join(filter(None, [path and str(path), os.environ.get("PYTHONPATH")]))
        variables |= {**os.environ, **OFFLINE, "PYTHONPATH": paths}
        command = [*before, sys.executable, str(WITHOUT_GPU), program, *line.split()]
        start = time.perf_counter()
        if subprocess.run(command, env=variables, stdout=output, stderr=output).returncode:
            sys.exit(f"{program} failed:\n{log.read_text()[-3000:]}")
        return time.perf_counter() - start


def timed(program: str, way: str, checkouts: Path, log: Path) -> float:
    with tempfile.TemporaryDirectory() as store:
        before = {"plain": [], "fast": [*FAST, "--"], "kept": [*FAST, "--keep", store, "--"]}[way]
        runs = [seconds(program, before, checkouts, log) for _ in range(1 + (way == "kept"))]
    return runs[-1]


def exactness(program: str, checkouts: Path, log: Path) -> str:
    """Some inputs differ between two plain runs too."""
    runs = []
    for before in ([], [], [*FAST, "--exact", "--"]):
        with tempfile.NamedTemporaryFile("r") as inputs:
            seconds(program, before, checkouts, log, INPUTS=inputs.name)
            runs.append(inputs.readlines())
    repeated = [one == exact for one, two, exact in zip(*runs, strict=True) if one == two]
    return f"exact in {sum(repeated)} of the {len(repeated)} batches that repeat"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("checkouts", type=Path)
    parser.add_argument("-p", "--programs", nargs="+", choices=RECIPES, default=[*RECIPES])
    parser.add_argument("-w", "--ways", nargs="+", choices=WAYS, default=WAYS)
    parser.add_argument("-r", "--rounds", type=int, default=1)
    parser.add_argument("--logs", type=Path, help="a folder for each run's output and report")
    options = parser.parse_args()
    checkouts, logs = (
        options.checkouts.resolve(),
        Path(options.logs or tempfile.mkdtemp()).resolve(),
    )
    logs.mkdir(exist_ok=True)

    times: dict[str, list[float]] = {way: [] for way in options.ways if way != "exact"}
    for program in options.programs:
        rounds = [
            [timed(program, way, checkouts, logs / f"{program}-{way}.log") for way in times]
            for _ in range(options.rounds)
        ]
        for way, column in zip(times, zip(*rounds, strict=True), strict=True):
            times[way].append(statistics.median(column))
        cells = [f"{way} {own[-1]:5.1f} s" for way, own in times.items()]
        if "exact" in options.ways:
            cells.append(exactness(program, checkouts, logs / f"{program}-exact.log"))
        print(f"{program:13}", "   ".join(cells), flush=True)
    means = {way: statistics.geometric_mean(own) for way, own in times.items()}
    for way in sorted(means.keys() - {"plain"}) if "plain" in means else ():
        print(f"{way}: {means['plain'] / means[way]:.2f} times as fast, by the geometric mean")
    print(f"The reports are in {logs}.")


if __name__ == "__main__":
    main()
