"""The folder through which `autotune run` and the processes of its program talk."""

from __future__ import annotations

import os
import pickle
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from autotune.config import LoaderConfig
from autotune.schema.records import Run

VARIABLE = "AUTOTUNE_RUN"


class Role(NamedTuple):
    """The training loader is the one that sorts last."""

    with_gradients: bool
    shuffled: bool
    samples: int


@dataclass(frozen=True)
class RunOptions:
    memory_limit: int | None
    configs: dict[str, LoaderConfig] | None  # to apply, in place of tuning
    verbose: bool = False
    is_disposable: bool = False  # the program ends with the tuning, which may take its time


@dataclass(frozen=True)
class LoaderReport:
    role: Role
    settled: bool
    run: Run


@dataclass(frozen=True)
class RunDirectory:
    """Private to the user, and gone when the program ends."""

    folder: Path

    @classmethod
    def of_this_program(cls) -> RunDirectory | None:
        folder = os.environ.get(VARIABLE)
        return cls(Path(folder)) if folder and os.path.isdir(folder) else None

    def write(self, name: str, content: RunOptions | LoaderReport) -> None:
        draft = self.folder / f".{name}"
        draft.write_bytes(pickle.dumps(content))
        draft.replace(self.folder / name)

    def options(self) -> RunOptions:
        return pickle.loads((self.folder / "options").read_bytes())

    def reports(self) -> list[LoaderReport]:
        """The training loader's first."""
        reports = [pickle.loads(file.read_bytes()) for file in self.folder.glob("[0-9]*")]
        return sorted(reports, key=lambda report: report.role, reverse=True)
