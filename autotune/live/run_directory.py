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
from autotune.schema.records import RankResult, Run

if TYPE_CHECKING:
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

    def encoded(self) -> str:
        """For the program's environment, which unlike a temporary folder cannot vanish."""
        return base64.b64encode(pickle.dumps(self)).decode()

    @staticmethod
    def of_this_program() -> RunOptions:
        encoded = os.environ.get(OPTIONS)
        return pickle.loads(base64.b64decode(encoded)) if encoded else RunOptions(None, {})


@dataclass(frozen=True)
class LoaderReport:
    role: Role
    settled: bool
    run: Run
    loader: str  # names it on every rank
    own: RankResult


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

    def remove(self, name: str) -> None:
        with suppress(OSError):
            (self.folder / name).unlink()

    def _read_all(self, pattern: str) -> list[Any]:
        found = []
        for file in sorted(self.folder.glob(pattern)) if self._is_ours() else ():
            with suppress(OSError):
                found.append(pickle.loads(file.read_bytes()))
        return found

    def reports(self) -> list[LoaderReport]:
        """The training loader's first."""
        return sorted(self._read_all("[0-9]*"), key=lambda report: report.role, reverse=True)

    def write_observed(self, number: int, report: ObservedReport) -> None:
        self.write(f"observed-{os.getpid()}-{number}", report)

    def observed(self) -> list[ObservedReport]:
        """The training loader's first. Of two that look alike, it is the one that ran longer."""
        reports = self._read_all("observed-*")
        return sorted(reports, key=lambda report: (report.role, report.seen.loop), reverse=True)
