"""The folder through which `autotune run` and the processes of its program talk."""

from __future__ import annotations

import os
import pickle
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from autotune.config import LoaderConfig
from autotune.records import Run

VARIABLE = "AUTOTUNE_RUN"


class Role(NamedTuple):
    """The training loader is the one that sorts last."""

    with_gradients: bool
    shuffled: bool
    samples: int


@dataclass(frozen=True)
class Orders:
    memory_limit: int | None
    configs: dict[str, LoaderConfig] | None  # to apply, in place of tuning


@dataclass(frozen=True)
class Letter:
    role: Role
    settled: bool
    run: Run


@dataclass(frozen=True)
class Mailbox:
    """Private to the user, and gone when the program ends."""

    folder: Path

    @classmethod
    def of_this_program(cls) -> Mailbox | None:
        folder = os.environ.get(VARIABLE)
        return cls(Path(folder)) if folder and os.path.isdir(folder) else None

    def post(self, name: str, content: Orders | Letter) -> None:
        draft = self.folder / f".{name}"
        draft.write_bytes(pickle.dumps(content))
        draft.replace(self.folder / name)

    def orders(self) -> Orders:
        return pickle.loads((self.folder / "orders").read_bytes())

    def letters(self) -> list[Letter]:
        """The training loader's first."""
        letters = [pickle.loads(file.read_bytes()) for file in self.folder.glob("[0-9]*")]
        return sorted(letters, key=lambda letter: letter.role, reverse=True)
