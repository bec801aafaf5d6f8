"""Saved runs of the arena's workloads, and the commands that read them."""

from __future__ import annotations

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import judge
from torch.utils.data import DataLoader, Dataset
from workloads import WORKLOADS, Job


class Reread(Dataset):
    """Each read costs `times` as much."""

    def __init__(self, data: Any, times: int) -> None:
        self.data, self.times = data, times

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, index: int) -> Any:
        for _ in range(self.times):
            sample = self.data[index]
        return sample


def with_slower_step(name: str, times: int) -> Job:
    loader, step = WORKLOADS[name]()

    def repeated(batch: Any) -> None:
        for _ in range(times):
            step(batch)

    return loader, repeated


def with_slower_reads(name: str, times: int) -> Job:
    loader, step = WORKLOADS[name]()
    return DataLoader(Reread(loader.dataset, times), loader.batch_size, shuffle=True), step


def record(workload: Callable[[], Job], file: Path, cores: int) -> Path:
    """Tunes in a new interpreter, with the default space. A file that exists is kept."""
    if not file.exists():
        on_cores(cores, _tune_and_save, workload, file)
    return file


def on_cores(cores: int, function: Callable[..., Any], *args: Any) -> Any:
    """The child has its affinity from its start, so that torch chooses its threads by it."""
    allowed = os.sched_getaffinity(0)
    if len(allowed) < cores:
        raise SystemExit(f"This benchmark needs {cores} cores.")
    os.sched_setaffinity(0, sorted(allowed)[:cores])
    try:
        return judge.in_child(function, *args)
    finally:
        os.sched_setaffinity(0, allowed)


def _tune_and_save(workload: Callable[[], Job], file: Path) -> None:
    import autotune

    autotune.tune(*workload(), progress=False).save(file)


def command(*arguments: object) -> tuple[int, Any]:
    """The exit code and the JSON of an `autotune` command."""
    from typer.testing import CliRunner

    from autotune.cli import app

    done = CliRunner().invoke(app, [*map(str, arguments), "--json"], catch_exceptions=False)
    return done.exit_code, json.loads(done.stdout)
