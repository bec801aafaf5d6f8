"""The folder through which `autotune run` and the processes of its program talk."""

from __future__ import annotations

import base64
import os
import pickle
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from autotune.schema.observed import Observed
from autotune.schema.records import Effort, Part, RankResult, Run, Settings, Trial, Workload

if TYPE_CHECKING:
    from autotune.checks.clearance import Clearance
    from autotune.config import LoaderConfig
    from search_spaces import SearchSpace

VARIABLE, OPTIONS = "AUTOTUNE_RUN", "AUTOTUNE_RUN_OPTIONS"
HOOK = "AUTOTUNE_RUN_HOOK"  # the module of this package that sitecustomize calls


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
    space: SearchSpace | None = None
    searched_loader: frozenset[str] = frozenset()  # its identity on each rank, if it serves trials
    exact: bool = False
    is_saved: bool = False  # its outcome, in a file

    def encoded(self) -> str:
        """For the program's environment, which unlike a temporary folder cannot vanish."""
        return base64.b64encode(pickle.dumps(self)).decode()

    @staticmethod
    def of_this_program() -> RunOptions:
        encoded = os.environ.get(OPTIONS)
        return pickle.loads(base64.b64decode(encoded)) if encoded else RunOptions(None, {})


@dataclass(frozen=True)
class Checked:
    """What a search in later runs of the program needs to know of a loader."""

    identity: str
    is_stock: bool  # so that a private copy can take its place
    given: Settings  # with the threads, and the size of a stock batch sampler
    can_pin: bool
    clearance: Clearance
    why_untuned: str | None
    leaves_a_trace: bool
    read_parts: tuple[Part, ...]
    epoch_hook: str | None
    used_attributes: tuple[str, ...]


@dataclass(frozen=True)
class TrialOrder:
    number: int
    settings: Settings
    effort: Effort
    workload: Workload


@dataclass(frozen=True)
class TrialAnswer:
    number: int
    trial: Trial
    is_cut_short: bool  # by the program's end, which may have been an error


@dataclass(frozen=True)
class LoaderReport:
    role: Role
    settled: bool
    run: Run
    loader: str  # names it on every rank
    own: RankResult
    checked: Checked


@dataclass(frozen=True)
class ObservedReport:
    role: Role
    loader: str  # names it on every rank
    seen: Observed


@dataclass(frozen=True)
class RunDirectory:
    """Private to the user, and gone when the program ends."""

    folder: Path

    @classmethod
    def of_this_program(cls) -> RunDirectory | None:
        folder = os.environ.get(VARIABLE)
        return cls(Path(folder)) if folder else None

    def _is_ours(self) -> bool:
        """A script or the system may have cleared the temporary folder, and another made one."""
        with suppress(OSError):
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            return not hasattr(os, "getuid") or self.folder.lstat().st_uid == os.getuid()
        return False

    def write(self, name: str, report: object) -> None:
        with suppress(OSError):  # a lost report must not end the training
            if self._is_ours():
                draft = self.folder / f".{name}"
                draft.write_bytes(pickle.dumps(report))
                draft.replace(self.folder / name)

    def withdraw(self, name: str) -> None:
        with suppress(OSError):
            (self.folder / name).replace(self.folder / "withdrawn")

    def has_withdrawn(self) -> bool:
        return (self.folder / "withdrawn").exists()

    def _read_all(self, pattern: str) -> list[Any]:
        found = []
        for file in sorted(self.folder.glob(pattern)) if self._is_ours() else ():
            with suppress(OSError):
                found.append(pickle.loads(file.read_bytes()))
        return found

    def reports(self) -> list[LoaderReport]:
        """The training loader's first."""

        def weight(report: LoaderReport) -> tuple[Role, float]:
            """Of two streams, it is the one that gave more."""
            return report.role, report.run.program.samples if report.run.program else 0

        return sorted(self._read_all("[0-9]*"), key=weight, reverse=True)

    def write_order(self, order: TrialOrder) -> None:
        self.write("order", order)

    def order(self) -> TrialOrder | None:
        return next(iter(self._read_all("order")), None)

    def write_answer(self, answer: TrialAnswer) -> None:
        self.write("answer", answer)

    def answer(self) -> TrialAnswer | None:
        return next(iter(self._read_all("answer")), None)

    def write_observed(self, number: int, report: ObservedReport) -> None:
        self.write(f"observed-{os.getpid()}-{number}", report)

    def observed(self) -> list[ObservedReport]:
        """The training loader's first. Of two that look alike, it is the one that ran longer."""
        reports = self._read_all("observed-*")
        return sorted(reports, key=lambda report: (report.role, report.seen.loop), reverse=True)
